"""Comparing a run's evaluations with each other, and with random play."""

import math
from typing import NamedTuple

from mafqi.runs.directory import Evaluation, Run

_LARGE_DROP = 0.25  # as a fraction of the best policy's gain over random play


class Estimate(NamedTuple):
    mean: float
    ci95: float  # NaN for one episode

    def exceeds(self, other: "Estimate") -> bool:
        """Whether the difference is beyond the sampling noise."""
        return self.mean - other.mean > math.hypot(*(x.ci95 if x.ci95 > 0 else 0 for x in (self, other)))


def get_score(row: Evaluation) -> Estimate:
    """Higher is better. A game's regret has far less noise than its return. NaN if nothing was played."""
    if "regret" in row:
        return Estimate(-row["regret"], row["regret_ci95"])
    return Estimate(row.get("return_mean", math.nan), row.get("return_ci95", math.nan))


def _get_random_score(row: Evaluation) -> Estimate:
    if "regret" in row:
        return Estimate(-row["regret"] / row["normalized_regret"] if row["regret"] else math.nan, 0)
    return Estimate(row.get("random_return", math.nan), row.get("random_return_ci95", math.nan))


def format_assessment(run: Run) -> str | None:
    """One line if the last policy is no better than random play, or far worse than the best one."""
    history = [row for row in run.history() if math.isfinite(get_score(row).mean)]
    if not history:
        return None
    last, best = history[-1], max(reversed(history), key=lambda row: get_score(row).mean)
    score, best_score, random_score = get_score(last), get_score(best), _get_random_score(last)
    gain = best_score.mean - random_score.mean
    margin = _LARGE_DROP * abs(gain if math.isfinite(gain) else best_score.mean)
    name, label = (
        ("normalized_regret", "normalized regret") if "regret" in last else ("return_mean", "return")
    )
    findings, advice = [], "Train for longer, or see the Custom Scalars tab of TensorBoard."
    if math.isfinite(gain) and not score.exceeds(random_score):
        random_value = 1 if "regret" in last else random_score.mean
        findings.append(
            f"is no better than random play ({label} {last[name]:.4g} against {random_value:.4g})"
        )
    is_best_useful = best_score.exceeds(random_score) or not math.isfinite(gain)
    if is_best_useful and best_score.exceeds(score) and best_score.mean - score.mean > margin:
        findings.append(
            f"fell well below its best ({label} {last[name]:.4g} against {best[name]:.4g} at step "
            f"{best['step']:,})"
        )
        if run.info.best_step == best["step"]:
            advice = 'To use the best one, pass --which best (which="best" in Python).'
    return f"The policy {' and '.join(findings)}. {advice}" if findings else None
