"""Runs of format 1, for every algorithm and network, keep their values, history, settings and buffer."""

import csv
import json
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mafqi
from mafqi.runs import Run
from mafqi.training.checkpoints import restore_checkpoint
from mafqi.training.session import Session

FIXTURES = Path(__file__).parent.parent / "fixtures"
EXPECTED = json.loads(zipfile.Path(FIXTURES / "format-1.zip", "expected.json").read_text())


@pytest.fixture(params=EXPECTED)
def run(request):
    name = f"runs/{request.param}"
    with zipfile.ZipFile(FIXTURES / "format-1.zip") as archive:
        archive.extractall(members=["log.npz", *(x for x in archive.namelist() if x.startswith(f"{name}/"))])
    return Run.open(name)


@pytest.fixture
def roster_env(monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES)
    import roster_env

    return roster_env


def read_linked_transitions(run, spec):
    """Format 1 has one ring, in which `next` is the index of the same env's next row, or -1."""
    tensors = load_file(run.path / "checkpoint.safetensors")
    old = {name.removeprefix("buffer/"): x for name, x in tensors.items() if name.startswith("buffer/")}

    def read_inputs(row):
        observations = old["obs"][row]
        is_present = observations[:, -1] > 0 if spec.has_dynamic_agents else np.ones(spec.n_agents)
        action_mask = old["mask"][row] if "mask" in old else spec.action_mask
        state = old["state"][row] if "state" in old else []
        return [observations[:, : spec.observation_size], action_mask, is_present, state]

    transitions = []
    for row, following in enumerate(old["next"]):
        if following >= 0 and old["age"][following] > 0:
            step = [old["actions"][following], old["reward"][following], not old["terminated"][following]]
            parts = [*read_inputs(row), *step, *read_inputs(following)]
            transitions.append(np.concatenate([np.ravel(part) for part in parts], dtype=float).tolist())
    return sorted(transitions)


def sample_transitions(buffer):
    """A sample of as many transitions as a small buffer holds has each of them once."""
    batch = buffer.sample(int(buffer.state_dict()["has_next"].sum()), 1, torch.Generator())
    parts = [*batch.inputs[:4], batch.actions, batch.reward, batch.discount > 0, *batch.next_inputs[:4]]
    return sorted(torch.cat([part.flatten(1).double() for part in parts], 1).tolist())


def test_a_run_loads_and_resumes_unchanged(run, roster_env):
    outputs, expected = roster_env.record_outputs(run), EXPECTED[run.path.name]
    assert outputs["actions"] == expected["actions"]
    assert outputs["values"] == pytest.approx(expected["values"], abs=1e-4)

    session = Session(run.config)
    restore_checkpoint(run, session)
    policy_weights = mafqi.load(run.path, trust_code=True).agents.state_dict()
    torch.testing.assert_close(session.policy.agents.state_dict(), policy_weights, atol=0, rtol=0)
    if run.config.data == "replay":
        assert sample_transitions(session.learner.buffer) == read_linked_transitions(run, session.spec)

    settings = tomllib.loads((run.path / "config.toml").read_text())
    history = list(csv.DictReader((run.path / "progress.csv").read_text().splitlines()))
    # roster_env.py has been reformatted since the runs recorded its digest.
    is_reformatted = "roster_env" in run.config.env
    mafqi.resume(run.path, steps=440, trust_code=True, allow_changes=is_reformatted, quiet=True)
    resumed = Run.open(run.path)
    assert resumed.info.steps == resumed.history()[-1]["step"] == 440
    for old_row, row in zip(history, resumed.history()[: len(history)], strict=True):
        assert {name: row[name] for name in old_row} == pytest.approx(
            {name: float(value) for name, value in old_row.items()}, nan_ok=True
        )
    new_settings = tomllib.loads((run.path / "config.toml").read_text())
    changed = {name for name, value in settings.items() if new_settings.get(name) != value}
    assert changed - {"format_version", "data"} == {"steps"}
    assert Path(new_settings["data"]).name == settings["data"]
