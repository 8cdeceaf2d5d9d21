"""Both tests of additivity, against shares that are derived analytically."""

import numpy as np
import pytest

from mafqi import Game, make_game
from mafqi.agents.data.features import assign_blocks
from mafqi.agents.runtime import configure_torch
from mafqi.diagnosis.fits import FitComparison
from mafqi.diagnosis.interchange import run_interchange_test
from mafqi.diagnosis.shares import AdditivityResult, Share
from mafqi.envs import GAMES


@pytest.fixture(autouse=True)
def use_one_thread():
    with configure_torch(1):
        yield


class CustomRewardGame(Game):
    """A game with the given reward function of x in [-1, 1]^N, and no known optimum."""

    def __init__(self, compute_reward, noise=0.0):
        super().__init__(3, 1, 2)
        self.compute_reward, self.noise = compute_reward, noise

    def reward(self, s, a):
        return self.compute_reward(2 * s[..., 0] - 1)

    def transition(self, s, a, rng):
        return self.sample_states(len(s), rng)

    def step(self, s, a, rng):
        next_states, reward, terminated = super().step(s, a, rng)
        return next_states, reward + self.noise * s.prod((1, 2)) * rng.standard_normal(len(s)), terminated

    v_star = gap = optimal_actions = None


def make_rng():
    return np.random.default_rng(0)


def compute_sum_with_product(x):
    """Variances 1 for the sum and 4/9 for the product, so the share is 4/13."""
    return x.sum(1) + 2 * x[:, 0] * x[:, 2]


def make_dataset(x, rewards, actions=None, next_states=None):
    n = len(x)
    return {
        "observations": x.reshape(n, x.shape[1], -1),
        "next_observations": (x[::-1] if next_states is None else next_states).reshape(n, x.shape[1], -1),
        "actions": np.zeros(x.shape[:2], np.int64) if actions is None else actions,
        "rewards": rewards,
        "terminated": np.zeros(n, bool),
        "truncated": np.ones(n, bool),
    }


@pytest.mark.parametrize("name", GAMES)
def test_interchange_agrees_with_each_games_proof(name):
    game = make_game(name)
    reward, kernel, _ = run_interchange_test(game, 20_000, make_rng())
    assert reward.is_additive is game.structure.reward_additive
    assert kernel.is_additive is game.structure.transition_additive


@pytest.mark.parametrize("noise", [0, 3])
def test_interchange_measures_the_share_and_the_pair_through_noise(noise):
    reward, kernel, _ = run_interchange_test(
        CustomRewardGame(compute_sum_with_product, noise), 40_000, make_rng()
    )
    assert reward.deciding_part.share == pytest.approx(4 / 13, abs=0.03)
    assert reward.pairs[0].agents == (0, 2)
    assert reward.pairs[0].share > 0.9
    assert kernel.is_additive is True  # the next state depends on no agent


def test_interchange_counts_a_three_way_term_once():
    reward, _, _ = run_interchange_test(
        CustomRewardGame(lambda x: x.sum(1) + 3 * x.prod(1)), 40_000, make_rng()
    )
    assert reward.deciding_part.share == pytest.approx(1 / 4, abs=0.03)


def test_interchange_on_a_payoff_table_matches_its_row_and_column_means():
    table = np.array([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])
    residual = table - table.mean(0) - table.mean(1)[:, None] + table.mean()
    reward, _, coverage = run_interchange_test(make_game("matrix-v0"), 40_000, make_rng())
    assert reward.deciding_part.share == pytest.approx(residual.var() / table.var(), abs=0.05)
    assert "only actions" in coverage


def test_a_reward_that_is_never_sampled_is_inconclusive_when_queried():
    assert (
        run_interchange_test(CustomRewardGame(lambda x: 1.0 * (x > 0.99).all(1)), 5000, make_rng())[
            0
        ].is_additive
        is None
    )


