"""Algorithm 1 with real networks: the paper's two classes, and the published tables."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import mafqi
from mafqi import theory
from mafqi.agents.networks.constrained import Sparse, TwoLayer
from mafqi.envs.render import list_cells
from mafqi.training.session import Session


def train_policy(sigma=None, **settings):
    session = Session(mafqi.Config(data="uniform", seed=100, **settings), sigma=sigma)
    for _ in session:
        pass
    return session.policy


def train_on_all_cells(env, **settings):
    """Each batch holds every state and joint action equally often, so a short run has no sampling noise."""
    states, actions = list_cells(mafqi.make_game(env))

    def repeat_cells(count, rng):
        indices = np.arange(count) % len(states)
        return states[indices], actions[indices]

    return train_policy(repeat_cells, env=env, steps=36 * 30, collect_steps=36, gradient_steps=12, **settings)


def get_weights(network):
    return [parameter.detach().numpy().copy() for parameter in network.parameters()]


def compute_utilities(network, observations):
    return network(observations, agent_index=None, is_present=None).detach()


def compute_path_norms(network):
    """sum_k |a_k| (||b_k||_1 + |c_k|) for each action, term by term."""
    weight, bias, output = get_weights(network)
    units = list(zip(weight, bias, strict=True))
    return [
        sum(abs(a) * (sum(abs(b)) + abs(c)) for a, (b, c) in zip(row, units, strict=True)) for row in output
    ]


def iterate_networks(**settings):
    """The agents' networks, at the start and after each iteration."""
    config = mafqi.Config(env="decomp-v0", data="uniform", steps=2560, collect_steps=256, **settings)
    session = Session(config)
    yield session.policy.agents.networks
    for _ in session:
        yield session.policy.agents.networks


@pytest.mark.parametrize("sparsity", [150, 2000])
def test_sparse_weights_stay_in_the_class(sparsity):
    at_limit = False
    for networks in iterate_networks(network="sparse", sparsity=sparsity, learning_rate=0.05):
        flat = [np.concatenate([w.ravel() for w in get_weights(network)]) for network in networks]
        counts = [network.compute_metrics()["nonzero_weights"] for network in networks]
        assert counts == list(map(np.count_nonzero, flat)) and max(counts) <= sparsity
        assert np.abs(flat).max() <= 1
        at_limit |= np.abs(flat).max() == 1
    assert at_limit


def test_sparse_projection_keeps_the_largest_weights():
    network = Sparse(
        Box(0, 1, (1,)), 1, has_dynamic_agents=False, hidden_sizes=[2], sparsity=3, utility_bound=1.0
    )
    torch.nn.utils.vector_to_parameters(torch.tensor([0.1, -3, 0.5, 0.2, -0.6, 0.3]), network.parameters())
    network.project_weights()
    assert torch.cat([p.flatten() for p in network.parameters()]).tolist() == pytest.approx(
        [0, -1, 0.5, 0, -0.6, 0]
    )


def test_sparse_outputs_stay_within_q_max_over_n():
    game = mafqi.make_game("decomp-v0")
    network = next(iterate_networks(network="sparse"))[0]
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.fill_(1)
    outputs = compute_utilities(network, torch.rand(16, 2, generator=torch.Generator()))
    assert float(outputs.abs().max()) == pytest.approx(game.reward_bound / (1 - game.gamma) / 3)


@pytest.mark.parametrize("sparsity", [100, 400])
def test_a_very_sparse_network_still_learns(sparsity):
    policy = train_policy(
        env="decomp-v0", gamma=0, network="sparse", sparsity=sparsity, steps=20_000, collect_steps=2000
    )
    score = mafqi.score(policy.game, policy.batched(), policy.q_total, episodes=2)
    assert score.q_rmse < 0.85 * score.q_std  # a network whose paths were all cut scores 1 or more


def test_path_norms_stay_in_the_class():
    largest = []
    for networks in iterate_networks(
        network="two-layer", hidden_sizes=(16,), path_norm=3, learning_rate=0.05
    ):
        for network in networks:
            largest.append(max(compute_path_norms(network)))
            assert network.compute_metrics()["path_norm"] == pytest.approx(largest[-1], rel=1e-5)
    assert max(largest) == pytest.approx(3, rel=1e-5)


def test_two_layer_is_the_formula_and_is_unchanged_inside_the_class():
    network = TwoLayer(Box(0, 1, (3,)), 4, has_dynamic_agents=False, hidden_sizes=[8], path_norm=1e3)
    weight, bias, output = get_weights(network)
    network.project_weights()
    x = torch.rand(5, 3, generator=torch.Generator())
    expected = np.maximum(x.numpy() @ weight.T + bias, 0) @ output.T
    assert np.allclose(compute_utilities(network, x), expected, atol=1e-6)


@pytest.mark.parametrize("network", ["sparse", "two-layer"])
@pytest.mark.parametrize(
    ("env", "gamma", "steps"), [("decomp-v0", 0.9, 150_000), ("nondecomp-v0", 0.1, 150_000)]
)
def test_both_classes_learn(network, env, gamma, steps):
    sizes = {
        "steps": steps,
        "collect_steps": 5000,
        "gradient_steps": 40,
        "env_args": {"n_agents": 2, "state_dim": 1},
    }
    policy = train_policy(env=env, gamma=gamma, network=network, **sizes)
    assert mafqi.score(policy.game, policy.batched()).normalized_regret <= 0.05


@pytest.mark.parametrize(
    ("env", "table"),
    [
        ("two-step-v0", [6.93, 6.93, 6.435, 6.435, 7, 7, 7, 7, -1.5, 2.5, 2.5, 6.5]),
        ("matrix-v0", np.array([-56, -44, -44, -44, -32, -32, -44, -32, -32]) / 9),
    ],
)
def test_vdn_learns_the_additive_table(env, table):
    policy = train_on_all_cells(env)
    assert np.abs(policy.q_total(*list_cells(policy.game)) - table).max() < 0.1


def test_qmix_earns_eight():
    policy = train_on_all_cells("two-step-v0", algo="qmix")
    assert mafqi.score(policy.game, policy.batched()).return_mean == 8
    cells = list_cells(policy.game)
    assert np.allclose(theory.q_pi(policy.game, policy)(*cells), policy.game.q_star(*cells))


def test_one_step_error_between_iterates_by_hand():
    session = Session(mafqi.Config(env="two-state-v0", data="uniform", steps=300, collect_steps=100))
    game, cells = session.policy.game, list_cells(session.policy.game)
    session.iterate()
    before, old = theory.snapshot(session.policy), session.policy.q_total(*cells)
    session.iterate()
    backed_up = np.array([1, 0, 0, 0]) + game.gamma * old.max() * np.array([1, 1, 1, 0])
    exact = np.sqrt(np.mean((backed_up - session.policy.q_total(*cells)) ** 2))
    assert theory.one_step_error(game, before, session.policy, points=20_000) == pytest.approx(
        exact, rel=0.05
    )


def test_q_pi_rejects_recurrent_agents():
    policy = Session(mafqi.Config(env="decomp-v0", network="gru")).policy
    with pytest.raises(mafqi.InputError, match="memory"):
        theory.q_pi(policy.game, policy)


def test_a_vdn_policy_is_its_own_nearest_sum():
    policy = train_policy(env="matrix-v0", steps=40)
    game, cells = policy.game, list_cells(policy.game)
    assert np.allclose(theory.nearest_additive(game, policy)(*cells), policy.q_total(*cells), atol=1e-4)
    assert theory.distance_from_additive(game, policy) < 1e-4
