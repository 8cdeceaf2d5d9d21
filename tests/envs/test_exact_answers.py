"""Each game's Q* against answers that use only its reward and its transition."""

import itertools
import tracemalloc

import numpy as np
import pytest

from mafqi.envs import GAMES, LADDER, get_parameters, make_game
from mafqi.envs.landscape import Basis

SIZES = [(2, 1), (3, 2), (5, 3), (9, 7), (64, 16)]


def make_random_game(game_id, size):
    """Return the game with `size` = (n_agents, state_dim) and random other parameters, and the generator."""
    rng = np.random.default_rng([*size, len(game_id)])
    params = {
        "n_agents": size[0],
        "state_dim": 1 if game_id == "unstable-v0" else size[1],
        "gamma": rng.uniform(0.3, 0.99),
        "instance": rng.integers(10**6),
        "coupling": rng.uniform(0, 2),
        "payoff": rng.normal(size=rng.integers(1, 4, size=3)),
    }
    known_parameters = get_parameters(GAMES[game_id])
    return make_game(
        game_id, **{name: value for name, value in params.items() if name in known_parameters}
    ), rng


def list_joint_actions(game):
    return np.array(list(itertools.product(*map(range, game.action_counts))))


def fit_additive(table):
    return table.mean(0, keepdims=True) + table.mean(1, keepdims=True) - table.mean()


def tabulate_values(function, game, state):
    a = list_joint_actions(game)
    return function(np.repeat([state], len(a), axis=0), a).reshape(game.action_counts)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("game_id", GAMES)
def test_bellman_identity(game_id, size):
    game, rng = make_random_game(game_id, size)
    sample_count = 500 if size[0] == 64 else 6000
    s, a = game.sample_states(3, rng), game.sample_actions(3, rng)
    if game_id in LADDER:
        s[0] = s[0].round()  # corners, where reflection matters most
    next_s = game.transition(s.repeat(sample_count, axis=0), a.repeat(sample_count, axis=0), rng)
    next_values = game.v_star(next_s).reshape(3, sample_count)
    error = game.reward(s, a) + game.gamma * next_values.mean(axis=1) - game.q_star(s, a)
    assert (np.abs(error) <= 4.5 * next_values.std(axis=1) / np.sqrt(sample_count) + 1e-5).all()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("game_id", GAMES)
def test_gap_bound_and_fast_path(game_id, size):
    game, rng = make_random_game(game_id, size)
    s, a = game.sample_states(130, rng), game.sample_actions(130, rng)  # several chunks at the largest size
    assert (game.gap(s, game.optimal_actions(s)) == 0).all()
    assert (game.gap(s, a) >= 0).all()
    next_s, reward, terminated = game.step(s, a, np.random.default_rng(1))
    assert np.array_equal(next_s, game.transition(s, a, np.random.default_rng(1)))
    assert np.array_equal(reward, game.reward(s, a))
    assert np.array_equal(terminated, game.terminal(next_s))
    assert np.abs(reward).max() <= game.reward_bound < np.inf
    assert reward[-1] == pytest.approx(game.reward(s[-1:], a[-1:])[0], abs=1e-4)


@pytest.mark.parametrize("game_id", GAMES)
def test_v_star_and_reward_bound_over_all_joint_actions(game_id):
    game = make_game(game_id, instance=5)
    s, a = game.sample_states(200, np.random.default_rng(0)), list_joint_actions(game)
    pairs = s.repeat(len(a), axis=0), np.tile(a, (len(s), 1))
    np.testing.assert_allclose(game.q_star(*pairs).reshape(len(s), -1).max(axis=1), game.v_star(s), atol=1e-5)
    assert np.abs(game.reward(*pairs)).max() <= game.reward_bound


@pytest.mark.parametrize("game_id", LADDER)
def test_value_iteration_on_a_grid_finds_q_star(game_id):
    game, cells, sample_count = make_game(game_id, n_agents=2, state_dim=1, gamma=0.7, instance=3), 20, 300
    s = np.array(list(itertools.product((np.arange(cells) + 0.5) / cells, repeat=2)))[:, :, None]
    rewards, successors, exact = [], [], []
    for joint in list_joint_actions(game):
        a = np.tile(joint, (len(s), 1))
        # The same noise for every action, so that the maximum is not biased by sampling error.
        next_s = game.transition(
            s.repeat(sample_count, axis=0), a.repeat(sample_count, axis=0), np.random.default_rng(0)
        )
        cell = np.minimum(next_s[:, :, 0] * cells, cells - 1).astype(int) @ [cells, 1]
        origin = np.arange(len(s)).repeat(sample_count)
        successors.append(
            np.bincount(origin * len(s) + cell, minlength=len(s) ** 2).astype(np.float32) / sample_count
        )
        rewards.append(game.reward(s, a))
        exact.append(game.q_star(s, a))
    kernel = np.reshape(successors, (-1, len(s), len(s)))
    q = np.zeros_like(rewards)
    for _ in range(25):
        q = rewards + game.gamma * (kernel @ q.max(axis=0).astype(np.float32))
    assert np.sqrt(np.mean((q - exact) ** 2)) < 0.07 * game.v_star(s).std()


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_plane_waves_equal_the_product_of_cosines(dim):
    rng, basis = np.random.default_rng(0), Basis(dim)
    c, x, shifts = basis.sample_coefficients(2, rng), rng.random((20_000, 2, dim)), rng.normal(size=(3, dim))
    actual = basis.compute_weights(c, shifts) @ basis.compute_features(x)
    expected = [[c[i] @ basis.compute_terms(x[0, i] + shift) for shift in shifts] for i in range(2)]
    np.testing.assert_allclose(actual[:, :, 0], expected, atol=1e-5)
    # A small batch evaluates every cosine, and a large one uses a recurrence.
    np.testing.assert_allclose(basis.compute_features(x[:50]), basis.compute_features(x)[..., :50], atol=1e-5)
    np.testing.assert_allclose(
        (basis.compute_weights(c, 0 * shifts) @ basis.compute_features(x)).var(axis=2), 1, atol=0.05
    )


