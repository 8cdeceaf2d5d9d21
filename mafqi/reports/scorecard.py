"""A scorecard: a row is an env with its parameters, and a column is an algorithm with its settings."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from mafqi.envs import Structure
from mafqi.envs.game import Array
from mafqi.reports import labels, stats
from mafqi.reports.labels import get_rank, group_results
from mafqi.reports.metrics import REGRET, RETURN, SOLVED_REGRET, Metric, format_number, get_metric
from mafqi.reports.results import Result
from mafqi.reports.stats import Estimate

MAX_COLUMNS, MAX_ROWS = 10, 24  # of a figure; the tables are complete
UNREPRESENTABLE_NOTE = "† Q* lies outside the class that this mixer can represent."
STRUCTURE_HEADERS = ("additive reward", "additive kernel", "class of Q*")
_Q_CLASSES = ("additive", "monotone", "IGM only", "no local IGM")  # each contains the previous one
# Other algorithms are not marked.
_LARGEST_Q_CLASS = {"vdn": 0, "pqn": 0, "qmix": 1, "qplex": 2, "qfix": 2, "qtran": 2, "hysteretic-qplex": 2}


@dataclass
class Cell:
    results: list[Result]
    metric: Metric

    @cached_property
    def scored(self) -> list[Result]:
        return [result for result in self.results if result.get_score(self.metric.column) is not None]

    @cached_property
    def scores(self) -> Array:
        return np.array([result.get_score(self.metric.column) for result in self.scored], dtype=float)

    @cached_property
    def median(self) -> float:
        return float(np.median(self.scores)) if self.scored else np.nan

    @cached_property
    def iqm(self) -> Estimate:
        return self.metric.clip_interval(stats.estimate_iqm([self.scores]))

    @property
    def solved_count(self) -> int | None:
        return int((self.scores <= SOLVED_REGRET).sum()) if self.metric == REGRET and self.scored else None

    @property
    def solved_text(self) -> str:
        return "" if self.solved_count is None else f"{self.solved_count}/{len(self.scored)}"

    @property
    def scores_text(self) -> str:
        """Every score, for a cell without an interval. Ties are counted."""
        counts = Counter(map(format_number, np.sort(self.scores)))
        return ", ".join(text if count == 1 else f"{text} ({count}x)" for text, count in counts.items())

    @property
    def status_text(self) -> str:
        counts = Counter(result.status for result in self.results if result.status != "finished")
        return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))

    def group_scores_by_instance(self) -> dict[str, Array]:
        instances = np.array([repr(result.instance) for result in self.scored])
        return {instance: self.scores[instances == instance] for instance in instances}


@dataclass(eq=False)
class Row:
    label: str
    structure: Structure | None
    cells: dict[str, Cell]
    differing_defaults: list[str]

    @property
    def structure_texts(self) -> tuple[str, ...]:
        if not self.structure:
            return ("?", "?", "?")
        flags = (self.structure.reward_additive, self.structure.transition_additive)
        return (*("yes" if flag else "no" for flag in flags), self.structure.q_class)

    def is_unrepresentable(self, column: str) -> bool:
        """Whether Q* lies outside the class that the column's mixer can represent."""
        result = self.cells[column].results[0]
        largest = _LARGEST_Q_CLASS.get("" if result.is_external else result.settings["algo"], len(_Q_CLASSES))
        return self.structure is not None and self.structure.q_class in _Q_CLASSES[largest + 1 :]