def test_interaction_rises_with_coupling():
    games = [make_game("nondecomp-v0", coupling=coupling) for coupling in (0, 0.25, 0.5, 1)]
    shares = [run_interchange_test(game, 10_000, make_rng())[0].deciding_part.share for game in games]
    assert shares[0] < 1e-6
    assert (np.diff(shares) > 0.005).all()


def test_fits_measure_the_share_and_the_pair_through_noise():
    rng = make_rng()
    x = rng.uniform(-1, 1, (8000, 3))
    result = FitComparison(
        make_dataset(x, compute_sum_with_product(x) + rng.standard_normal(8000)), rng
    ).measure_reward()
    assert result.is_additive is False
    assert result.deciding_part.share == pytest.approx(4 / 13, abs=0.07)
    assert result.deciding_part.unexplained == pytest.approx(9 / 22, abs=0.05)
    assert result.pairs[0].agents == (0, 2)


@pytest.mark.parametrize(("noise", "verdict"), [(0, True), (1, True), (30, None)])
def test_noise_is_not_reported_as_interaction(noise, verdict):
    rng = make_rng()
    x, actions = rng.uniform(-1, 1, (8000, 3)), rng.integers(3, size=(8000, 3))
    heteroscedastic_noise = noise * np.abs(x[:, 0] * x[:, 1]) * rng.standard_normal(8000)
    rewards = np.sin(3 * x + actions).sum(1) + heteroscedastic_noise
    assert FitComparison(make_dataset(x, rewards, actions), rng).measure_reward().is_additive is verdict


@pytest.mark.parametrize(("event_count", "note"), [(0, "never varied"), (12, "about 12 times")])
def test_a_sparse_reward_is_inconclusive(event_count, note):
    x = make_rng().uniform(-1, 1, (5000, 2))
    result = FitComparison(
        make_dataset(x, 1.0 * (np.arange(5000) < event_count)), make_rng()
    ).measure_reward()
    assert result.is_additive is None
    assert note in result.deciding_part.note


def test_slow_independent_moves_are_a_product_even_if_all_agents_observe_the_state():
    rng = make_rng()
    positions, actions = rng.uniform(-1, 1, (4000, 2)), rng.integers(2, size=(4000, 2))
    observations, next_states = (
        np.stack([p, p], 1) for p in (positions, positions + 0.02 * (2 * actions - 1))
    )
    result = FitComparison(
        make_dataset(observations, np.zeros(4000), actions, next_states), rng
    ).measure_kernel()
    assert result.parts[0].share < 0.01
    assert result.is_additive is False


def test_a_kernel_that_follows_a_random_leader_is_additive():
    rng = make_rng()
    x = rng.uniform(-1, 1, (12_000, 2))
    leader = x[np.arange(len(x)), rng.integers(2, size=len(x))]
    dataset = make_dataset(x, np.zeros(len(x)), next_states=np.stack([leader, leader], 1))
    assert FitComparison(dataset, rng).measure_kernel().is_additive is True


@pytest.mark.parametrize(
    ("first_step_share", "verdict"),
    [((0.06, 0.04, 0.08), False), ((0.02, 0.0, 0.05), None), ((0.0, 0.0, 0.03), True)],
)
def test_first_steps_can_override_the_overall_verdict(first_step_share, verdict):
    assert (
        AdditivityResult([Share("all", 0.002, 0.001, 0.003), Share("first", *first_step_share)]).is_additive
        is verdict
    )


def test_episodes_are_not_split_unless_they_are_very_long():
    x = np.arange(1000.0)[:, None]
    dataset = make_dataset(x, np.zeros(1000), next_states=x + 1)
    assert (assign_blocks(dataset | {"truncated": np.arange(1000) % 5 == 4}) == np.arange(1000) // 5).all()
    assert (assign_blocks(dataset | {"truncated": np.zeros(1000, bool)}) == np.arange(1000) // 10).all()
