"""Estimates with 95% intervals whose coverage holds at few seeds. A stratum is the scores of one env.

docs/reports.md gives the methods, and tests/reports/test_report_statistics.py simulates their coverage.
"""

from collections.abc import Sequence
from statistics import harmonic_mean
from typing import NamedTuple

import numpy as np
from scipy import special  # importing scipy.stats would slow every report

from mafqi.envs.game import Array

MIN_SEEDS = 5  # with fewer, all runs fall on one side of the median more than 1 time in 10


class Estimate(NamedTuple):
    value: float = np.nan
    low: float = np.nan  # NaN where the data supports no interval
    high: float = np.nan


def estimate_iqm(strata: Sequence[Array]) -> Estimate:
    """The interquartile mean of all runs, with a stratified form of Tukey and McLaughlin's t interval."""
    if not all(map(len, strata)):
        return Estimate()
    scores = np.sort(np.concatenate(strata))
    count, trimmed = len(scores), len(scores) // 4
    kept = scores[trimmed : count - trimmed]
    value = float(kept.mean())
    sizes = np.array([len(stratum) for stratum in strata])
    if sizes.min() < MIN_SEEDS:
        return Estimate(value)
    # Clipping one run further out than the trimming keeps ties and stalled runs from hiding the variance.
    clipped = [np.clip(stratum, scores[trimmed - 1], scores[count - trimmed]) for stratum in strata]
    variances = np.array([np.var(stratum - stratum[0], ddof=1) for stratum in clipped]) * sizes
    if not variances.any():
        return Estimate(value)
    degrees = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()  # Welch and Satterthwaite
    half_width = special.stdtrit(degrees, 0.975) * np.sqrt(variances.sum()) / len(kept)
    # Rounding the quarter down shifts the value if the strata lie far apart. The interval spans that shift.
    unrounded = float(np.repeat(scores, 4)[count : 3 * count].mean())
    return Estimate(value, min(value, unrounded) - half_width, max(value, unrounded) + half_width)


def estimate_improvement(strata: Sequence[Sequence[tuple[Array, Array]]]) -> Estimate:
    """The probability that the first algorithm scores higher than the second, averaged over the strata.

    A stratum lists the two algorithms' scores on each instance. A tie counts half. The interval is Clopper
    and Pearson's, with each run counted in one comparison only, which bounds the variance from above.
    """
    win_rates, sizes = [], []
    for instances in strata:
        weights = [min(len(first), len(second)) for first, second in instances]
        wins = [(np.sign(first[:, None] - second).mean() + 1) / 2 for first, second in instances]
        win_rates.append(np.average(wins, weights=weights))
        sizes.append(sum(weights))
    value, trial_count = float(np.mean(win_rates)), len(sizes) * harmonic_mean(sizes)
    if round(trial_count, 6) < MIN_SEEDS:
        return Estimate()
    win_count, loss_count = value * trial_count, (1 - value) * trial_count
    low = special.betaincinv(win_count, loss_count + 1, 0.025) if value > 0 else 0
    high = special.betaincinv(win_count + 1, loss_count, 0.975) if value < 1 else 1
    return Estimate(value, float(low), float(high))
