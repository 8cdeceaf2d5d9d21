"""The built-in mixers against hand-computed values, and the validity of a decentralized argmax."""

import itertools
import math

import numpy as np
import pytest
import torch
from learner_tools import make_agents, make_algorithm, make_generator, make_inputs, make_spec
from torch import nn

import mafqi
from mafqi.agents.algorithms import QFIX
from mafqi.agents.optimizer import SOAP

SPEC = make_spec()  # 3 agents with 3 actions and 2 features
JOINT_ACTIONS = torch.tensor(list(itertools.product(range(3), repeat=3)))
BEST, ACTIONS = torch.tensor([[1.5, 2.0]]), torch.tensor([[2, 0]])


class Constant(nn.Module):
    """Replaces a hypernetwork, and keeps its input."""

    def __init__(self, *output):
        super().__init__()
        self.output = torch.tensor([output])

    def forward(self, features):
        self.features = features
        return self.output


def make_perturbed(algo, seed, noise_std, **algo_args):
    algorithm = make_algorithm(make_agents(SPEC), algo, seed, algo_args=algo_args)
    generator = make_generator(seed)
    # With the initial weights, the state has no effect.
    for parameter in (algorithm.mixer or algorithm).parameters():
        parameter.data += noise_std * torch.randn(parameter.shape, generator=generator)
    return algorithm, generator


def compute_joint_values(algorithm, utilities, observations):
    inputs = make_inputs(SPEC, observations.expand(27, 1, 3, 2))
    return algorithm.compute_team_q(inputs, JOINT_ACTIONS[:, None], utilities.expand(27, 1, 3, 3))[:, 0]


def test_qmix_by_hand():
    mixer, log = mafqi.QMIX(2, 3, 1, width=2, leak=0.25), math.log
    # First-layer weights [[1, 2], [3, 4]] by (agent, unit), second-layer weights [5, 6], and the biases.
    mixer.hypernetwork = Constant(*map(log, [1, 2, 3, 4, 5, 6]), 0.0, 0.0, 7.0)
    q = torch.tensor([[-2.5, 1.0]])  # the pre-activations are 0.5 and -1
    expected = 5 * 0.5 + 6 * (0.75 * (math.exp(-1) - 1) + 0.25 * -1) + 7
    assert mixer(q, torch.zeros(1, 1)).item() == pytest.approx(expected, rel=1e-5)


def test_qplex_by_hand():
    mixer, log = mafqi.QPLEX(2, 3, 1), math.log
    mixer.transformation, mixer.advantage_weights = Constant(log(2), log(3), 10.0), Constant(log(4), log(5))
    value = mixer(torch.tensor([[1.0, 2.0]]), torch.tensor([[9.0]]), BEST, ACTIONS).item()
    assert value == pytest.approx(2 * (1.5 + 4 * -0.5) + 3 * (2 + 5 * 0) + 10, rel=1e-5)
    assert mixer.advantage_weights.features.tolist() == [[9, 0, 0, 1, 1, 0, 0, -0.5, 0]]


def test_reference_qmix_by_hand():
    mixer = mafqi.QMIX(2, 3, 1, width=2, reference=True)
    parts = mixer.reference_mixer
    parts.weights_1, parts.bias_1 = Constant(-1.0, 2, 3, -4), Constant(0.5, 0)
    parts.weights_2, parts.bias_2 = Constant(-5.0, 6), Constant(7.0)
    q = torch.tensor([[-2.5, 1.0]])  # the pre-activations are 1 and -1
    assert mixer(q, torch.zeros(1, 1)).item() == pytest.approx(5 * 1 + 6 * (math.exp(-1) - 1) + 7)


def test_reference_qmix_has_the_published_sizes():
    shapes = [tuple(p.shape) for p in mafqi.QMIX(3, 5, 10, reference=True).parameters() if p.dim() == 2]
    assert shapes == [(64, 10), (3 * 32, 64), (32, 10), (64, 10), (32, 64), (32, 10), (1, 32)]


