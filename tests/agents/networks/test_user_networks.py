"""Networks as users write them: what they receive, and how mistakes are reported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
import torch
from gymnasium.spaces import Box, Dict, Discrete, Tuple, flatdim
from run_tools import assert_input_error, make_flags, read_tensors, train_short, train_until
from tiny_envs import EXAMPLES, make_variant, play_episode
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import mafqi
from mafqi.cli import main

GRID, IMAGE = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(768).reshape(16, 16, 3).astype(np.uint8)
GRID_SPACE, IMAGE_SPACE = Box(0, 9, GRID.shape), Box(0, 255, IMAGE.shape, np.uint8)
# For each agent: the space, the env's observation, and the network's input.
CASES = {
    "2-D Box": [(GRID_SPACE, GRID, GRID), (GRID_SPACE, GRID + 1, GRID + 1)],
    "image": [(IMAGE_SPACE, IMAGE, IMAGE)] * 2,
    "Dict": [
        (
            Dict([("z", GRID_SPACE), ("cue", Discrete(3))]),
            {"cue": 2, "z": GRID},
            {"z": GRID, "cue": [0, 0, 1]},
        )
    ]
    * 2,
    "Tuple": [(Tuple([Discrete(2), Dict(grid=GRID_SPACE)]), (0, {"grid": GRID}), ([1, 0], {"grid": GRID}))]
    * 2,
    "heterogeneous": [
        (GRID_SPACE, GRID, GRID),
        (Dict(image=IMAGE_SPACE), {"image": IMAGE}, {"image": IMAGE}),
    ],
}


class Recorder(nn.Module):
    """Keeps its inputs, which arrive in the env's units."""

    standardize = False

    def __init__(self, observation_space, n_actions):
        super().__init__()
        self.space, self.inputs = observation_space, []
        self.utilities = nn.Parameter(torch.zeros(n_actions))

    def forward(self, observations):
        self.inputs.append(observations)
        return self.utilities.expand(len(tree_leaves(observations)[0]), -1)


class RecurrentRecorder(Recorder):
    hidden_size = 1

    def forward(self, observations, hidden_state):
        self.inputs.append(tree_map(lambda x: x[:, 0], observations))
        return self.utilities.expand(*tree_leaves(observations)[0].shape[:2], -1), hidden_state


class Linear(nn.Module):
    def __init__(self, observation_space, n_actions, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(dropout), nn.Linear(flatdim(observation_space), n_actions))

    def forward(self, observations):
        return self.layers(observations)


class Recurrent(nn.Module):
    hidden_size = 16

    def __init__(self, observation_space, n_actions):
        super().__init__()
        self.gru = nn.GRU(flatdim(observation_space), self.hidden_size, batch_first=True)
        self.head = nn.Linear(self.hidden_size, n_actions)

    def forward(self, observations, hidden_state):
        outputs, last = self.gru(observations, hidden_state[None])
        return self.head(outputs), last[0]


@pytest.mark.parametrize("network", [Recorder, RecurrentRecorder])
@pytest.mark.parametrize("case", CASES)
def test_a_network_gets_exactly_its_agents_observations(case, network):
    spaces, observations, inputs = (
        dict(zip("ab", column, strict=True)) for column in zip(*CASES[case], strict=True)
    )
    env = make_variant(
        observation_space=lambda self, agent: spaces[agent],
        action_space=lambda self, agent: Discrete(2 + (agent == "b")),
        get_observation=lambda self, agent: observations[agent],
    )
    trained = []
    train_short(
        env=env,
        network=network,
        steps=40,
        workers=0,
        callback=lambda session: trained.extend(session.policy.agents.networks),
    )
    policy = mafqi.load("run", network=network)
    policy.act(observations)
    for agent, recorder in zip("abab", [*trained, *policy.agents.networks], strict=True):
        expected = tree_map(
            lambda x: torch.tensor(x, dtype=torch.float32),
            inputs[agent],
            is_leaf=lambda x: isinstance(x, list),
        )
        assert recorder.inputs and len(recorder.utilities) == 2 + (agent == "b")
        assert recorder.space.contains(tree_map(lambda x: x.numpy().astype(np.uint8), expected))
        for batch in recorder.inputs:
            torch.testing.assert_close(tree_map(lambda x: x[0], batch), expected, atol=0, rtol=0)


def test_a_network_learns_in_any_units():
    env = make_variant(tiny.CopyBit, get_observation=lambda self, agent: tiny.ONE * (5 + 0.01 * self.bit))
    policy = tiny.train_policy(env, network=Linear)
    assert {sum(play_episode(env(), policy, seed)) for seed in range(8)} == {1}


def test_a_network_with_a_hidden_state_solves_cue_and_recall():
    run = tiny.train(
        f"{EXAMPLES}/cue_recall.py:make_env", network=Recurrent, env_args={"delay": 1}, steps=2400
    )
    assert mafqi.evaluate(run.path, episodes=50, trust_code=True)["return_mean"] == 1


def test_dropout_repeats_and_is_off_outside_the_fit():
    settings = {"network": Linear, "network_args": {"dropout": 0.5}}
    train_short("whole", **settings)
    torch.rand(1)  # the global generator's state must not matter
    train_until(120, "resumed", **settings)
    mafqi.resume("resumed", trust_code=True, quiet=True)
    train_short("plain", network=Linear)
    assert read_tensors("resumed") == read_tensors("whole") != read_tensors("plain")
    first, second = (mafqi.evaluate("whole", episodes=4, trust_code=True) for _ in range(2))
    assert first == second


def test_the_example_from_the_command_line(capsys):
    shutil.copy(EXAMPLES / "my_network.py", "mine.py")
    flags = make_flags(env="decomp-v0", network="mine.py:MyNetwork", network_arg="width=5", steps=40)
    assert main(["train", *flags, "--run-dir", "run", "--quiet"]) == 0
    assert mafqi.load("run", trust_code=True).agents.networks[0].layers[0].out_features == 5
    with pytest.raises(mafqi.InputError, match="trust_code=True"):
        mafqi.load("run")
    assert "--trust-code" in assert_input_error(capsys, "evaluate", "run")
    assert "--trust-code" in assert_input_error(capsys, "train", "--resume", "run")
    expected = mafqi.evaluate("run", episodes=2, trust_code=True)
    Path("mine.py").rename("moved.py")
    assert "--network" in assert_input_error(capsys, "evaluate", "run", "--trust-code")
    assert main(["evaluate", "run", "--network", "moved.py:MyNetwork", "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (
            Linear,
            {"forward": lambda self, x: self.layers(x)[:, 0]},
            r"returned \(\d+,\); expected \(\d+, 5\)",
        ),
        (Linear, {"forward": lambda self, x: None}, "returned NoneType"),
        (Linear, {"forward": lambda self, x, hidden_state: None}, r"set self\.hidden_size"),
        (
            Recurrent,
            {"forward": lambda self, x, hidden_state: self.head(self.gru(x)[0])},
            r"expected .* and \(",
        ),
    ],
)
def test_an_output_of_the_wrong_form_is_rejected(base, members, message):
    with pytest.raises(mafqi.InputError, match=message):
        train_short(network=type("Mine", (base,), members))
