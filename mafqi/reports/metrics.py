"""How a report reads a column of progress.csv: its direction, range and number format."""

import math
import re
from dataclasses import dataclass, replace

from mafqi.reports.stats import Estimate

SOLVED_REGRET = 0.02


@dataclass(frozen=True)
class Metric:
    column: str
    title: str
    higher_is_better: bool
    bounds: tuple[float, float] = (-math.inf, math.inf)
    is_unitless: bool = False  # comparable across envs without rescaling

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def reading(self) -> str:
        if self == REGRET:
            return "0 is optimal, 1 is chance"
        return f"{'higher' if self.higher_is_better else 'lower'} is better"

    def clip_interval(self, estimate: Estimate) -> Estimate:
        value, low, high = estimate
        low, high = max(low, min(self.bounds[0], value)), min(high, max(self.bounds[1], value))
        return Estimate(value, low, high)


REGRET = Metric("normalized_regret", "normalized regret", False, (0, math.inf), is_unitless=True)
RETURN = Metric("return_mean", "return", True)
SUCCESS_RATE = Metric("success_rate", "success rate", True, (0, 1), is_unitless=True)
_KNOWN = {metric.column: metric for metric in (REGRET, RETURN, SUCCESS_RATE)}


def get_metric(column: str, direction: str | None = None) -> Metric:
    """`direction` is "min" or "max". By default, errors, regrets, losses and times are minimized."""
    is_cost = re.search(r"(?<![a-z])(regret|rmse|error|loss|seconds)$", column) is not None
    bounds = (0 if is_cost and not column.startswith("info/") else -math.inf, math.inf)
    metric = _KNOWN.get(column, Metric(column, column, not is_cost, bounds))
    return metric if direction is None else replace(metric, higher_is_better=direction == "max")


def format_number(value: float) -> str:
    if math.isnan(value):
        return "n/a"
    return f"{value:,.{3 if abs(value) < 10 else 1 if abs(value) < 1000 else 0}f}"


def format_estimate(estimate: Estimate) -> str:
    value, low, high = map(format_number, estimate)
    return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"