class Scorecard:
    def __init__(
        self, results: list[Result], metric: Metric, names: Mapping[str, str], order: Sequence[str]
    ) -> None:
        """`results` are labelled. `names` replaces labels, and the labels in `order` come first."""
        self.metric, self.has_games = metric, results[0].is_game
        self.row_kind = "game" if self.has_games else "env"
        order = [names.get(label, label) for label in order]
        rows = group_results(results, lambda result: names.get(result.row, result.row))
        self.rows = [_build_row(label, rows[label], metric, names) for label in rows]
        self.rows.sort(key=lambda row: get_rank(row.label, order))
        columns = dict.fromkeys(
            names.get(r.column, r.column) for r in sorted(results, key=labels.get_column_key)
        )
        self.columns = sorted(columns, key=lambda column: get_rank(column, order))
        self.cells = [cell for row in self.rows for cell in row.cells.values()]
        for result in results:
            result.row, result.column = (names.get(label, label) for label in (result.row, result.column))
        # Across envs, algorithms are compared only on the rows where all of them have scores.
        scored = {row: {column for column, cell in row.cells.items() if cell.scored} for row in self.rows}
        self.scored_columns = [c for c in self.columns if any(c in found for found in scored.values())]
        self.common_rows = [row for row in self.rows if scored[row] and scored[row] == {*self.scored_columns}]
        self.is_rescaled = not metric.is_unitless and len(self.common_rows) > 1

    @cached_property
    def pooled_scores(self) -> dict[str, list[Array]]:
        """Each column's scores on the common rows."""
        strata: dict[str, list[Array]] = {}
        for row in self.common_rows:
            row_scores = np.concatenate([cell.scores for cell in row.cells.values()])
            offset, scale = (row_scores.min(), np.ptp(row_scores) or 1) if self.is_rescaled else (0, 1)
            for column in self.scored_columns:
                strata.setdefault(column, []).append((row.cells[column].scores - offset) / scale)
        return strata

    @cached_property
    def overall(self) -> dict[str, Estimate]:
        estimates = {column: stats.estimate_iqm(strata) for column, strata in self.pooled_scores.items()}
        return {column: self.metric.clip_interval(estimate) for column, estimate in estimates.items()}

    @cached_property
    def figure_columns(self) -> list[str]:
        """All columns, or the best MAX_COLUMNS."""
        ranked = sorted(self.overall, key=lambda column: -self.metric.sign * self.overall[column].value)
        best = list(dict.fromkeys([*ranked, *self.scored_columns, *self.columns]))[:MAX_COLUMNS]
        return [column for column in self.columns if column in best]

    @cached_property
    def improvements(self) -> list[tuple[str, str, Estimate]]:
        """The better column of each pair, the other, and the probability, where there are enough seeds."""
        improvements = []
        for first, second in combinations([c for c in self.figure_columns if c in self.overall], 2):
            strata = [self._pair_scores(row.cells[first], row.cells[second]) for row in self.common_rows]
            value, low, high = estimate = stats.estimate_improvement(strata)
            if value >= 0.5:
                improvements.append((first, second, estimate))
            elif value < 0.5:  # and not NaN
                improvements.append((second, first, Estimate(1 - value, 1 - high, 1 - low)))
        return improvements

    @property
    def overall_title(self) -> str:
        return self.metric.title + (
            ", from the lowest run (0) to the highest (1)" if self.is_rescaled else ""
        )

    @property
    def seeds_text(self) -> str:
        """Such as "5 seeds (100 to 104), each on its own instance"."""
        counts = sorted({len(cell.scored) for cell in self.cells if cell.scored}) or [0]
        results = [result for cell in self.cells for result in cell.results]
        seeds = sorted({result.seed for result in results})
        text = f"{_format_range(counts)} seed{'' if counts == [1] else 's'} ({_format_range(seeds)})"
        has_own_instances = counts[-1] > 1 and all(result.instance == result.seed for result in results)
        return text + (", each on its own instance" if has_own_instances else "")

    @property
    def caption(self) -> str:
        return f"{self.metric.title} ({self.metric.reading}) over {self.seeds_text}."

    @property
    def notes(self) -> list[str]:
        """What the marks in the cells mean."""
        notes = [f"Solved: the runs that end at a normalized regret of at most {SOLVED_REGRET}."]
        is_marked = any(row.is_unrepresentable(column) for row in self.rows for column in row.cells)
        return notes * (self.metric == REGRET) + [UNREPRESENTABLE_NOTE] * is_marked

    @property
    def has_too_few_seeds(self) -> bool:
        return any(0 < len(cell.scored) < stats.MIN_SEEDS for cell in self.cells)

    def list_differing_defaults(self) -> list[tuple[str, str, str]]:
        """The row, the column and the values of the derived settings that differ within the row."""
        return [
            (row.label, column, labels.format_pairs(cell.results[0], row.differing_defaults).strip())
            for row in self.rows
            for column, cell in row.cells.items()
            if row.differing_defaults and not cell.results[0].is_external
        ]

    def list_learner_settings(self) -> list[tuple[str, str, str]]:
        """The row, the column and the settings of each cell of another library's learner."""
        return [
            (row.label, column, labels.format_learner_settings(cell.results[0]) or "not recorded")
            for row in self.rows
            for column in self.columns
            if (cell := row.cells.get(column)) and cell.results[0].is_external
        ]

    def tabulate_medians(self, metric_columns: list[str]) -> tuple[list[str], list[list[str]]]:
        """Those of `metric_columns` that a run here has, and a line of their medians for each cell."""
        cells = {(row.label, c): cell.results for row in self.rows for c, cell in row.cells.items()}
        medians = {
            name: [Cell(results, get_metric(name)).median for results in cells.values()]
            for name in metric_columns
        }
        medians = {name: values for name, values in medians.items() if not np.isnan(values).all()}
        lines = [
            [*key, *map(format_number, values)] for key, *values in zip(cells, *medians.values(), strict=True)
        ]
        return list(medians), lines if medians else []

    def compute_shade_level(self, row: Row, cell: Cell) -> float:
        """From 0 (best) to 1. The square root separates the small regrets, where most cells lie."""
        if self.metric == REGRET:
            return math.sqrt(min(max(cell.median, 0), 1))
        medians = [self.metric.sign * other.median for other in row.cells.values() if other.scored]
        return 0.6 * (max(medians) - self.metric.sign * cell.median) / ((max(medians) - min(medians)) or 1)

    def _pair_scores(self, first: Cell, second: Cell) -> list[tuple[Array, Array]]:
        """The signed scores on each instance that both cells have, or all scores if they share none."""
        first_scores, second_scores = first.group_scores_by_instance(), second.group_scores_by_instance()
        pairs = [(scores, second_scores[key]) for key, scores in first_scores.items() if key in second_scores]
        sign = self.metric.sign
        return [(sign * x, sign * y) for x, y in pairs or [(first.scores, second.scores)]]


