"""The report's figures, sized for a paper's page."""

import math
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter

from mafqi.reports import stats
from mafqi.reports.labels import ALGORITHM_ORDER
from mafqi.reports.metrics import REGRET, format_number
from mafqi.reports.scorecard import MAX_ROWS, STRUCTURE_HEADERS, Cell, Row, Scorecard

STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "text.parse_math": False,  # a dollar sign in a label is literal
    "text.usetex": False,
}
# Paul Tol's muted scheme, which colour-blind readers can distinguish. The line styles serve greyscale print.
_COLORS = "#999933 #332288 #CC6677 #44AA99 #AA4499 #88CCEE #117733 #DDCC77 #882255 #777777".split()  # noqa: SIM905
_DASHES = [
    (1, 1),
    (),
    (4, 1.5),
    (4, 1, 1, 1),
    (2, 1),
    (8, 1.5),
    (4, 1, 1, 1, 1, 1),
    (1, 2.5),
    (7, 1, 2, 1),
    (3, 3),
]
_SHADES = LinearSegmentedColormap.from_list("shades", ["#fafafa", "#fbe3a8", "#f4a672", "#e77c69"])
_ALERT_COLOR, _NOTE_COLOR = "#8f1010", "#444444"
_MAX_CURVE_POINTS = 50
_LINE_HEIGHT = 0.135  # inches


def get_shade(level: float) -> str:
    return to_hex(_SHADES(level))


def draw_figures(card: Scorecard) -> Iterator[tuple[str, Figure]]:
    yield "scorecard", _draw_scorecard(card)
    scored = [result for cell in card.cells for result in cell.scored]
    for name, x_column, x_label in (("curves", "step", "steps"), ("curves-time", "seconds", "wall time (s)")):
        if scored and all(x_column in result.history[-1] for result in scored):
            yield name, _draw_curves(card, x_column, x_label)
    if card.overall:
        columns = [column for column in card.figure_columns if column in card.overall]
        label = f"{card.overall_title}: interquartile mean, and each run"
        figure, axes = _draw_intervals(card, [(c, c, card.overall[c]) for c in columns], label)
        for index, column in enumerate(columns):
            scores = np.concatenate(card.pooled_scores[column])
            axes.scatter(
                scores, index + np.linspace(-0.2, 0.2, len(scores) + 2)[1:-1], 6, "0.3", linewidths=0
            )
        yield "iqm", figure
    if card.improvements:
        entries = [(f"{first} > {second}", first, estimate) for first, second, estimate in card.improvements]
        figure, axes = _draw_intervals(card, entries, "probability that the first beats the second")
        axes.axvline(0.5, color="0.5", linestyle=":", linewidth=1)
        axes.set_xlim(-0.02, 1.02)
        yield "improvement", figure


def _get_line_style(card: Scorecard, column: str) -> dict[str, Any]:
    """IQL, VDN, QMIX and QPLEX keep their style from report to report, if the palette has room."""
    order = list(dict.fromkeys([*ALGORITHM_ORDER[:4], *card.figure_columns]))
    index = (order if len(order) <= len(_COLORS) else card.figure_columns).index(column)
    return {"color": _COLORS[index], "dashes": _DASHES[index]}


def wrap_text(text: str, width: int) -> str:
    """Break lines at spaces only, so that every name stays whole."""
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def _measure_texts(texts: Iterable[str], size: float, weight: Any = "normal") -> tuple[float, float]:
    """The largest width and height, in inches."""
    font, split = FontProperties(size=size, weight=weight), [text.split("\n") for text in texts]
    widths = [text_to_path.get_text_width_height_descent(line, font, False)[0] for s in split for line in s]
    return max(widths) / 72, _LINE_HEIGHT * max(map(len, split))


