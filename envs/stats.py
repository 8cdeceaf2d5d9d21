"""Confidence intervals."""

import numpy as np
from numpy.typing import ArrayLike


def compute_ci95(values: ArrayLike) -> float:
    """Return the half-width of Student's 95% interval for the mean, or NaN for fewer than two values."""
    from scipy.special import stdtrit

    sample = np.asarray(values, dtype=float).ravel()
    if len(sample) < 2:
        return float("nan")
    return float(stdtrit(len(sample) - 1, 0.975) * sample.std(ddof=1) / np.sqrt(len(sample)))
