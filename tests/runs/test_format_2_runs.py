"""What version 0.2.0 stored, before several settings existed, opens and continues unchanged."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from run_tools import read_files

import mafqi
from mafqi.runs import Run


@pytest.fixture(autouse=True)
def stored_runs():
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "format-2.zip")


@pytest.mark.parametrize("name", ["qmix", "qplex", "gru"])
def test_a_run_keeps_its_values_and_its_settings(name):
    policy, rng = mafqi.load(name), np.random.default_rng(0)
    values = policy.q_total(policy.game.sample_states(4, rng), policy.game.sample_actions(4, rng))
    assert values == pytest.approx(json.loads(Path("values.json").read_text())[name], abs=1e-5)
    stored = Run.open(name).config
    assert (stored.conservatism, stored.replay, stored.exploration_initial_eps) == (0, True, 1)
    run = mafqi.resume(name, steps=240, quiet=True)
    assert (run.info.steps, run.config.learning_rate, run.config.n_envs) == (240, 0.006, 20)


def test_a_sweep_finds_its_finished_runs():
    settings = {"steps": 200, "hidden_sizes": (8, 8), "gradient_steps": 2, "env_args": {"n_agents": 2}}
    settings |= {"eval_episodes": 4, "eval_every": 200, "log_every": 200, "quiet": True}
    (path,) = Path("sweep").glob("*/*/seed0")
    stored = read_files(path)
    (outcome,) = mafqi.sweep("decomp-v0", ["vdn"], out="sweep", seeds=1, **settings)
    assert (outcome.path.resolve(), outcome.status) == (path.resolve(), "finished")
    assert read_files(path) == stored
