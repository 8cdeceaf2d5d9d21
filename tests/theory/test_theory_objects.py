"""The operators and the projection, against hand-computed answers, least squares and quadrature."""

import subprocess
import sys
from functools import reduce
from itertools import islice

import numpy as np
import pytest

from mafqi import InputError, make_game, theory
from mafqi.envs import LADDER
from mafqi.envs.render import list_cells


def sample_points(game, n=256):
    rng = np.random.default_rng(7)
    return game.sample_states(n, rng), game.sample_actions(n, rng)


def zero_q(s, a):
    return np.zeros(len(s))


def get_iterate(game, k, **grid):
    return next(islice(theory.projected_iteration(game, **grid), k, None))


@pytest.mark.parametrize("shape", [(5,), (2, 3), (3, 4, 2), (2, 2, 3, 2)])
@pytest.mark.parametrize("uniform", [True, False])
def test_projection_is_weighted_least_squares(shape, uniform):
    rng = np.random.default_rng(0)
    table = rng.normal(size=shape)
    marginals = [np.ones(size) if uniform else rng.random(size) for size in shape]
    design = np.hstack([np.eye(size)[i.ravel()] for size, i in zip(shape, np.indices(shape), strict=True)])
    sqrt_weights = np.sqrt(reduce(np.multiply.outer, marginals)).ravel()
    fitted = design @ np.linalg.lstsq(design * sqrt_weights[:, None], table.ravel() * sqrt_weights)[0]
    assert np.allclose(theory.project(table, None if uniform else marginals).ravel(), fitted)


@pytest.mark.parametrize(("actions", "norm"), [(20, 4.4295), (100, 4.8806)])
def test_the_projections_sup_norm_exceeds_n_plus_one_and_approaches_2n_minus_one(actions, norm):
    table = np.where((np.indices([actions] * 3) == 0).any(axis=0), 1.0, -1.0)
    assert np.abs(theory.project(table)).max() == pytest.approx(norm, abs=1e-3)


def test_nearest_additive_and_its_distance_for_a_product():
    # x y = (x + y) / 2 - 1/4 + (x - 1/2)(y - 1/2), and the last term has standard deviation 1/12.
    game = make_game("independent-v0", n_agents=2, state_dim=1)

    def product_q(s, a):
        return s[:, 0, 0] * s[:, 1, 0] + a[:, 0]

    nearest, (s, a) = theory.nearest_additive(game, product_q), sample_points(game)
    s = nearest.grid.snap(s)
    assert np.allclose(nearest(s, a), s.sum(axis=(1, 2)) / 2 - 0.25 + a[:, 0], atol=2e-3)
    assert theory.distance_from_additive(game, product_q) == pytest.approx(1 / 12, rel=0.06)


def test_bellman_maximizes_over_joint_actions_and_is_zero_after_termination():
    game = make_game("two-state-v0", gamma=0.5)
    table = np.array([[2.0, 1.0], [1.0, 6.0]])
    backup_q = theory.bellman(game, lambda s, a: table[a[:, 0], a[:, 1]])
    assert backup_q(*list_cells(game)).tolist() == [4, 3, 3, 0]


@pytest.mark.parametrize("name", ["decomp-v0", "nondecomp-v0", "unstable-v0"])
def test_q_star_is_a_fixed_point_and_the_value_of_its_own_policy(name):
    game = make_game(name, n_agents=2, state_dim=1, gamma=0.7)
    s, a = sample_points(game, 64)
    best = game.q_star(s, a)
    assert np.abs(theory.bellman(game, game.q_star, draws=200)(s, a) - best).mean() < 0.12
    assert np.allclose(theory.q_pi(game, game.q_star, draws=2)(s, a), best)
    assert theory.one_step_error(game, game.q_star, game.q_star) < 1e-5


def test_q_pi_by_hand():
    game = make_game("two-step-v0")
    # The additive fit selects the safe table, where every reward is 7, and (1, 1) in the risky one.
    assert np.allclose(
        theory.q_pi(game, get_iterate(game, 2))(*list_cells(game)), game.q_star(*list_cells(game))
    )
    # Always (0, 0): the risky table's reward is then 0.
    assert np.allclose(theory.q_pi(game, zero_q)(*list_cells(game))[:4], [6.93, 6.93, 0, 0])


def test_q_pi_is_the_discounted_return():
    game, rng = make_game("decomp-v0", gamma=0.6, state_dim=1), np.random.default_rng(1)
    policy = theory.nearest_additive(game, lambda s, a: -game.q_star(s, a), draws=1)  # the worst policy
    start = sample_points(game, 4)
    s, a = (x.repeat(4000, axis=0) for x in start)
    total = 0
    for t in range(16):
        s, reward, _ = game.step(s, a, rng)
        total, a = total + 0.6**t * reward, policy.greedy(s)
    value = theory.q_pi(game, policy, draws=1000)(*start)
    assert np.allclose(value, total.reshape(4, -1).mean(axis=1), atol=0.1)
    assert (game.q_star(*start) - value > 0.5).all()


