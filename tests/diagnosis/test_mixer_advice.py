"""The rule that turns returns into advice, and the two policy evaluators."""

from functools import partial

import numpy as np
import pytest

from mafqi import Config, make_game
from mafqi.agents.runtime import configure_torch
from mafqi.config.env_source import open_env_source
from mafqi.diagnosis.advice import make_advice
from mafqi.diagnosis.evaluators import MonteCarloEvaluator
from mafqi.diagnosis.transitions import collect_transitions, open_vector_env
from mafqi.diagnosis.trials import compare_mixers, make_trial_config
from mafqi.envs import GameEnv
from mafqi.evaluation.fitted_q import FittedQEvaluator

NAMES = ("random", "vdn", "qmix", "hysteretic-qplex", "pooled")


class OutsideGameEnv(GameEnv):
    """A subclass is played as an outside env."""


def make_returns(*means, noise=0.0):
    """Every policy shares a large noise, which pairing must cancel."""
    rng = np.random.default_rng(0)
    shared, own = 500 * rng.standard_normal(100), rng.standard_normal((5, 100))
    own -= own.mean(1, keepdims=True)
    return {name: mean + shared + noise * row for name, mean, row in zip(NAMES, means, own, strict=True)}


@pytest.mark.parametrize(
    ("means", "recommended"),
    [
        ((0, 96, 100, 99, 100), "vdn"),
        ((0, 80, 97, 100, 90), "qmix"),
        ((0, 60, 60, 100, 100), "hysteretic-qplex"),
        ((0, 85, 86, 84, 100), "none"),
        ((0, 0, 0, 0, 100), "none"),
        ((-200, -104, -100, -101, -100), "vdn"),
    ],
)
def test_the_simplest_mixer_within_the_margin_wins(means, recommended):
    advice = make_advice(make_returns(*means), set())
    assert (advice.recommended, advice.doubt) == (recommended, "")


def test_a_diverged_trial_is_skipped():
    assert make_advice(make_returns(0, 100, 100, 100, 100), {"vdn"}).recommended == "qmix"


@pytest.mark.parametrize(
    ("means", "doubt"), [((0, 90, 100, 90, 90), "too noisy"), ((0, 1, 3, 2, 1), "beat random")]
)
def test_noise_gives_a_doubt_and_no_upgrade(means, doubt):
    advice = make_advice(make_returns(*means, noise=60), set())
    assert advice.recommended == "vdn"
    assert doubt in advice.doubt


def compare_with_scores(scores):
    """Each evaluation removes and returns the first of `scores`."""
    config = make_trial_config(Config(), 100, make_game("matrix-v0"))
    return compare_mixers(config, "matrix-v0", lambda _: np.full(10, scores.pop(0)), lambda *_: None)


@pytest.mark.parametrize(
    ("means", "diverged", "recommended", "failed"),
    [
        ((0, 100, 100, 0, 100), set(), "vdn", "hysteretic-qplex"),
        ((0, 60, 100, 30, 100), set(), "qmix", "hysteretic-qplex"),
        ((0, 100, 100, 100, 100), {"hysteretic-qplex"}, "vdn", "hysteretic-qplex"),
        ((0, 100, 100, 100, 0), set(), "vdn", "pooled"),
        ((0, 60, 60, 0, 100), set(), "none", "hysteretic-qplex"),
    ],
)
def test_a_trial_that_failed_to_learn_makes_the_advice_inconclusive(means, diverged, recommended, failed):
    advice = make_advice(make_returns(*means), diverged)
    assert advice.recommended == recommended
    assert f"'{failed}' failed to learn" in advice.doubt


def test_a_trial_that_failed_to_learn_is_restarted():
    scores = [-4, 1, -4, 1, -4, 9, 9]  # random, vdn, qmix twice, hysteretic-qplex twice, pooled
    advice = compare_with_scores(scores)
    assert (advice.recommended, advice.doubt, scores) == ("hysteretic-qplex", "", [])


def test_a_trial_that_matches_vdn_is_not_restarted():
    scores = [-4, 8, 8, 8, 8]
    assert (compare_with_scores(scores).recommended, scores) == ("vdn", [])


def test_both_evaluators_find_the_value_of_random_play():
    # One step in four has reward 1 and one in four ends the game, so v = 1/4 + (3/4) gamma v.
    source, value = open_env_source(partial(OutsideGameEnv, "two-state-v0"), {}), 0.25 / (1 - 0.75 * 0.8)
    config = Config(team_reward="mean", workers=0)
    with configure_torch(1):
        dataset = collect_transitions(
            source, config, None, 6000, np.random.default_rng(0), lambda fraction: None
        )
        assert FittedQEvaluator(source.spec, dataset, 0.8, 0)(None).mean() == pytest.approx(value, abs=0.12)
    with open_vector_env(source, config, 20) as env:
        assert MonteCarloEvaluator(env, config.episode_limit, 0.8, 10_000, 0)(None).mean() == pytest.approx(
            value, abs=0.12
        )