def _draw_scorecard(card: Scorecard) -> Figure:
    """Coordinates are inches from the top left corner."""
    rows, columns = card.rows[:MAX_ROWS], card.figure_columns
    headers, labels = [wrap_text(c, 15) for c in columns], [wrap_text(row.label, 28) for row in rows]
    label_width, label_height = _measure_texts(labels, 7.5, "bold")
    header_sizes = [_measure_texts([header], 7.5, "bold") for header in headers]
    row_height = max(0.66 if any(cell.status_text for cell in card.cells) else 0.54, label_height + 0.1)
    top = max(2 * _LINE_HEIGHT, *(height for _, height in header_sizes)) + 0.12
    structure_x = [label_width + offset for offset in (0.25, 0.9, 1.55)] if card.has_games else []
    left = label_width + (2.4 if card.has_games else 0.25)
    edges = left + np.cumsum([0, *(max(1.05, width + 0.12) for width, _ in header_sizes)])
    width, bottom = max(edges[-1] + 0.05, 4), top + row_height * len(rows)
    caption = [f"Median and range of {card.caption}", *card.notes]
    if (len(rows), len(columns)) != (len(card.rows), len(card.columns)):
        caption += [
            f"Shown: {len(rows)} of {len(card.rows)} rows, {len(columns)} of {len(card.columns)} columns."
        ]
    note = wrap_text(" ".join(caption), int(width * 18))
    height = bottom + 0.27 + 0.12 * note.count("\n")
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    for x, header in zip(structure_x, STRUCTURE_HEADERS, strict=False):
        axes.text(x, top - 0.07, wrap_text(header, 9), va="bottom", color=_NOTE_COLOR)
    for x, header in zip((edges[:-1] + edges[1:]) / 2, headers, strict=True):
        axes.text(x, top - 0.07, header, ha="center", va="bottom", weight="bold", size=7.5)
    for index, row in enumerate(rows):
        y = top + row_height * index
        axes.text(0.05, y + row_height / 2, labels[index], va="center", weight="bold", size=7.5)
        for x, text in zip(structure_x, row.structure_texts, strict=False):
            axes.text(x, y + row_height / 2, text, va="center", color=_NOTE_COLOR)
        for column, x, cell_width in zip(columns, edges[:-1], np.diff(edges), strict=True):
            if column in row.cells:
                _draw_cell(axes, card, row, column, Rectangle((x, y), cell_width, row_height))
    axes.hlines(top + row_height * np.arange(len(rows) + 1), 0.05, width - 0.05, color="0.8", linewidth=0.5)
    axes.text(0.05, bottom + 0.08, note, va="top", size=7, color=_NOTE_COLOR)
    return figure


def _draw_cell(axes: Axes, card: Scorecard, row: Row, column: str, box: Rectangle) -> None:
    cell, (x, y) = row.cells[column], box.get_center()
    color = get_shade(card.compute_shade_level(row, cell)) if cell.scored else "0.92"
    box.set(facecolor=color, edgecolor="white")
    axes.add_artist(box)
    details = [" to ".join(map(format_number, np.sort(cell.scores)[[0, -1]]))] if len(cell.scored) > 1 else []
    details += filter(None, [cell.solved_text and f"{cell.solved_text} solved", cell.status_text])
    y += 0.05 - 0.06 * len(details)
    axes.text(x, y, format_number(cell.median) + " †" * row.is_unrepresentable(column), ha="center", size=9.5)
    for index, text in enumerate(details):
        color = _ALERT_COLOR if text == cell.status_text else "#333333"
        axes.text(x, y + 0.13 + 0.11 * index, text, ha="center", size=min(6, 130 / len(text)), color=color)


