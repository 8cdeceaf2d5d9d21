"""The results as CSV, Markdown and LaTeX. Users' names stay text in each."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable
from itertools import batched
from typing import Any

from mafqi.reports.metrics import REGRET, format_estimate, format_number
from mafqi.reports.results import Result
from mafqi.reports.scorecard import STRUCTURE_HEADERS, Cell, Row, Scorecard
from mafqi.reports.stats import MIN_SEEDS

_STANDARD_METRICS = ("return_mean", "return_ci95", "regret", "normalized_regret", "q_rmse")
_INTERVAL_NOTE = f"An interval needs {MIN_SEEDS} seeds whose scores differ."
_MAX_LATEX_COLUMNS = 4  # what fits the width of a page; further columns go in another table
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    "[": "{[}",  # after a line break, LaTeX would read [ and * as options
    "*": "{*}",
}


def format_results_csv(results: list[Result], metric_columns: list[str]) -> str:
    """One line per run."""
    lines = []
    for result in results:
        line = {name: result.settings.get(name) for name in ("env", "algo", "seed")}
        line |= {"status": result.status, "env_steps": result.steps}
        line |= {name: result.get_score(name) for name in (*_STANDARD_METRICS, *metric_columns)}
        line |= {"error": result.error, "run": result.name, "row": result.row, "column": result.column}
        lines.append(line | result.settings | {"mafqi_version": result.version})
    return _format_csv(lines)


def format_summary_csv(cards: list[Scorecard]) -> str:
    """One line per cell."""
    lines = []
    for card in cards:
        for row in card.rows:
            for column, cell in row.cells.items():
                line: dict[str, Any] = {"row": row.label, "column": column, "metric": card.metric.column}
                line |= {"seeds": len(cell.scored), "median": cell.median}
                line |= zip(("iqm", "iqm_low", "iqm_high"), cell.iqm, strict=True)
                for status in ("diverged", "failed", "unfinished"):
                    line[status] = sum(result.status == status for result in cell.results)
                line["solved_fraction"] = cell.solved_count and cell.solved_count / len(cell.scored)
                lines.append(line)
    return _format_csv(lines)


def format_markdown(cards: list[Scorecard]) -> str:
    parts = []
    for card in cards:
        tables: dict[str, Callable[[Cell], str]] = {
            f"Median {card.caption}": lambda cell: format_number(cell.median),
            f"Interquartile mean, with its 95% interval. {_INTERVAL_NOTE}": lambda c: format_estimate(c.iqm),
        }
        if card.metric == REGRET:
            tables["Runs solved."] = lambda cell: cell.solved_text
        for caption, format_cell in tables.items():
            parts += [_escape_markdown(caption), _format_markdown_table(card, format_cell)]
        parts += map(_escape_markdown, card.notes)
    return "\n\n".join(parts) + "\n"


def format_latex(cards: list[Scorecard]) -> str:
    lines = [r"% Written by mafqi report. Needs \usepackage{booktabs}."]
    for card, columns in [(c, part) for c in cards for part in batched(c.columns, _MAX_LATEX_COLUMNS)]:
        caption = f"Interquartile mean and 95% interval of {card.caption} {_INTERVAL_NOTE}"
        caption = " ".join([caption, "Otherwise, every score is listed.", *card.notes])
        header = [card.row_kind, *(_stack_latex(_split_label(column), "c", "b") for column in columns)]
        rows = [
            [
                _stack_latex(_split_label(row.label), "l", "t"),
                *(_format_latex_cell(row, c) for c in columns),
            ]
            for row in card.rows
        ]
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{_escape_latex(caption)}}}\smallskip"]
        lines += [
            rf"\begin{{tabular}}{{l{'c' * len(columns)}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
        ]
        lines += [r"\midrule", "\n\\addlinespace\n".join(" & ".join(row) + r" \\" for row in rows)]
        lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _format_csv(lines: list[dict[str, Any]]) -> str:
    names, text = list(dict.fromkeys(name for line in lines for name in line)), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_format_csv_field, names))
    writer.writerows([_format_csv_field(line.get(name)) for name in names] for line in lines)
    return text.getvalue()


def _format_csv_field(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):  # a spreadsheet would evaluate these as formulas
        value = " ".join(value.split())
        return f"'{value}" if value.startswith(("=", "+", "-", "@")) else value
    return None if isinstance(value, float) and math.isnan(value) else value


def _format_markdown_table(card: Scorecard, format_cell: Callable[[Cell], str]) -> str:
    header = [card.row_kind, *(STRUCTURE_HEADERS if card.has_games else ())]
    lines = [
        [*map(_escape_markdown, header + card.columns)],
        ["---"] * len(header) + ["--:"] * len(card.columns),
    ]
    for row in card.rows:
        line = [*map(_escape_markdown, [row.label, *(row.structure_texts if card.has_games else ())])]
        for column in card.columns:
            if cell := row.cells.get(column):
                marks = " †" * row.is_unrepresentable(column) + (
                    cell.status_text and f" ({cell.status_text})"
                )
            line.append(format_cell(cell) + marks if cell else "")
        lines.append(line)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escape_markdown(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _split_label(label: str) -> list[str]:
    """The name, and each KEY=VALUE after it."""
    return re.split(r"\s+(?=\S+=)", label)


def _format_latex_cell(row: Row, column: str) -> str:
    if not (cell := row.cells.get(column)):
        return ""
    value, _, interval = format_estimate(cell.iqm).partition(" ")
    texts = [
        value + " †" * row.is_unrepresentable(column),
        interval or cell.scores_text * (len(cell.scored) > 1),
    ]
    texts += [cell.solved_text and f"{cell.solved_text} solved", cell.status_text]
    return re.sub(r"-(?=\d)", "$-$", _stack_latex(texts, "c", "t"))


def _stack_latex(texts: list[str], alignment: str, position: str) -> str:
    """One table field with a line per text."""
    lines = [_escape_latex(text) for text in texts if text]
    if len(lines) < 2:
        return "".join(lines)
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_latex_character, " ".join(text.split()))))


def _escape_latex_character(character: str) -> str:
    name = unicodedata.name(character, "").replace("LAMDA", "LAMBDA")
    if greek := re.fullmatch(r"GREEK SMALL LETTER (?!OMICRON)(\w+)", name):  # pdfLaTeX has them only in math
        return f"$\\{greek[1].lower()}$"
    return _LATEX_ESCAPES.get(character, character if character.isprintable() else "?")