def test_a_large_batch_needs_little_temporary_memory():
    game, rng = make_game("entangled-v0", n_agents=64, state_dim=16), np.random.default_rng(0)
    s, a = game.sample_states(2000, rng), game.sample_actions(2000, rng)
    tracemalloc.start()
    game.reward(s, a)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16e6  # the features of the whole batch would take 141 MB


def test_q_star_of_nondecomp_is_independent_of_coupling():
    rng, independent = np.random.default_rng(0), make_game("independent-v0")
    s, a = independent.sample_states(50, rng), independent.sample_actions(50, rng)
    assert np.array_equal(make_game("nondecomp-v0", coupling=2).q_star(s, a), independent.q_star(s, a))


@pytest.mark.parametrize("n_agents", [2, 6])
def test_the_cost_of_stances(n_agents):
    m = n_agents / 2
    game = make_game("nonmonotonic-v0", n_agents=n_agents)
    s = game.sample_states(10, np.random.default_rng(0))
    best, first = game.optimal_actions(s), np.eye(n_agents, dtype=int)[0]
    np.testing.assert_allclose(game.gap(s, best + 5 * first), 2.5 * m)
    np.testing.assert_allclose(game.gap(s, best + 5 + 5 * first), m)
    game = make_game("monotonic-v0", n_agents=n_agents)
    expected = 1 + 6 * m / (1 + np.exp(-2 * game.v_star(s) / m)) * (1 - np.exp(-2 / m))
    np.testing.assert_allclose(game.gap(s, best + 5 * first), expected, atol=1e-5)


@pytest.mark.parametrize("instance", range(4))
def test_rho_and_the_cost_of_an_outbreak_by_simulation(instance):
    game, rng = make_game("unstable-v0", instance=instance), np.random.default_rng(0)
    x = (np.arange(400) + 0.5) / 400
    hazard = x[:, None] ** 4 * [1, 0.5]
    # One agent's term of the projected outbreak probability, minus its mean.
    agent_term = (1 - hazard.mean()) ** 2 * (hazard - hazard.mean())
    after_outbreak, after_none = (
        (game.transition(np.full((50_000, 3, 1), start), np.zeros((50_000, 3), int), rng) * 399.99).astype(
            int
        )
        for start in (1.0, 0.0)
    )
    value_difference = game.v_star(x[after_none]).mean() - game.v_star(x[after_outbreak]).mean()
    assert value_difference == pytest.approx(3 * 2, rel=0.01)  # so the error from Q = 0 is initially positive
    optimal_term = agent_term[np.arange(400), (x < 0.5).astype(int)]
    assert 3 * (optimal_term[after_outbreak].mean() - optimal_term[after_none].mean()) == pytest.approx(
        game.rho, rel=0.005
    )
    assert game.rho == pytest.approx(1.70, abs=0.005)


def test_two_step():
    game = make_game("two-step-v0")
    start, safe, risky = (tabulate_values(game.q_star, game, state) for state in game.states)
    np.testing.assert_allclose(start, [[6.93, 6.93], [7.92, 7.92]])
    np.testing.assert_allclose(safe, 7)
    np.testing.assert_allclose(fit_additive(risky), [[-1.5, 2.5], [2.5, 6.5]])
    frequencies = game.sample_states(3000, np.random.default_rng(0))[:, 0].mean(axis=0)
    np.testing.assert_allclose(frequencies, 1 / 3, atol=0.03)


def test_matrix():
    game = make_game("matrix-v0")
    fit = fit_additive(tabulate_values(game.q_star, game, game.states[0]))
    np.testing.assert_allclose(9 * fit, [[-56, -44, -44], [-44, -32, -32], [-44, -32, -32]])


def test_matrix_accepts_axes_of_unequal_length():
    payoff = np.arange(24).reshape(2, 3, 4)
    game = make_game("matrix-v0", payoff=payoff)
    assert (game.n_agents, game.n_actions, game.action_counts) == (3, 4, (2, 3, 4))
    assert np.array_equal(tabulate_values(game.reward, game, game.states[0]), payoff)
    assert game.optimal_actions(game.states).tolist() == [[1, 2, 3]]
    assert game.sample_actions(200, np.random.default_rng(0)).max(axis=0).tolist() == [1, 2, 3]


@pytest.mark.parametrize("gamma", [0, 0.8, 0.9999])
def test_two_state(gamma):
    game, v = make_game("two-state-v0", gamma=gamma), 1 / (1 - gamma)
    np.testing.assert_allclose(
        tabulate_values(game.q_star, game, game.states[0]), [[v, gamma * v], [gamma * v, 0]]
    )
    _, reward, ended = game.step(
        game.states.repeat(4, axis=0), list_joint_actions(game), np.random.default_rng(0)
    )
    backup = (reward + gamma * 10 * ~ended).reshape(2, 2)
    assert fit_additive(backup).max() == pytest.approx(3 / 4 + 5 / 4 * gamma * 10)
