"""The rule that selects a mixer from the trial runs' discounted returns."""

from dataclasses import dataclass

from mafqi.envs import compute_ci95
from mafqi.envs.game import Array

MIXERS = ("vdn", "qmix", "hysteretic-qplex")  # each can represent every function of those before it
MARGIN = 0.05  # a smaller shortfall does not matter
RANDOM = "random"
_FAILURE_SHORTFALL = 0.5

Returns = dict[str, Array]  # paired samples, for random play and for each trial run


@dataclass(frozen=True)
class TrialResult:
    """`shortfall` is 0 for the best trial run and 1 for random play; None if none beat random play."""

    name: str
    discounted_return: float
    shortfall: float | None
    shortfall_ci95: float | None
    diverged: bool


@dataclass(frozen=True)
class Advice:
    recommended: str  # a mixer, or "none"
    mixer: str  # the one to train, even where none is sufficient
    doubt: str  # why the evidence is inconclusive, if it is
    trials: list[TrialResult]


def select_mixer(returns: Returns, diverged: set[str]) -> tuple[str, str]:
    """The first mixer that no other clearly beats, and any doubt about it."""
    stable = [name for name in MIXERS if name not in diverged]
    if not stable:
        return MIXERS[0], "every trial run diverged"
    best = _find_best(returns, stable)
    if not has_learned(returns, best):
        return stable[0], "no trial run clearly beat random play"
    mixer = next(name for name in stable if not _is_clearly_better(returns, best, name))
    return mixer, _describe_noise(returns, best, mixer)


def make_advice(returns: Returns, diverged: set[str]) -> Advice:
    """The last entry of `returns` is the pooled trial run, in which every agent reads all observations."""
    (mixer, doubt), names = select_mixer(returns, diverged), list(returns)
    recommended, pooled = mixer, names[-1]
    best_local = _find_best(returns, [name for name in MIXERS if name == mixer or name not in diverged])
    if pooled not in diverged and has_learned(returns, pooled):
        if _is_clearly_better(returns, pooled, best_local):
            recommended, doubt = "none", ""
        else:
            doubt = doubt or _describe_noise(returns, pooled, best_local)
    # Had a more expressive trial run learned, it might have beaten the recommended one.
    for name in names[names.index(mixer) + 1 :]:
        if (
            not doubt
            and has_learned(returns, mixer)
            and (name in diverged or has_failed(returns, name, mixer))
        ):
            doubt = f"the trial run '{name}' failed to learn, so a gain from it cannot be ruled out"
    best = _find_best(returns, [name for name in names if name not in diverged])
    trials = []
    for name, samples in returns.items():
        shortfall, error = (
            _compute_shortfall(returns, best, name) if has_learned(returns, best) else (None, None)
        )
        trials.append(TrialResult(name, float(samples.mean()), shortfall, error, name in diverged))
    return Advice(recommended, mixer, doubt, trials)


def has_learned(returns: Returns, name: str) -> bool:
    gain = returns[name] - returns[RANDOM]
    return bool(
        gain.mean() > 2 * compute_ci95(gain)
    )  # every shortfall is divided by it, so it must be significant


def has_failed(returns: Returns, name: str, simpler: str) -> bool:
    """Whether `name` gained under half as much as `simpler`, whose policy it can represent."""
    return (
        has_learned(returns, simpler) and _compute_shortfall(returns, simpler, name)[0] > _FAILURE_SHORTFALL
    )


def _find_best(returns: Returns, names: list[str]) -> str:
    return max(names, key=lambda name: returns[name].mean())


def _compute_shortfall(returns: Returns, best: str, name: str) -> tuple[float, float]:
    samples = (returns[best] - returns[name]) / (returns[best] - returns[RANDOM]).mean()
    return float(samples.mean()), compute_ci95(samples)


def _is_clearly_better(returns: Returns, best: str, name: str) -> bool:
    shortfall, error = _compute_shortfall(returns, best, name)
    return shortfall > max(MARGIN, error)


def _describe_noise(returns: Returns, best: str, name: str) -> str:
    shortfall, error = _compute_shortfall(returns, best, name)
    is_unresolved = shortfall > MARGIN or shortfall + error > 3 * MARGIN
    return f"the returns are too noisy to rule out a gain from {best}" if is_unresolved else ""
