"""Scores against hand-computed answers."""

import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo import test as conformance

from mafqi.envs import GAMES, compute_ci95, from_dict_policy, make_game, score
from mafqi.envs.errors import InputError
from mafqi.figures import comparison


def make_constant_policy(*action):
    return lambda observations: np.tile(action, (len(observations), 1))


@pytest.mark.parametrize("game_id", GAMES)
def test_the_optimal_policy_scores_zero_and_the_random_policy_one(game_id):
    game, rng = make_game(game_id, max_cycles=20), np.random.default_rng(5)
    optimal_score = score(game, game.optimal_actions, game.q_star, episodes=512)
    assert (
        optimal_score.regret,
        optimal_score.regret_ci95,
        optimal_score.normalized_regret,
        optimal_score.q_max_error,
    ) == (0, 0, 0, 0)
    assert optimal_score.return_mean == optimal_score.optimal_return > optimal_score.random_return
    random_score = score(game, lambda observations: game.sample_actions(len(observations), rng), episodes=512)
    assert random_score.normalized_regret == pytest.approx(1, abs=0.1)
    assert random_score.q_rmse is None


def test_regret_is_v_star_minus_the_discounted_return():
    game, rng = make_game("nondecomp-v0", gamma=0.6, max_cycles=25), np.random.default_rng(1)
    s = game.start_states(4000, rng)
    value_loss = game.v_star(s)
    for t in range(25):
        s, reward, _ = game.step(s, make_constant_policy(1, 0, 4)(s), rng)
        value_loss -= 0.6**t * reward
    result = score(game, make_constant_policy(1, 0, 4), episodes=4000)
    assert result.regret == pytest.approx(
        value_loss.mean(), abs=1.5 * (compute_ci95(value_loss) + result.regret_ci95)
    )


def test_hand_computed_scores():
    game = make_game("two-step-v0")
    result = score(
        game, make_constant_policy(0, 0), lambda s, a: game.q_star(s, a) + 3 * s[:, 0, 0], episodes=2000
    )
    assert (result.return_mean, result.return_ci95, result.optimal_return, result.episodes) == (7, 0, 8, 2000)
    assert result.regret == pytest.approx(0.99)
    assert result.random_return == pytest.approx(4.75, abs=0.2)
    assert result.normalized_regret == pytest.approx(1 / (8 - 4.75), rel=0.07)
    assert result.q_max_error == pytest.approx(3)
    assert result.q_rmse == pytest.approx(np.sqrt(3), rel=0.05)
    assert result.q_std == pytest.approx(np.std([6.93, 6.93, 7.92, 7.92, 7, 7, 7, 7, 0, 1, 1, 8]), rel=0.05)


def test_episodes_run_in_parallel_and_are_masked_after_they_end():
    shapes = []

    def policy(observations):
        shapes.append(observations.shape)
        return [[1, 1], [0, 0]] if len(shapes) == 1 else [[0, 0], [0, 0]]

    result = score(make_game("two-state-v0", max_cycles=4), policy, episodes=2)
    assert shapes == [(2, 2, 1)] * 4
    assert (result.return_mean, result.regret) == pytest.approx((2, 5))


def test_a_constant_payoff_has_no_regret():
    assert (
        score(make_game("matrix-v0", payoff=np.ones((2, 2))), make_constant_policy(0, 1)).normalized_regret
        == 0
    )


def test_ci95():
    assert compute_ci95([1, 2, 3]) == pytest.approx(
        4.3027 / np.sqrt(3), rel=1e-4
    )  # t at 2 degrees of freedom
    assert np.isnan(compute_ci95([1]))


def test_a_dict_policy():
    def act(observations):
        return {agent: int(observation[0] < 0.5) for agent, observation in reversed(observations.items())}

    assert score("unstable-v0", from_dict_policy(act), episodes=8).regret == 0


def test_a_stateful_dict_policy_has_one_hidden_state_per_episode():
    class StepCounter:
        def reset(self):
            self.step_count = 0

        def act(self, observations):
            self.step_count += 1
            return dict.fromkeys(observations, int(self.step_count > 3))

    policy = from_dict_policy(StepCounter().act)
    for _ in range(2):  # (0, 0) has reward 1, and (1, 1) ends the episode
        assert score("two-state-v0", policy, episodes=5).return_mean == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": make_constant_policy(0)}, "shape"),
        ({"policy": make_constant_policy(0, 3)}, "action of agent_1"),
        ({"policy": from_dict_policy(lambda observations: {"agent_0": 0})}, "no action for 'agent_1'"),
        (
            {"policy": make_constant_policy(0, 0), "q": lambda s, a: np.zeros((len(s), 1))},
            "one value per state",
        ),
        ({"policy": make_constant_policy(0, 0), "episodes": 0}, "episodes"),
    ],
)
def test_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        score("matrix-v0", **arguments)


def test_a_users_game_works_with_every_env_api_and_score():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_game.py"))
    game, rng = make_game("vote-v0", n_agents=4, gamma=0.5), np.random.default_rng(0)
    s, a = game.sample_states(1, rng).repeat(20_000, axis=0), make_constant_policy(1, 0, 1, 1)(range(20_000))
    next_s, reward, _ = game.step(s, a, rng)
    assert np.mean(reward + 0.5 * game.v_star(next_s)) == pytest.approx(game.q_star(s, a)[0], abs=0.01)
    conformance.parallel_api_test(pettingzoo.make("parallel", "vote-v0"), num_cycles=10)
    conformance.api_test(pettingzoo.make("aec", "vote-v0"), num_cycles=10)
    check_env(gymnasium.make("vote-v0").unwrapped, skip_render_check=True)
    vector = gymnasium.make_vec("vote-v0", num_envs=2, render_mode="rgb_array")
    vector.reset(seed=0)
    assert vector.step(vector.action_space.sample())[0] in vector.observation_space
    assert len(vector.render()) == 2
    assert score(game, game.optimal_actions).regret == 0
    assert len(comparison(game, game.optimal_actions, game.q_star).axes) == 6
    assert "vote-v0" not in GAMES
