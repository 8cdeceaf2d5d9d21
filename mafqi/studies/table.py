"""A study's result rows, with statistics over seeds and plots of them."""

import csv
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from mafqi.envs import compute_ci95
from mafqi.envs.game import Array

Row = dict[str, Any]
Report = tuple[Figure, list[str]]

LABELS = {
    "q_rmse": r"$\Vert Q^* - Q_K \Vert_\sigma$",
    "q_max_error": r"$\Vert Q^* - Q_K \Vert_\infty$, sampled",
    "policy_mean_loss": r"$\Vert Q^* - Q^{\pi_K} \Vert_{1,\mu}$",
    "policy_max_loss": r"$\Vert Q^* - Q^{\pi_K} \Vert_\infty$, sampled",
    "one_step_error": r"$\epsilon_K = \Vert T Q_{K-1} - Q_K \Vert_\sigma$",
}
_LOG_FLOOR = 1e-16  # replaces zero on a log scale


@dataclass(frozen=True)
class Table:
    rows: list[Row]

    def select_rows(self, **conditions: Any) -> "Table":
        return Table([row for row in self.rows if all(row.get(k) == v for k, v in conditions.items())])

    def select_non_missing(self, name: str) -> "Table":
        return Table([row for row in self.rows if name in row])

    def get_column(self, name: str) -> Array:
        return np.array([row[name] for row in self.rows if name in row])

    def group_by(self, name: str) -> list[tuple[Any, "Table"]]:
        """Return each distinct value of the column `name` with its rows, in order of appearance."""
        return [(v, self.select_rows(**{name: v})) for v in dict.fromkeys(self.get_column(name).tolist())]

    def get_log_column(self, name: str) -> Array:
        return np.asarray(np.log(np.maximum(self.get_column(name), _LOG_FLOOR)))

    def compute_geomean(self, name: str) -> float:
        """The geometric mean suits errors that span orders of magnitude."""
        return float(np.exp(self.get_log_column(name).mean()))

    def fit_exponent(self, x: str, y: str) -> str:
        """Fit y = c x^p for each seed, and format the mean of p with its interval."""
        return format_interval(
            [
                np.polyfit(seed_rows.get_log_column(x), seed_rows.get_log_column(y), 1)[0]
                for _, seed_rows in self.group_by("seed")
            ],
            ".2f",
        )

    def plot(self, ax: Axes, x: str, y: str, **style: Any) -> None:
        """Plot the geometric mean over seeds, with its 95% interval."""
        groups = self.select_non_missing(y).group_by(x)
        x_values = [value for value, _ in groups]
        mean, half_width = np.array(
            [(rows.get_log_column(y).mean(), compute_ci95(rows.get_log_column(y))) for _, rows in groups]
        ).T
        (line,) = ax.plot(x_values, np.exp(mean), **style)
        ax.fill_between(
            x_values,
            *np.exp([mean - half_width, mean + half_width]),
            color=line.get_color(),
            alpha=0.15,
            lw=0,
        )

    def plot_power_law(self, ax: Axes, x: str, y: str, exponent: float, **style: Any) -> None:
        """Plot a power law through the first point, for a bound whose constant factor is unknown."""
        groups = self.group_by(x)
        x_values = np.array([value for value, _ in groups])
        ax.plot(
            x_values,
            groups[0][1].compute_geomean(y) * (x_values / x_values[0]) ** exponent,
            "--",
            lw=1,
            **style,
        )
        ax.set_xscale("log")
        ax.set_xticks(x_values, map(str, x_values))
        ax.xaxis.set_minor_locator(NullLocator())

    def to_csv(self) -> str:
        text = io.StringIO()
        names = list(dict.fromkeys(name for row in self.rows for name in row))
        writer = csv.DictWriter(text, names, lineterminator="\n")
        writer.writeheader()
        for row in self.rows:
            writer.writerow({k: f"{v:.6g}" if isinstance(v, float) else v for k, v in row.items()})
        return text.getvalue()


def format_interval(values: Any, format_spec: str) -> str:
    """Format the mean of `values` and the half-half_width of its 95% interval."""
    return f"{np.mean(values):{format_spec}} +- {compute_ci95(values):{format_spec}}"


def make_log_axes(row_count: int, column_count: int) -> tuple[Figure, list[Axes]]:
    """Create a grid of axes with a logarithmic y scale."""
    figure = Figure(figsize=(10.5, 3.5 * row_count), dpi=90, layout="constrained")
    axes = list(figure.subplots(row_count, column_count, squeeze=False).flat)
    for ax in axes:
        ax.set_yscale("log")
        ax.grid(alpha=0.25)
    return figure, axes
