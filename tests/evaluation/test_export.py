"""Exported policies, run by onnxruntime and by torch alone, against `policy.act`."""

import json
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from run_tools import assert_input_error, train_short
from squad_env import Squad, play_steps

import mafqi
from mafqi.agents.adapters.images import DownscaledImage
from mafqi.agents.networks import NETWORKS
from mafqi.cli import main
from mafqi.evaluation.exporting import _downscale_image, export


class GameSquad(Squad):
    """The spaces of decomp-v0 with two agents, since the sparse network trains only in a game."""

    possible_agents: ClassVar = ["agent_0", "agent_1"]

    def action_space(self, agent):
        return spaces.Discrete(5)

    def get_agents(self):
        return self.possible_agents[: 1 if self.step_count > 6 else 2]

    def get_observation(self, agent):
        return self.rng.random(2, np.float32)


def encode_inputs(env, observations, infos, dtype=np.float32):
    """As docs/policy.md describes them. The rows of absent agents hold garbage."""
    rows = {agent: np.ravel(observation) for agent, observation in observations.items()}
    shape, action_count = (
        (1, len(env.possible_agents)),
        max(env.action_space(a).n for a in env.possible_agents),
    )
    flattened = np.full((*shape, len(next(iter(rows.values())))), np.nan, dtype)
    action_mask = np.zeros((*shape, action_count), bool)
    for agent, row in rows.items():
        index = env.possible_agents.index(agent)
        flattened[0, index], action_mask[0, index] = row, True  # padding too
        mask = infos[agent].get("action_mask", [])
        action_mask[0, index, : len(mask)] = mask
    return {"observations": flattened, "action_mask": action_mask}


def assert_same_actions(env, policy, run_model, step_count, dtype=np.float32):
    """Step by step, and then with all the steps as one batch."""
    history, results, hidden_size = [], [], policy.agents.hidden_size
    for is_first, observations, infos, expected in play_steps(env, policy, step_count):
        if is_first:
            memory = [np.zeros((1, len(env.possible_agents), hidden_size), np.float32)] * bool(hidden_size)
        inputs = encode_inputs(env, observations, infos, dtype)
        history.append(inputs | dict(zip(["hidden_state"], memory, strict=False)))
        actions, *memory = run_model(history[-1])
        assert {agent: actions[0, env.possible_agents.index(agent)] for agent in expected} == expected
        results.append(actions[0])
    batch = {name: np.concatenate([inputs[name] for inputs in history]) for name in history[0]}
    assert np.array_equal(run_model(batch)[0], results)
    assert len(np.unique(results, axis=0)) > 1


def open_onnx(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("network", NETWORKS)
def test_onnxruntime_picks_the_actions_of_the_policy(network):
    if network == "sparse":
        env, run = GameSquad(), train_short(network=network, steps=120)
    else:
        settings = {"network_args": {"previous_action": True}} if network == "gru" else {}
        share = network != "two-layer"
        env, run = (
            Squad(),
            train_short(env=Squad, network=network, share=share, steps=80, workers=0, **settings),
        )
    session = open_onnx(export(run, "policy.onnx"))
    assert_same_actions(env, mafqi.load(run), lambda inputs: session.run(None, inputs), 1000)
    assert [output.name for output in session.get_outputs()] == (
        ["actions", "next_hidden_state"] if network == "gru" else ["actions"]
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["mafqi"])["names"] == env.possible_agents
    assert str(Path(mafqi.__file__).parent).encode() not in Path("policy.onnx").read_bytes()


class LargeOffset(Squad):
    agent_observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def get_observation(self, agent):
        return self.rng.normal(1e9, 1, 3)


class LargeImages(Squad):
    agent_observation_space = spaces.Box(0, 255, (130, 50, 1), np.uint8)

    def get_observation(self, agent):
        return self.rng.integers(0, 256, (130, 50, 1), np.uint8)


def load_program(path):
    module = torch.export.load(path).module()

    def run_model(inputs):
        outputs = module(*map(torch.from_numpy, inputs.values()))
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return run_model


@pytest.mark.parametrize(
    ("env_class", "network", "dtype"), [(LargeOffset, "gru", np.float64), (LargeImages, "cnn", np.float32)]
)
def test_a_program_takes_observations_as_the_env_returns_them(env_class, network, dtype):
    run = train_short(env=env_class, network=network, share=True, steps=40, workers=0)
    assert main(["export", "run", "--out", "out/policy.PT2", "--which", "best"]) == 0
    assert_same_actions(env_class(), mafqi.load(run), load_program("out/policy.PT2"), 40, dtype)


@pytest.mark.parametrize("shape", [(130, 50), (210, 160, 3), (457, 280, 3), (97, 700, 1)])
def test_images_are_downscaled_as_in_training(shape):
    image, space = np.random.default_rng(0).integers(0, 256, shape, np.uint8), DownscaledImage(shape)
    downscaled = _downscale_image(torch.tensor(image).float().reshape(1, -1), space)
    assert downscaled[0].tolist() == space.downscale(image).ravel().tolist()


USER_NETWORKS = """
import torch

class MyNetwork(torch.nn.Linear):
    def __init__(self, observation_space, n_actions):
        super().__init__(8, n_actions)

    def forward(self, observations):
        return super().forward(observations.view(len(observations), -1))

class BranchingNetwork(MyNetwork):
    def forward(self, observations):
        return super().forward(observations if observations.sum() > 0 else -observations)
"""


def test_a_users_network_needs_trust_to_export_and_no_code_to_run(capsys):
    Path("network.py").write_text(USER_NETWORKS)
    run = train_short(env=Squad, network="network.py:MyNetwork", hidden_sizes=None, steps=40, workers=0)
    assert "--trust-code" in assert_input_error(capsys, "export", "run", "--out", "policy.pt2")
    policy = mafqi.load(run, trust_code=True)
    export(run, "policy.pt2", trust_code=True)
    Path("network.py").unlink()
    operators = {
        node.target for node in torch.export.load("policy.pt2").graph.nodes if node.op == "call_function"
    }
    assert {getattr(operator, "namespace", "aten") for operator in operators} == {"aten"}
    assert str(Path.cwd()).encode() not in Path("policy.pt2").read_bytes()
    assert_same_actions(Squad(), policy, load_program("policy.pt2"), 20)


def test_bad_input_gets_one_line_and_writes_nothing(capsys, monkeypatch):
    Path("network.py").write_text(USER_NETWORKS)
    train_short(env=Squad, network="network.py:BranchingNetwork", hidden_sizes=None, steps=40, workers=0)
    command = ("export", "run", "--trust-code", "--out")
    assert "must end in .onnx or .pt2" in assert_input_error(capsys, *command, "policy.pt")
    assert "BranchingNetwork cannot be exported" in assert_input_error(capsys, *command, "policy.pt2")
    Path("own.onnx").write_text("mine")
    assert "mafqi did not write it" in assert_input_error(capsys, *command, "own.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "mafqi[export]" in assert_input_error(capsys, *command, "policy.onnx")
    assert not list(Path().glob("policy.*")) and Path("own.onnx").read_text() == "mine"
