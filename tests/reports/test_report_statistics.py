"""The report's statistics against SciPy and hand-computed answers, and the coverage of its intervals."""

import numpy as np
import pytest
from report_support import load_scorecard, write_run
from scipy import stats as scipy_stats

from mafqi.reports import stats

SAMPLERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "exponential": lambda rng, size: rng.exponential(size=size),
    "lognormal": lambda rng, size: rng.lognormal(size=size),
    "one in five stalls": lambda rng, size: (
        np.where(rng.random(size) < 0.2, 50, 0) + rng.lognormal(0, 0.7, size)
    ),
}
CASES = [(name, count, 0.92) for name in list(SAMPLERS)[:3] for count in (3, 5, 10)]
CASES += [("one in five stalls", 10, 0.90)]
TRIAL_COUNT = 500


def assert_coverage(estimates, true_value, minimum, expects_intervals):
    intervals = np.array([(low, high) for _, low, high in estimates if not np.isnan(low)])
    assert len(intervals) == len(estimates) * expects_intervals
    if expects_intervals:
        assert np.mean((intervals[:, 0] <= true_value) & (true_value <= intervals[:, 1])) >= minimum


@pytest.mark.parametrize("offsets", [[0], [0, 0.5, 100], [0, 0.2, 0.4, 1, 2, 3, 30]], ids=len)
@pytest.mark.parametrize(("name", "seed_count", "minimum"), CASES)
def test_iqm_intervals_cover_the_population_iqm(name, seed_count, minimum, offsets):
    """One env is a cell, or a point of a curve. Several are the overall IQM."""
    rng, offsets = np.random.default_rng(0), np.array(offsets)[:, None]
    true_value = scipy_stats.trim_mean(
        SAMPLERS[name](rng, (len(offsets), 100_000)) + offsets, 0.25, axis=None
    )
    trials = SAMPLERS[name](rng, (TRIAL_COUNT, len(offsets), seed_count)) + offsets
    assert_coverage([stats.estimate_iqm(list(t)) for t in trials], true_value, minimum, seed_count >= 5)


@pytest.mark.parametrize(
    ("is_paired", "env_count", "shift"), [(False, 1, 0), (True, 1, 2), (False, 3, 2), (True, 3, 0.5)]
)
@pytest.mark.parametrize(("name", "seed_count", "minimum"), CASES)
def test_improvement_intervals_cover_the_probability(name, seed_count, minimum, is_paired, env_count, shift):
    rng, sample = np.random.default_rng(1), SAMPLERS[name]
    true_value = np.mean(sample(rng, 100_000) + shift > sample(rng, 100_000))
    estimates = []
    for first, second in sample(rng, (TRIAL_COUNT // 2, 2, env_count, seed_count, 1)):
        pairs = zip(first + shift, second, strict=True)
        strata = [list(zip(x, y, strict=True)) if is_paired else [(x[:, 0], y[:, 0])] for x, y in pairs]
        estimates.append(stats.estimate_improvement(strata))
    assert_coverage(estimates, true_value, minimum, seed_count * env_count >= 5)


def test_the_iqm_interval_is_not_much_wider_than_needed():
    estimate = stats.estimate_iqm([np.random.default_rng(0).normal(size=2000)])
    standard_error = np.sqrt(1.195 / 2000)  # 1.195 is the asymptotic variance of a normal's 25% trimmed mean
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * standard_error, rel=0.05)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 8, 11])
def test_the_iqm_equals_scipys(count):
    scores = np.random.default_rng(count).exponential(size=count)
    assert stats.estimate_iqm([scores]).value == pytest.approx(scipy_stats.trim_mean(scores, 0.25))


def test_equal_scores_give_no_interval():
    assert np.isnan(stats.estimate_iqm([np.full(7, 0.1), np.full(7, 0.7)]).low)


def test_improvement_by_hand():
    # On the first env, 1 loses to all three, 3 scores 1.5 and 5 scores 3: 4.5 of 9. On the second, all win.
    strata = [[(np.array([1.0, 3, 5]), np.array([2.0, 3, 4]))], [(np.array([9.0, 8, 7]), np.zeros(3))]]
    assert stats.estimate_improvement(strata).value == pytest.approx(0.75)


def test_runs_are_paired_by_instance():
    for seed in range(6):  # the instances differ far more than the algorithms do
        for algo, advantage in (("vdn", 0), ("qmix", 0.01 if seed else -0.01)):
            write_run(
                f"{algo}{seed}",
                0.1 + seed / 10 - advantage,
                algo=algo,
                seed=seed,
                env_args={"instance": seed},
            )
    [(first, second, estimate)] = load_scorecard().improvements
    assert (first, second) == ("qmix", "vdn")
    assert estimate == pytest.approx((5 / 6, *scipy_stats.binomtest(5, 6).proportion_ci()))
