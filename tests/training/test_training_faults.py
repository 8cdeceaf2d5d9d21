"""Signals, kills, full disks and failing envs lose nothing and leave no process behind."""

import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from processes import has_exited, wait_until
from run_tools import (
    WALK_ENV,
    assert_input_error,
    make_flags,
    read_curve,
    read_events,
    read_tensors,
    train_short,
    train_until,
)

import mafqi
from mafqi.agents.data.workers import WorkerError
from mafqi.agents.learner import Learner
from mafqi.cli import main
from mafqi.runs import Run
from mafqi.training import interrupts


def assert_resumes(step):
    """The directory holds a usable checkpoint at `step`, and is unlocked."""
    assert Run.open("run").info.steps == step
    mafqi.load("run")
    Path("fault").unlink(missing_ok=True)
    assert mafqi.resume("run", trust_code=True, quiet=True).info.steps == 400


def send_signals_in_iteration(monkeypatch, *numbers):
    """Send signals after the fit of the fourth iteration, before its steps are counted."""
    fit, calls = Learner.fit, itertools.count(1)

    def fit_with_signals(*args):
        metrics = fit(*args)
        if next(calls) == 4:
            for number in numbers:
                signal.raise_signal(number)
        return metrics

    monkeypatch.setattr(Learner, "fit", fit_with_signals)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_iteration_and_saves(number, monkeypatch, capsys):
    handler = signal.getsignal(number)
    send_signals_in_iteration(monkeypatch, number, number)
    assert main(["train", *make_flags(env="decomp-v0", run_dir="run")]) == 128 + number
    assert "--resume run" in capsys.readouterr().err
    assert signal.getsignal(number) == handler
    assert Run.open("run").info.status == "interrupted"
    assert_resumes(160)