def test_reference_qplex_by_hand_detaches_the_scaled_advantage():
    mixer, log = mafqi.QPLEX(2, 3, 1, reference=True), math.log
    parts = mixer.reference_mixer
    parts.scale, parts.shift = Constant(-2.0, 3), Constant(4.0, 6)
    parts.scale.output.requires_grad_()
    # Agent 0's weight is 8 * 1/2 * 3/4 + 4 * 1/2 * 1/2 = 4.
    parts.keys = nn.ModuleList([Constant(-8.0), Constant(4.0)])
    parts.agent_gates = nn.ModuleList([Constant(0.0, 0), Constant(0.0, 0)])
    parts.action_gates = nn.ModuleList([Constant(log(3), 0), Constant(0.0, 0)])
    value = mixer(torch.tensor([[1.0, 2.0]]), torch.tensor([[9.0]]), BEST, ACTIONS)
    assert value.item() == pytest.approx(2 * (1.5 + 4 * -0.5) + 3 * 2 + 4 + 6)
    value.backward()
    assert parts.scale.output.grad.tolist() == [[-1, 2]]  # q, times the sign of the output


@pytest.mark.parametrize(("output", "weight"), [(3.0, 3), (-0.75, -0.75), (-4.0, 2)])
def test_qfix_by_hand_detaches_the_advantage(output, weight):
    mixer, q = QFIX(2, 3, 1), torch.tensor([[1.0, 2.0]], requires_grad=True)
    mixer.advantage_weight, mixer.state_value = Constant(output), Constant(10.0)
    value = mixer(q, torch.tensor([[9.0]]), BEST, ACTIONS)
    assert value.item() == pytest.approx(3 + weight * -0.5 + 10)
    assert mixer.advantage_weight.features.tolist() == [[9, 0, 0, 1, 1, 0, 0]]
    value.backward()
    assert q.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize("algo", ["vdn", "qmix"])
@pytest.mark.parametrize("seed", range(5))
def test_the_team_value_never_falls_when_a_utility_rises(algo, seed):
    algorithm, generator = make_perturbed(algo, seed, 0.2)
    utilities, state = torch.randn(500, 3, generator=generator), 3 * torch.randn(500, 6, generator=generator)
    before = algorithm.mixer(utilities, state)
    for agent in range(3):
        increase = algorithm.mixer(utilities + 0.5 * torch.eye(3)[agent], state) - before
        assert increase.min() >= 0
        assert increase.mean() > 0


@pytest.mark.parametrize(
    ("algo", "algo_args"),
    [
        *((algo, {}) for algo in ("vdn", "qmix", "qplex", "qfix", "hysteretic-qplex")),
        *((algo, {"reference": True}) for algo in ("qmix", "qplex")),
        ("qfix", {"monotonic": True, "reference": True}),
    ],
)
@pytest.mark.parametrize("seed", range(10))
def test_own_argmaxes_are_the_best_joint_action(algo, algo_args, seed):
    algorithm, generator = make_perturbed(algo, seed, 0.2, **algo_args)
    utilities = torch.randn(3, 3, generator=generator)
    values = compute_joint_values(algorithm, utilities, torch.randn(3, 2, generator=generator))
    assert values[np.ravel_multi_index(utilities.argmax(1).tolist(), (3, 3, 3))] == values.max()
    assert values.min() < values.max()


def test_qplex_fits_a_table_that_no_monotone_mixer_can():
    cooperating = (JOINT_ACTIONS == 0).sum(1)
    table = torch.where(cooperating == 3, 1.0, torch.where(cooperating > 0, -1.0, 0.0))
    algorithm, _ = make_perturbed("qplex", 0, 0.0)
    optimizer, utilities = SOAP(algorithm.mixer.parameters(), lr=0.0), torch.tensor([[0.3, 0.0, 0.0]] * 3)
    for step in range(400):
        values = compute_joint_values(algorithm, utilities, torch.ones(3, 2))
        optimizer.zero_grad()
        (values - table).square().sum().backward()
        for group in optimizer.param_groups:
            group["lr"] = 0.02 * (1 - step / 400)
        optimizer.step()
    assert (values - table).abs().max() < 0.05