def test_one_step_error_excludes_transition_noise():
    game = make_game("decomp-v0", n_agents=2, state_dim=1)

    def shifted_q(s, a):
        return game.q_star(s, a) + 1

    def doubled_q(s, a):
        return 2 * game.q_star(s, a)

    def backup_q(s, a):
        return game.reward(s, a) + 2 * game.gamma * game.expected_next_value(s, a) + 0.05

    assert theory.one_step_error(game, shifted_q, game.q_star) == pytest.approx(0.9, abs=1e-4)
    assert theory.one_step_error(game, doubled_q, backup_q) == pytest.approx(0.05, abs=1e-4)
    assert theory.one_step_error(game, zero_q, game.reward) < 1e-5


def test_one_step_error_agrees_with_a_long_average_and_follows_sigma():
    game = make_game("nondecomp-v0", state_dim=1)
    before, after = (get_iterate(make_game("nondecomp-v0", state_dim=1, instance=1), k) for k in (3, 4))
    s, a = (x[:1] for x in sample_points(game))
    exact = np.abs(
        theory.bellman(game, before, draws=1)(s.repeat(20_000, 0), a.repeat(20_000, 0)).mean() - after(s, a)
    )
    measured = theory.one_step_error(
        game, before, after, sigma=lambda n, rng: (s.repeat(n, 0), a.repeat(n, 0))
    )
    assert measured == pytest.approx(exact[0], abs=0.04)


def test_exact_iteration_gives_the_published_tables():
    two_step, matrix = make_game("two-step-v0"), make_game("matrix-v0")
    risky, first = [-1.5, 2.5, 2.5, 6.5], [0.99 * 7] * 2 + [0.99 * 6.5] * 2
    assert np.allclose(get_iterate(two_step, 2)(*list_cells(two_step)), first + [7] * 4 + risky)
    assert np.allclose(
        9 * get_iterate(matrix, 1)(*list_cells(matrix)), [-56, -44, -44, -44, -32, -32, -44, -32, -32]
    )


def test_greedy_actions_stay_within_each_agents_action_space():
    game = make_game("matrix-v0", payoff=[[-3, -2, -4], [-9, -8, -10]])
    assert get_iterate(game, 1).greedy(game.states).tolist() == [[0, 1]]


@pytest.mark.parametrize("gamma", [0.5, 0.9])
def test_two_state_follows_its_recursion(gamma):
    game, v = make_game("two-state-v0", gamma=gamma), 0
    for q in islice(theory.projected_iteration(game), 20):
        assert q(*list_cells(game)).max() == pytest.approx(v)
        v = 0.75 + 1.25 * gamma * v


@pytest.mark.parametrize(("gamma", "n_agents"), [(0.3, 3), (0.55, 3), (0.65, 3), (0.9, 3), (0.9, 2)])
def test_the_error_in_unstable_scales_by_gamma_rho(gamma, n_agents):
    game = make_game("unstable-v0", gamma=gamma, n_agents=n_agents, instance=100)
    steps = 16 if gamma < 0.5 else 40
    before, after = islice(theory.projected_iteration(game), steps, steps + 2)
    s, a = sample_points(game)
    s = after.grid.snap(s)
    old, new = (np.abs(q(s, a) - game.q_star(s, a)).max() for q in (before, after))
    assert new / old == pytest.approx(gamma * game.rho, rel=0.02)


@pytest.mark.parametrize("name", LADDER[:3])
def test_exact_iteration_finds_an_additive_q_star(name):
    game = make_game(name, gamma=0.5)
    q, (s, a) = get_iterate(game, 30, draws=32), sample_points(game)
    s = q.grid.snap(s)
    assert np.allclose(q(s, a), game.q_star(s, a), atol=1e-4)


def test_a_step_on_the_grid_is_the_projection_of_the_backup():
    game = make_game("monotonic-v0", state_dim=1)  # where Q* is not additive
    before, after = islice(theory.projected_iteration(game), 2, 4)
    direct = theory.nearest_additive(game, theory.bellman(game, before, draws=1), draws=512)
    s, a = sample_points(game)
    assert np.abs(after(s, a) - direct(s, a)).mean() < 0.06
    assert np.abs(after(s, a) - before(s, a)).mean() > 0.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.project(np.eye(2), [[1, 1]]), "one marginal per axis"),
        (lambda: theory.project(np.eye(2), [[1, 1], [2, -1]]), "non-negative"),
        (lambda: theory.bellman(make_game("decomp-v0", n_agents=16), zero_q), "joint actions"),
        (lambda: theory.bellman(make_game("decomp-v0"), zero_q, draws=0), "draws"),
        (lambda: theory.one_step_error(make_game("decomp-v0"), zero_q, zero_q, draws=10**6), "draws"),
        (lambda: theory.distance_from_additive(make_game("decomp-v0"), zero_q, points=10**10), "points"),
        (lambda: get_iterate(make_game("decomp-v0", state_dim=4), 1), "cells="),
        (lambda: get_iterate(make_game("decomp-v0", n_agents=64), 1), "kernel entries"),
    ],
)
def test_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_theory_needs_no_torch():
    code = "import sys, mafqi.theory, mafqi.cli.study; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
