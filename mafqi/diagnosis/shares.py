"""What both tests of additivity report: the share of the explainable variance that is due to interaction."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from numpy.random import Generator

from mafqi.agents.data.features import make_standardizer
from mafqi.envs import compute_ci95
from mafqi.envs.game import Array

TOLERANCE = 0.01  # a function counts as additive if interaction is at most this share
_MIN_EVENTS = 50
_FEATURE_COUNT = 16
_FREQUENCY = 1.5  # a feature's typical phase, in radians; far below 1 it would be linear, and so additive

# From the agents' inputs (batch, agent, feature) and a seed to (batch, output). Equal seeds give equal noise.
NoisyFunction = Callable[[Array, int], Array]


@dataclass(frozen=True)
class Share:
    """A share with its 95% interval, on the subset named `data`. Without an estimate, `note` says why."""

    data: str
    share: float | None = None
    low: float = 0.0
    high: float = 1.0
    unexplained: float | None = None  # of the total variance; for fits only
    note: str = ""


@dataclass(frozen=True)
class Pair:
    agents: tuple[int, int]
    share: float  # of the total interaction between pairs


@dataclass(frozen=True)
class AdditivityResult:
    """The first of `parts` covers all the data. The others cover subsets, or a more sensitive test."""

    parts: list[Share]
    pairs: list[Pair] = field(default_factory=list)

    @property
    def is_additive(self) -> bool | None:
        if any(part.low > TOLERANCE for part in self.parts):
            return False
        exceeds_tolerance = any((part.share or 0) > TOLERANCE for part in self.parts)
        return True if self.parts[0].high <= TOLERANCE and not exceeds_tolerance else None

    @property
    def needs_more_data(self) -> bool:
        """Whether the verdict is open only because an interval is too wide."""
        return self.is_additive is None and self.parts[0].share is not None

    @property
    def deciding_part(self) -> Share:
        if self.is_additive is False:
            return max(self.parts, key=lambda part: part.low)
        return self.parts[0] if self.is_additive else max(self.parts, key=lambda part: part.share or 0)


def estimate_share(name: str, interaction: Array, explainable: Array, undetectable: float = 0.0) -> Share:
    """The ratio of two means over independent samples. `undetectable` is variance that may be missed."""
    total = float(explainable.mean())
    if not total > 2 * compute_ci95(explainable):
        return Share(name, note="too little of its variance can be predicted")
    share = float(interaction.mean()) / total
    error = compute_ci95(interaction - share * explainable) / total  # the delta method
    high = max(share + error, 0) + undetectable / total
    return Share(name, *np.clip([share, share - error, high], 0, 1).tolist())


def describe_sparsity(values: Array) -> str:
    """Why `values` (batch, output) vary too rarely for an estimate, or "" if they vary often enough."""
    squares = np.square(values - np.median(values, axis=0), dtype=float).sum(1)
    if not squares.any():
        return "it never varied"
    squares /= squares.max()
    event_count = squares.sum() ** 2 / np.square(squares).sum()  # the effective sample size
    return f"it varied too rarely, about {event_count:.0f} times" if event_count < _MIN_EVENTS else ""


def make_random_features(states: Array, terminated: Array, rng: Generator) -> Callable[[Array, Array], Array]:
    """Cosines of the joint next state, scaled to this sample. The kernel is a sum if their means all are."""

    def concatenate(states: Array, terminated: Array) -> Array:
        return np.column_stack([states.reshape(len(states), -1) * ~terminated[:, None], terminated])

    sample = concatenate(states, terminated)
    standardize = make_standardizer(sample)
    weights = rng.standard_normal((sample.shape[1], _FEATURE_COUNT), dtype=np.float32)
    weights *= _FREQUENCY / np.sqrt(standardize(sample).var(0).sum() or 1)
    phases = rng.uniform(0, 2 * np.pi, _FEATURE_COUNT).astype(np.float32)
    return lambda states, terminated: np.cos(standardize(concatenate(states, terminated)) @ weights + phases)


def swap_agents(x: Array, y: Array, *agent_indices: int) -> Array:
    """`x` with the inputs of `agent_indices` taken from `y`."""
    result = x.copy()
    result[:, agent_indices] = y[:, agent_indices]
    return result


def find_interacting_pairs(f: NoisyFunction, x: Array, y: Array) -> list[Pair]:
    """How much the effect of swapping one agent depends on swapping another, in descending order."""
    n_agents = x.shape[1]
    pairs = list(combinations(range(n_agents), 2))
    x, y = (sample[: max(128, 100_000 // n_agents**2)] for sample in (x, y))

    def compute_second_differences(seed: int) -> Array:
        base, single = f(x, seed), [f(swap_agents(x, y, i), seed) for i in range(n_agents)]
        return np.array([base - single[i] - single[j] + f(swap_agents(x, y, i, j), seed) for i, j in pairs])

    # Independent noise cancels in the mean of the product.
    products = compute_second_differences(0) * compute_second_differences(1)
    strengths = np.maximum(products.sum((1, 2), dtype=float), 0)
    order = [k for k in np.argsort(-strengths) if strengths[k] > 0]
    return [Pair(pairs[k], float(strengths[k] / strengths.sum())) for k in order]
