"""Worker processes run the parent's code, report failures, and leave no process behind."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import loky
import numpy as np
import psutil
import pytest
import tiny_envs as tiny
from env_rollouts import record_random_play
from processes import has_exited, wait_until
from tiny_envs import ONE, make_variant

from mafqi import InputError
from mafqi.agents.adapters import env_batch
from mafqi.agents.data.workers import WorkerError, WorkerPool
from mafqi.config.env_source import open_env_source

USER_ENV = """
import functools, common, tiny_envs

@functools.cache
def get_base():
    return 1000

class Env(tiny_envs.ConstantReward):
    def compute_reward(self, agent, action):
        import imported_late
        common.mark()
        return get_base() + common.scale + imported_late.scale + common.is_marked
"""
COMMON = "scale, is_marked = 0, False\ndef mark():\n    global is_marked\n    is_marked = True\n"
SCRIPT = """
import pathlib, warnings, gymnasium, lbforaging, pettingzoo, torch
import common, imported_late, user_env
from mafqi.config.env_source import open_env_source

warnings.simplefilter("error", UserWarning)  # such as the one for stepping in process instead
common.scale, imported_late.scale = 100, 10
pettingzoo.register("parallel", "script-v0", "user_env:Env")
for name in ("common", "imported_late", "user_env"):
    pathlib.Path(f"{name}.py").write_text("half an edit(")
size = 5
for factory in (
    lambda: pettingzoo.make("parallel", "script-v0"),
    lambda: gymnasium.make(f"Foraging-{size}x{size}-2p-1f-v3", disable_env_checker=True),
):
    env = open_env_source(factory, {}).make_vector_env(1, team_reward="mean", workers=1)
    env.reset(0)
    print(env.step(torch.zeros((1, 2), dtype=int)).reward.item())
"""


def test_workers_run_the_code_and_state_that_the_script_loaded():
    files = {"user_env": USER_ENV, "common": COMMON, "imported_late": "scale = 0", "script": SCRIPT}
    for name, text in files.items():
        Path(f"{name}.py").write_text(text)
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)
    assert (result.stdout.split(), result.stderr) == (["1111.0", "0.0"], "")


def test_workers_import_no_torch_and_do_not_share_global_randomness():
    def get_observation(self, agent):
        return ONE * (np.random.random() + ("torch" in sys.modules))  # noqa: NPY002

    steps = record_random_play(open_env_source(make_variant(get_observation=get_observation), {}), workers=2)
    observations = np.ravel([tensors[0] for tensors, _ in steps])
    assert len(set(observations)) == len(observations)
    assert observations.max() <= 1


def test_an_env_that_uses_jax_runs_in_a_worker():
    import jax

    double = jax.jit(lambda x: 2 * x)
    source = open_env_source(make_variant(get_observation=lambda *_: double(ONE)), {})
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert record_random_play(source, 1, 1, workers=1)[-1][0][0] == [[[2], [2]]]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda *_: 1 / 0, WorkerError, r"(?s)test_env_workers\.py.*ZeroDivisionError"),
        (lambda *_: os.kill(os.getpid(), signal.SIGKILL), WorkerError, "died with exit code -9"),
        (lambda *_: (), InputError, "old Gym API"),
    ],
)
def test_a_failure_in_a_worker_reaches_the_caller(step, error, message):
    with pytest.raises(error, match=message):
        record_random_play(open_env_source(make_variant(step=step), {}), workers=1)
    assert not multiprocessing.active_children()


def test_a_pool_that_starts_only_in_part_is_closed(monkeypatch):
    start_process = WorkerPool._start_process

    def start_only_one(pool):
        if multiprocessing.active_children():
            raise BlockingIOError("no more processes")
        start_process(pool)

    monkeypatch.setattr(WorkerPool, "_start_process", start_only_one)
    with pytest.raises(BlockingIOError):
        open_env_source(tiny.ConstantReward, {}).make_vector_env(2, workers=2)
    assert not multiprocessing.active_children()


def test_an_env_that_cannot_be_pickled_is_stepped_in_process():
    source = open_env_source(make_variant(lock=threading.Lock()), {})
    with pytest.warns(UserWarning, match="cannot pickle.*stepped in this one"):
        assert record_random_play(source, workers=2) == record_random_play(source)


def set_step_time(monkeypatch, step_seconds):
    clock = itertools.count(step=step_seconds)
    monkeypatch.setattr(env_batch, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(loky, "cpu_count", lambda: 2)


@pytest.mark.parametrize(("step_seconds", "expected"), [(1e-5, 0), (2e-4, 0), (1e-2, 2)])
def test_the_automatic_worker_count_follows_the_step_time(step_seconds, expected, monkeypatch):
    set_step_time(monkeypatch, step_seconds)
    with contextlib.closing(open_env_source(tiny.CopyBit, {}).make_vector_env(8, workers=None)):
        assert len(multiprocessing.active_children()) == expected


def test_a_patched_package_is_not_replaced_by_the_original_in_workers(monkeypatch):
    set_step_time(monkeypatch, 1)
    source = open_env_source("mpe2:mpe/simple_spread-v4", {})
    monkeypatch.setattr(type(source.make_env().unwrapped.scenario), "global_reward", lambda *_: 7.0)
    with pytest.warns(UserWarning, match="differ from those in the main process"):
        assert record_random_play(source, workers=None) == record_random_play(source)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_whose_env_hangs_close_it_and_exit_with_the_parent(number):
    Path("fault").write_text("hang")
    Path("run").mkdir()
    Path("run/run.json").touch()  # the env injects its fault only during a run
    script = (
        "import signal, env_rollouts as r, walk_env; "
        "signal.signal(signal.SIGINT, signal.default_int_handler); "  # a background job ignores SIGINT
        "r.record_random_play(r.open_env_source(walk_env.make_env, {}), 2, 50, workers=2)"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_until(lambda: len(list(Path().glob("hanging-*"))) == 2, process)
            workers = [psutil.Process(int(path.name[8:])) for path in Path().glob("hanging-*")]
            (os.kill if number == signal.SIGKILL else os.killpg)(process.pid, number)
            assert process.communicate(timeout=120)[1].count("Traceback") == (number == signal.SIGINT)
        finally:
            process.kill()
    wait_until(lambda: all(map(has_exited, workers)))
    assert all(Path(f"closed-{worker.pid}").exists() for worker in workers)
