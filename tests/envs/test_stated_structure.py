"""Each field of `game.structure` agrees with numerical tests of additivity and monotonicity."""

import itertools

import numpy as np
import pytest

from mafqi.envs import GAMES, LADDER, Structure, make_game

CASES = [
    *[(game_id, {}) for game_id in GAMES],
    *[(game_id, {"n_agents": 4, "instance": 7}) for game_id in LADDER],
    *[(game_id, {"gamma": 0}) for game_id in GAMES],
    ("nondecomp-v0", {"coupling": 0}),
    ("entangled-v0", {"coupling": 0}),
    ("two-state-v0", {"gamma": 0.5}),
]


@pytest.fixture(params=CASES, ids=str)
def game(request):
    game_id, params = request.param
    return make_game(game_id, **params)


def sample_swapped_pairs(game, n, rng):
    """Return two samples, then both with agent 0 swapped. For an additive f, f(0) + f(1) = f(2) + f(3)."""
    s = np.stack([game.sample_states(n, rng) for _ in range(2)] * 2)
    a = np.stack([game.sample_actions(n, rng) for _ in range(2)] * 2)
    if hasattr(game, "states"):  # the agents of a finite game share one state
        s[:] = s[0]
    for x in (s, a):
        x[[2, 3], :, 0] = x[[3, 2], :, 0]
    return zip(s, a, strict=True)


def measure_interaction(game, function):
    values = [function(s, a) for s, a in sample_swapped_pairs(game, 2000, np.random.default_rng(0))]
    return np.abs(values[0] + values[1] - values[2] - values[3]).max()


def test_reward(game):
    measured = measure_interaction(game, game.reward)
    assert measured < 1e-5 if game.structure.reward_additive else measured > 0.1


def test_kernel(game):
    rng, pair_count, sample_count = np.random.default_rng(0), 40, 1000
    frequencies = 3 * rng.normal(size=(game.n_agents * game.state_dim, 8)).astype(np.float32)
    features = [
        np.cos(
            game.transition(s.repeat(sample_count, 0), a.repeat(sample_count, 0), rng).reshape(
                pair_count, sample_count, -1
            )
            @ frequencies
        )
        for s, a in sample_swapped_pairs(game, pair_count, rng)
    ]
    contrast = features[0] + features[1] - features[2] - features[3]
    z = np.abs(contrast.mean(axis=1)) / (contrast.std(axis=1) / np.sqrt(sample_count) + 1e-4)
    assert z.max() < 4.5 if game.structure.transition_additive else z.max() > 7


def has_ranking_reversal(game, s):
    """Return whether the others' actions ever reverse agent 0's preference between two of its own."""
    a = np.array(list(itertools.product(*map(range, game.action_counts))))
    q = game.q_star(s.repeat(len(a), axis=0), np.tile(a, (len(s), 1))).reshape(len(s), game.n_actions, -1)
    preference = q[:, :, None] - q[:, None]
    return ((preference.max(axis=-1) > 1e-4) & (preference.min(axis=-1) < -1e-4)).any()


def test_class_of_q_star(game):
    (s, _), _, (swapped, _), _ = sample_swapped_pairs(game, 500, np.random.default_rng(0))
    a = game.optimal_actions(s)
    a[:, 0] = game.optimal_actions(swapped)[:, 0]  # each agent keeps the optimal action for its own state
    if measure_interaction(game, game.q_star) < 1e-5:
        measured = "additive"
    elif game.gap(swapped, a).max() > 0.01:
        measured = "no local IGM"
    else:
        measured = "IGM only" if has_ranking_reversal(game, s[:3]) else "monotone"
    assert game.structure.q_class == measured


@pytest.mark.parametrize("game_id", GAMES)
def test_the_class_describes_the_default_game(game_id):
    assert GAMES[game_id].structure == make_game(game_id).structure
    assert GAMES[game_id].question.endswith("?")


@pytest.mark.parametrize(
    ("payoff", "structure"),
    [
        ([[0, 1, 5], [2, 3, 7]], Structure(True, True, "additive")),
        ([[0, 1], [1, 8]], Structure(False, True, "monotone")),
        ([[1, 0], [0, 1]], Structure(False, True, "IGM only")),
        ([[[0, 0], [0, 0]], [[0, 0], [0, 1]]], Structure(False, True, "monotone")),
    ],
)
def test_a_custom_payoff_is_classified(payoff, structure):
    assert make_game("matrix-v0", payoff=payoff).structure == structure


@pytest.mark.parametrize("game_id", ["nondecomp-v0", "entangled-v0"])
def test_interaction_rises_with_coupling(game_id):
    games = [make_game(game_id, coupling=coupling) for coupling in (0.1, 0.4, 1)]
    low, middle, high = (measure_interaction(game, game.reward) for game in games)
    assert low < middle < high


def test_q_star_of_entangled_is_additive_with_global_observations():
    game, rng = make_game("entangled-v0", observe="global"), np.random.default_rng(0)
    s, a, b = game.sample_states(200, rng), game.sample_actions(200, rng), game.sample_actions(200, rng)
    summed_differences = sum(
        game.q_star(s, np.where(agent_mask, b, a)) - game.q_star(s, a) for agent_mask in np.eye(3, dtype=bool)
    )
    assert np.allclose(summed_differences, game.q_star(s, b) - game.q_star(s, a), atol=1e-4)
    assert game.structure.q_class == "additive"