def test_a_second_ctrl_c_does_not_save_half_an_iteration(monkeypatch):
    train_short("uninterrupted")
    monkeypatch.setattr(interrupts, "_DEBOUNCE_SECONDS", -1)
    send_signals_in_iteration(monkeypatch, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train_short()
    assert_resumes(0)
    assert read_tensors("run") == read_tensors("uninterrupted")


def test_sigterm_abandons_an_iteration_after_the_grace_period(monkeypatch):
    def fit_forever(*args):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(600)

    train_until(120)
    with monkeypatch.context() as patch:
        patch.setattr(interrupts, "_GRACE_SECONDS", 0.05)
        patch.setattr(Learner, "fit", fit_forever)
        assert main(["train", "--resume", "run"]) == 143
    assert Run.open("run").info.status == "interrupted"
    assert_resumes(120)


def test_sigterm_ends_a_process_that_swallows_the_interrupt():
    script = """
import contextlib, signal, time
from mafqi.training import interrupts
interrupts._GRACE_SECONDS = interrupts._EXIT_TIMEOUT_SECONDS = 0.05
with interrupts.Interrupts().defer_signals():
    signal.raise_signal(signal.SIGTERM)
    while True:
        with contextlib.suppress(BaseException):
            time.sleep(600)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120, check=False).returncode == 143


def test_a_signal_at_the_very_end_still_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(
        "mafqi.training.tensorboard_logger.TensorBoardLogger.log_figure",
        lambda _: signal.raise_signal(signal.SIGINT),
    )
    with pytest.raises(KeyboardInterrupt):
        train_short()
    assert Run.open("run").info.status == "finished"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_run_whose_workers_hang_can_be_stopped(number, capsys):
    Path("fault").write_text("hang")
    settings = make_flags(env=WALK_ENV, workers=2, run_dir="run", checkpoint_seconds=0)
    command = [sys.executable, "-m", "mafqi", "train", *settings]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: len(list(Path().glob("hanging-*"))) == 2, process)
            wait_until(lambda: Run.open("run").info.steps == 120, process)
            workers = [psutil.Process(int(path.name[8:])) for path in Path().glob("hanging-*")]
            assert "in use" in assert_input_error(capsys, "train", "--resume", "run")
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            assert "Traceback" not in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: all(map(has_exited, workers)))
    assert all(Path(f"closed-{worker.pid}").exists() for worker in workers)
    assert_resumes(120)


def test_fifty_kills_change_neither_the_weights_nor_the_curves():
    subprocess.run([sys.executable, Path(__file__).with_name("kill_runs.py")], check=True, timeout=600)
    directories = list(Path().glob("killed-*"))
    assert len(list(Path().glob("killed-*/events.*"))) > len(directories)  # some did resume
    for directory in directories:
        assert read_tensors(directory) == read_tensors("uninterrupted")
        assert read_tensors(directory, "policy") == read_tensors("uninterrupted", "policy")
        assert read_curve(directory, "train/loss") == read_curve("uninterrupted", "train/loss")
        # A kill between an evaluation's point and its row repeats that same point.
        assert sorted(set(read_curve(directory, "oracle/regret"))) == read_curve(
            "uninterrupted", "oracle/regret"
        )
        assert [row["step"] for row in Run.open(directory).history()] == [200, 400]
        assert [path.name for path in directory.glob(".*")] == [".lock"]


@pytest.mark.parametrize(
    ("fault", "workers", "error", "message"),
    [
        ("raise", 0, ZeroDivisionError, "the env's own fault"),
        ("raise", 2, WorkerError, r"(?s)walk_env\.py.*ZeroDivisionError: the env's own fault"),
        ("die", 2, WorkerError, "died with exit code -9"),
        ("nan", 0, mafqi.InputError, "non-finite reward"),
        ("nan", 2, mafqi.InputError, "non-finite reward"),
    ],
)
def test_a_failing_env_ends_the_run_with_a_checkpoint(fault, workers, error, message):
    Path("fault").write_text(fault)
    with pytest.raises(error, match=message):
        train_short(env=WALK_ENV, workers=workers)
    assert not multiprocessing.active_children()
    assert Run.open("run").info.status == "failed"
    assert_resumes(120)


def test_the_command_keeps_the_traceback_of_an_env():
    Path("fault").write_text("raise")
    with pytest.raises(ZeroDivisionError):
        main(["train", *make_flags(env=WALK_ENV, workers=0, run_dir="run")])


def test_a_non_finite_loss_keeps_the_last_good_checkpoint():
    def corrupt_optimizer(session):
        if session.progress.steps == 200:
            session.learner.optimizer.state_dict()["state"][0]["exp_avg"].fill_(torch.nan)

    train_short("uninterrupted")
    train_until(120)
    with pytest.raises(mafqi.InputError, match="loss is not finite"):
        mafqi.resume("run", callback=corrupt_optimizer, quiet=True)
    assert_resumes(120)
    assert read_tensors("run") == read_tensors("uninterrupted")


def test_divergence_is_named_on_the_console_and_in_tensorboard(capsys):
    settings = {"collect_steps": 500, "gradient_steps": 20, "batch_size": 128, "hidden_sizes": (16,)}
    settings |= {
        "learning_rate": 0.02,
        "final_learning_rate_fraction": 1,
    }  # so that the fit tracks the growing targets
    run = train_short(
        env="unstable-v0", gamma=0.99, data="uniform", steps=30_000, eval_every=10**6, **settings
    )
    assert run.info.status == "diverged"
    assert capsys.readouterr().err.count("The values have diverged") == 1
    flag = read_curve("run", "train/diverged")
    assert (flag[0][1], flag[-1][1]) == (0, 1)
    assert read_events("run").Tensors("train/divergence/text_summary")


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("size_limit", [0, 1500, 12_000], ids=["config", "first-policy", "later-checkpoint"])
def test_a_full_disk_gets_one_line_and_loses_nothing(size_limit):
    train_short("uninterrupted")
    train_until(40)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(mafqi.InputError, match=r"^Cannot write run.*Free some space"):
            mafqi.resume("run", quiet=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in Path("run").glob(".*")] == [".lock"]
    assert_resumes(40)
    assert read_tensors("run") == read_tensors("uninterrupted")


def test_a_full_disk_in_tensorboard_gets_no_traceback():
    script = (
        "import resource, sys; from mafqi.cli import main; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); sys.exit(main())"
    )
    command = [
        sys.executable,
        "-B",
        "-c",
        script,
        "train",
        *make_flags(env="decomp-v0", steps=4000, run_dir="run"),
    ]
    result = subprocess.run([*command, "--quiet"], capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("error: Cannot write run: ")
    assert "Traceback" not in result.stderr
    mafqi.load("run")
