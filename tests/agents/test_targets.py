"""Regression targets against hand-computed values."""

import pytest
import torch
from gymnasium.spaces import Box
from learner_tools import make_agents, make_algorithm, make_inputs, make_spec
from torch import nn

from mafqi.agents.data.batch import Batch
from mafqi.agents.targets import compute_lambda_returns

SPEC = make_spec([Box(0, 1, (1,))] * 2, action_counts=[2, 3])
INPUTS = make_inputs(SPEC, torch.zeros(1, 1, 2, 1))
UTILITIES = [[-3.0, -1.0], [-2.0, -7.0, -4.0]]  # agent 0's padding is 0, which an unmasked argmax would take


def make_sequence(*values):
    return torch.tensor([values])


class Table(nn.Module):
    def __init__(self, observation_space, n_actions):
        super().__init__()
        self.utilities = nn.Parameter(torch.zeros(n_actions))

    def forward(self, observations):
        return self.utilities.expand(len(observations), -1)


def set_utilities(algorithm, utilities):
    for network, values in zip(algorithm.agents.networks, utilities, strict=True):
        network.utilities.data = torch.tensor(values)


def make_batch(reward=1.0, discount=0.5):
    actions = torch.tensor([[[0, 2]]])
    return Batch(INPUTS, actions, make_sequence(reward), make_sequence(discount), INPUTS, make_sequence(True))


@pytest.mark.parametrize(
    ("td_lambda", "expected"), [(0, [6, 12, 18]), (0.5, [6.375, 11.5, 18]), (1, [6.5, 11, 18])]
)
def test_lambda_returns_by_hand(td_lambda, expected):
    reward, value = make_sequence(1.0, 2.0, 3.0), make_sequence(10.0, 20.0, 30.0)
    discount, valid_mask = make_sequence(0.5, 0.5, 0.5), make_sequence(True, True, True)
    assert compute_lambda_returns(reward, discount, value, valid_mask, td_lambda).tolist() == [expected]


def test_returns_bootstrap_at_a_time_limit_and_stop_at_termination():
    # A truncated step, the invalid step between two episodes, and a terminal step.
    reward, value = make_sequence(1.0, 999.0, 3.0), make_sequence(10.0, 999.0, 999.0)
    discount, valid_mask = make_sequence(0.5, 0.5, 0.0), make_sequence(True, False, True)
    assert compute_lambda_returns(reward, discount, value, valid_mask, 1.0)[0, [0, 2]].tolist() == [6, 3]


@pytest.mark.parametrize(
    ("algo", "double_q", "next_values"),
    [("vdn", False, [-3]), ("iql", False, [-1, -2]), ("vdn", True, [15]), ("iql", True, [10, 5])],
)
def test_each_agent_takes_its_own_allowed_argmax(algo, double_q, next_values):
    algorithm = make_algorithm(make_agents(SPEC, Table), algo, double_q=double_q)
    set_utilities(algorithm, [[90.0, 10.0], [5.0, 80.0, 70.0]])  # the target network's own argmax gives 170
    algorithm.update_target_network()
    set_utilities(algorithm, UTILITIES)
    targets = algorithm.compute_targets(make_batch())["value"]
    assert targets.flatten().tolist() == [1 + 0.5 * value for value in next_values]


@pytest.mark.parametrize(("algo", "expected"), [("vdn", (-7 - 1) ** 2), ("iql", (4**2 + 5**2) / 2)])
def test_the_loss_is_the_mean_squared_error_of_the_valid_steps(algo, expected):
    algorithm = make_algorithm(make_agents(SPEC, Table), algo)
    set_utilities(algorithm, UTILITIES)
    inputs = make_inputs(SPEC, torch.zeros(1, 2, 2, 1))
    batch = make_batch()._replace(
        inputs=inputs, actions=torch.tensor([[[0, 2], [1, 1]]]), valid_mask=make_sequence(True, False)
    )
    targets = make_sequence(1.0, 999.0)
    loss, _ = algorithm.compute_loss(batch, {"value": targets[..., None] if algo == "iql" else targets})
    assert loss.item() == pytest.approx(expected)
