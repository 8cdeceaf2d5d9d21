"""The targets and losses of the algorithms that define their own, against hand-computed values."""

import math

import pytest
import torch
from learner_tools import VECTOR_SPACE, make_agents, make_algorithm, make_inputs, make_spec
from torch import nn

import mafqi
from mafqi.envs.render import list_cells
from mafqi.training.session import Session

SPEC = make_spec([VECTOR_SPACE] * 2, [2, 2])
UTILITIES = [[1.0, 3.0], [2.0, 0.0]]  # the greedy action is (1, 0), and the sums are [[3, 1], [5, 3]]
CRITIC_TABLE = torch.tensor([[9.0, 0.0], [4.0, 7.0]])  # its best action is not the greedy one


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def look_up_critic(features):
    one_hot = features[..., 4:8]  # between the state and the utilities
    return CRITIC_TABLE[one_hot[..., 1].long(), one_hot[..., 3].long()][..., None]


def make_case(algo, **algo_args):
    """The algorithm with fixed utilities, and a batch of the joint actions (0, 0) and (0, 1)."""
    algorithm = make_algorithm(make_agents(SPEC), algo, algo_args=algo_args, outlier_threshold=1e30)
    algorithm.agents = Function(lambda inputs: torch.tensor(UTILITIES).expand(2, 1, 2, 2))
    algorithm.critic = Function(look_up_critic)
    inputs, ones = make_inputs(SPEC, torch.zeros(2, 1, 2, 2)), torch.ones(2, 1)
    actions, reward = torch.tensor([[[0, 0]], [[0, 1]]]), torch.tensor([[4.0], [-3.0]])
    return algorithm, mafqi.Batch(inputs, actions, reward, 0.5 * ones, inputs, ones.bool())


@pytest.mark.parametrize("algo", ["ow-qmix", "qtran"])
def test_targets_take_the_critic_at_the_agents_greedy_action(algo):
    algorithm, batch = make_case(algo)
    assert algorithm.compute_targets(batch)["value"].tolist() == [[4 + 0.5 * 4], [-3 + 0.5 * 4]]


def test_iql_has_an_advantage_per_agent():
    algorithm, batch = make_case("iql")
    assert algorithm.compute_advantage(batch.inputs, batch.actions).tolist() == [[[-2, 0]], [[-2, -2]]]


def test_ow_qmix_gives_overestimates_the_weight_alpha():
    algorithm, batch = make_case("ow-qmix")
    algorithm.mixer = mafqi.VDN(2, 2, 4)
    loss, _ = algorithm.compute_loss(batch, algorithm.compute_targets(batch))
    critic_loss, mixer_loss = ((9 - 6) ** 2 + (0 + 1) ** 2) / 2, ((3 - 6) ** 2 + 0.1 * (1 + 1) ** 2) / 2
    assert loss.item() == pytest.approx(critic_loss + mixer_loss)


def test_qtran_loss_by_hand():
    algorithm, batch = make_case("qtran")
    algorithm.state_value = Function(lambda state: torch.ones(2, 1, 1))
    loss, _ = algorithm.compute_loss(batch, algorithm.compute_targets(batch))
    # At (0, 1) the sum plus V is 2, which is above the critic and so costs nothing.
    assert loss.item() == pytest.approx(5 + (5 + 1 - 4) ** 2 + 0.1 * (3 + 1 - 9) ** 2 / 2)


@pytest.mark.parametrize(("progress", "alpha"), [(0, 0.04), (0.55, 0.04), (0.625, 0.2), (0.7, 1), (1, 1)])
def test_hysteretic_qplex_by_hand(progress, alpha):
    algorithm, batch = make_case("hysteretic-qplex", alpha=0.04)
    algorithm.progress.fill_(progress)
    # b = 1, w = (2, the upper bound) and p = 2.
    output = torch.tensor([3 * math.atanh(math.log(2) / 3), 1e3, math.log(math.expm1(2))])
    algorithm.state_value = Function(lambda state: torch.ones(2, 1, 1))
    algorithm.interaction = Function(lambda features: output.expand(2, 1, 3))
    values = algorithm.compute_team_q(batch.inputs, batch.actions).flatten().tolist()
    assert values == pytest.approx([5 + 1 + 2 * -2 - 2, 5 + 1 + 2 * -2 + math.exp(3) * -2 - 2], abs=1e-4)
    assert algorithm.compute_greedy_value(batch.inputs).tolist() == [[6], [6]]

    # The values are 0 and 6. Both targets exceed the greedy value, but the second action is the greedy one.
    batch = batch._replace(actions=torch.tensor([[[0, 0]], [[1, 0]]]))
    loss, _ = algorithm.compute_loss(batch, {"value": torch.tensor([[7.0], [8.0]])})
    prior = (math.log(101) + 2 * math.log(401) / 2) * 0.006 * max(progress - 0.55, 0) / 0.45
    assert loss.item() == pytest.approx((7**2 + alpha * 2**2) / (1 + alpha) + prior, abs=1e-4)
    loss, _ = algorithm.compute_loss(batch, {"value": torch.tensor([[5.0], [8.0]])})
    assert loss.item() == pytest.approx((5**2 + 2**2) / 2 + prior, abs=1e-4)

    loss.backward()
    assert algorithm.optimism.grad.item() == pytest.approx(5 + 2)  # towards the mean error, -3.5
    algorithm.optimism.data.fill_(0.5)
    assert algorithm.compute_greedy_value(batch.inputs).tolist() == [[5.5], [5.5]]


def test_hysteretic_qplex_finds_an_optimum_that_is_surrounded_by_penalties():
    game = mafqi.make_game("matrix-v0", payoff=[[8, -12, -12], [-12, 6, 0], [-12, 0, 6]])
    session = Session(mafqi.Config(algo="hysteretic-qplex", steps=6000, collect_steps=200, seed=300), game)
    for _ in session:
        pass
    assert session.policy.q_total(*list_cells(game)).max() == pytest.approx(8, abs=0.3)
    assert mafqi.score(game, session.policy.batched(), episodes=2).return_mean == 8


@pytest.mark.parametrize(
    ("algo", "metric", "expected"),
    [
        ("ow-qmix", "critic_loss", {"critic"}),
        ("ow-qmix", "mixer_loss", {"agents", "mixer"}),
        ("qtran", "critic_loss", {"critic"}),
        ("qtran", "opt_loss", {"agents", "state_value"}),
        ("qtran", "nopt_loss", {"agents", "state_value"}),
    ],
)
def test_each_loss_trains_only_its_own_networks(algo, metric, expected):
    algorithm, batch = make_algorithm(make_agents(SPEC), algo, outlier_threshold=1e30), make_case(algo)[1]
    algorithm.compute_loss(batch, {"value": batch.reward})[1][metric].backward()
    assert {name.split(".")[0] for name, p in algorithm.named_parameters() if p.grad is not None} == expected


@pytest.mark.parametrize(
    ("algo", "name"), [("ow-qmix", "alpha"), ("hysteretic-qplex", "alpha"), ("qtran", "opt_weight")]
)
def test_a_negative_weight_is_an_input_error(algo, name):
    with pytest.raises(mafqi.InputError, match=name):
        make_case(algo, **{name: -1})
