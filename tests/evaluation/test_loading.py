"""A loaded policy, as a user's program calls it."""

from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
from run_tools import train_short
from tiny_envs import ONE

import mafqi


def test_a_loaded_policy_does_not_depend_on_its_file():
    train_short(algo="qmix", steps=80)
    reference, policy, rng = mafqi.load("run"), mafqi.load("run"), np.random.default_rng(0)
    states, actions = reference.game.sample_states(16, rng), reference.game.sample_actions(16, rng)
    expected = reference.q_total(states, actions).tolist()
    path = Path("run/policy.safetensors")
    with path.open("r+b") as file:  # in place, so that a memory map would change too
        file.write(bytes(path.stat().st_size))
    for loaded in (reference, policy):  # the second has not built its mixer yet
        assert loaded.q_total(states, actions).tolist() == expected


def test_an_unknown_agent_is_named():
    train_short(env=tiny.CopyBit, steps=40, workers=0)
    policy = mafqi.load("run")
    for method in (policy.act, policy.value):
        with pytest.raises(mafqi.InputError, match="stranger"):
            method({"a": ONE, "b": ONE, "stranger": ONE})
