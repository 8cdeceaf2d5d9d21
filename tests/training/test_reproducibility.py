"""The same settings give the same bits, whether or not the run is stopped on the way."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from run_tools import (
    WALK_ENV,
    assert_input_error,
    make_flags,
    read_files,
    read_tensors,
    train_short,
    train_until,
)

import mafqi
from mafqi.cli import main
from mafqi.runs import Run


def read_scores(directory):
    return [row | {"seconds": 0} for row in Run.open(directory).history()]


def test_the_saved_config_repeats_the_run_in_another_process(shell):
    train_short("first", algo="qmix", seed=3)
    assert shell("train", "--config", "first/config.toml", "--run-dir", "second").returncode == 0
    train_short("other", algo="qmix", seed=4)
    assert read_tensors("first") == read_tensors("second")
    assert read_scores("first") == read_scores("second")
    assert read_tensors("first", "policy") != read_tensors("other", "policy")


@pytest.mark.parametrize("env", ["decomp-v0", WALK_ENV], ids=["game", "outside"])
def test_evaluating_logging_and_saving_change_nothing(env):
    train_short("rarely", env, network="gru", workers=0, eval_every=10**6, log_every=10**6)
    train_short("often", env, network="gru", workers=0, eval_every=1, log_every=1, checkpoint_seconds=0)
    assert read_tensors("rarely") == read_tensors("often")


def test_workers_change_nothing():
    for workers in (0, 1, 3):
        train_short(f"run-{workers}", WALK_ENV, workers=workers)
    assert read_tensors("run-0") == read_tensors("run-1") == read_tensors("run-3")


def test_the_global_generators_are_unchanged(draws_figure):
    def get_rng_states():
        return random.getstate(), repr(np.random.get_state()[1:3]), torch.get_rng_state().tolist()  # noqa: NPY002

    before = get_rng_states()
    train_until(200, algo="qmix")
    mafqi.resume("run", quiet=True)
    mafqi.evaluate("run", episodes=2)
    assert get_rng_states() == before


@pytest.mark.parametrize(
    "settings",
    [
        {"buffer_size": 180},
        {"algo": "qmix", "double_q": True, "td_lambda": 0.5},
        {"algo": "qplex", "network": "gru"},
        {"algo": "iql", "share": True, "env": "two-step-v0"},
        {"data": "uniform", "network": "sparse", "sparsity": 20},
        {"data": "uniform", "network": "two-layer"},
        {"hidden_sizes": (300, 300), "batch_size": 64},
    ],
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_a_resumed_run_equals_an_uninterrupted_one(settings):
    train_short("uninterrupted", **settings)
    train_until(200, "stopped", **settings)
    assert Run.open("stopped").info.status == "interrupted"
    shutil.move("stopped", "moved")
    assert mafqi.resume("moved", quiet=True).info.status == "finished"
    assert read_tensors("moved") == read_tensors("uninterrupted")
    assert read_tensors("moved", "policy") == read_tensors("uninterrupted", "policy")
    assert read_scores("moved") == read_scores("uninterrupted")


def test_resuming_a_finished_run_changes_nothing(capsys):
    train_short()
    before = read_files("run")
    assert main(["train", "--resume", "run"]) == 0
    assert "Finished after 400 steps" in capsys.readouterr().out
    assert read_files("run") == before


def test_a_finished_run_can_be_extended():
    before = train_short().history()
    assert main(["train", "--resume", "run", "--steps", "8e2"]) == 0
    run = Run.open("run")
    assert (run.info.status, run.info.steps, run.config.steps) == ("finished", 800, 800)
    assert [row["step"] for row in run.history()] == [200, 400, 600, 800]
    assert run.history()[:2] == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--seed 0", "cannot change seed from 1 to 0"),
        ("--algo qmix", "cannot change algo"),
        ("--env nondecomp-v0", "cannot change env"),
        ("--env-arg instance=1", "cannot change env_args"),
        ("--steps 40", "has taken 400 steps"),
        ("--config run/config.toml", "Drop --config"),
    ],
)
def test_resume_refuses_what_would_make_it_another_run(capsys, change, message):
    train_short(seed=1)
    before = read_files("run")
    assert message in assert_input_error(capsys, "train", "--resume", "run", *change.split())
    assert read_files("run") == before


def test_a_run_from_a_gpu_resumes_without_one(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["train", *make_flags(env="decomp-v0", run_dir="run")]) == 0
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('device = "auto"', 'device = "cuda"'))
    assert mafqi.evaluate("run", episodes=2)["env_steps"] == 400
    assert "needs a GPU" in assert_input_error(capsys, "train", "--resume", "run", "--device", "cuda")
    assert main(["train", "--resume", "run", "--steps", "440"]) == 0
    assert (Run.open("run").info.steps, Run.open("run").config.device) == (440, "cuda")