def _draw_curves(card: Scorecard, x_column: str, x_label: str) -> Figure:
    rows = [row for row in card.rows if any(cell.scored for cell in row.cells.values())][:MAX_ROWS]
    columns = [column for column in card.figure_columns if column in card.scored_columns]
    column_count = min(len(rows), 4)
    row_count = math.ceil(len(rows) / column_count)
    titles = [wrap_text(row.label, 28 if column_count > 1 else 60) for row in rows]
    labels = [wrap_text(column, 60) for column in columns]
    title_width, title_height = _measure_texts(titles, 8.5)
    label_width, label_height = _measure_texts(labels, 8)
    width = max(4.2, max(2.1, title_width + 0.5) * column_count, label_width + 0.8)
    legend_columns = min(len(labels), int(width / (label_width + 0.75)))
    legend_height = (label_height + 0.06) * math.ceil(len(labels) / legend_columns)
    figure = Figure(
        figsize=(width, (1.65 + title_height) * row_count + 0.5 + legend_height), layout="constrained"
    )
    for index, row in enumerate(rows):
        axes = figure.add_subplot(row_count, column_count, index + 1, title=titles[index])
        for column in columns:
            if column in row.cells and row.cells[column].scored:
                _draw_curve(axes, row.cells[column], x_column, _get_line_style(card, column))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if x_column == "step" else "{x:g}")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(color="0.92")
        if card.metric == REGRET:  # logarithmic down to 0.01, which separates the good results
            axes.set_yscale("symlog", linthresh=0.01, linscale=0.5)
            axes.set_yticks([0, 0.01, 0.1, 1], ["0", "0.01", "0.1", "1"])
            axes.set_ylim(-0.001, max(1.5, axes.dataLim.ymax))
        axes.set_ylabel(card.metric.title if index % column_count == 0 else "")
        axes.set_xlabel(x_label if index + column_count >= len(rows) else "")
    handles = [Line2D([], [], linewidth=1.5, **_get_line_style(card, column)) for column in columns]
    figure.legend(
        handles, labels, loc="outside upper center", ncols=legend_columns, frameon=False, handlelength=3
    )
    return figure


def _draw_curve(axes: Axes, cell: Cell, x_column: str, style: dict[str, Any]) -> None:
    """The IQM, from the point at which every run has a score. A run that has ended keeps its last score."""
    curves = [result.get_curve(x_column, cell.metric.column) for result in cell.scored]
    x = max(curves, key=lambda curve: curve[0, -1])[0]
    x = x[x >= max(curve[0, 0] for curve in curves)]
    x = x[:: -math.ceil(len(x) / _MAX_CURVE_POINTS)][::-1]
    points = np.array([np.interp(x, *curve) for curve in curves]).T
    values, low, high = np.transpose([cell.metric.clip_interval(stats.estimate_iqm([p])) for p in points])
    axes.plot(x, values, linewidth=1.4, marker="o" if len(x) == 1 else None, zorder=3, **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    if 1 < len(curves) < stats.MIN_SEEDS:
        for curve in curves:
            axes.plot(
                *curve, color=style["color"], linewidth=0.5, alpha=0.4, marker="." if len(x) == 1 else None
            )


def _draw_intervals(
    card: Scorecard, entries: list[tuple[str, str, stats.Estimate]], x_label: str
) -> tuple[Figure, Axes]:
    """An entry is a label, the column whose color it takes, and an estimate."""
    labels = [wrap_text(label, 48) for label, _, _ in entries]
    label_width, label_height = _measure_texts(labels, 8)
    figure = Figure(
        figsize=(3.8 + label_width, 0.7 + (0.12 + label_height) * len(labels)), layout="constrained"
    )
    axes, (values, low, high) = figure.add_subplot(), np.transpose([estimate for _, _, estimate in entries])
    y, colors = np.arange(len(labels)), [_get_line_style(card, column)["color"] for _, column, _ in entries]
    axes.barh(
        y, np.nan_to_num(high - low), 0.6, np.where(np.isnan(low), values, low), color=colors, alpha=0.5
    )
    axes.use_sticky_edges = False
    axes.scatter(values, y, marker="|", color="black", s=120, zorder=3)
    axes.set_yticks(y, labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=wrap_text(x_label, 55), axisbelow=True)
    axes.grid(axis="x", color="0.92")
    return figure, axes