def build_scorecards(
    results: list[Result],
    metric: Metric | None = None,
    names: Mapping[str, str] | None = None,
    order: Sequence[str] = (),
) -> list[Scorecard]:
    """One scorecard for the games and one for other envs, by default of normalized regret and of return."""
    results = [result for result in results if result.settings]
    sections = group_results(results, lambda result: result.is_game)
    for section in sections.values():
        labels.assign_labels(section)
    labels.check_user_labels(results, names or {}, order)
    return [
        Scorecard(sections[is_game], metric or default_metric, names or {}, order)
        for is_game, default_metric in ((True, REGRET), (False, RETURN))
        if is_game in sections
    ]


def _build_row(label: str, results: list[Result], metric: Metric, names: Mapping[str, str]) -> Row:
    columns = group_results(results, lambda result: names.get(result.column, result.column))
    cells = {column: Cell(_drop_duplicates(group), metric) for column, group in columns.items()}
    structure = next((result.structure for result in results if result.structure), None)
    return Row(label, structure, cells, labels.list_differing_defaults(results))


def _drop_duplicates(results: list[Result]) -> list[Result]:
    """A seed that completed twice is one sample."""
    first_by_seed: dict[int, Result] = {}
    for result in results:
        if result.is_complete and (first := first_by_seed.setdefault(result.seed, result)) is not result:
            result.status, result.error = "duplicate", f"The same settings and seed as {first.name}."
    return [result for result in results if result.status != "duplicate"]


def _format_range(values: list[int]) -> str:
    return str(values[0]) if len(values) == 1 else f"{values[0]} to {values[-1]}"
