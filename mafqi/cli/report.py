"""The report command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, UseAppendAction, arg

from mafqi.cli.flags import parse_flags


@dataclass(frozen=True)
class ReportFlags:
    """Write report.html, CSV, Markdown and LaTeX tables, and figures from a directory of runs."""

    path: Annotated[Positional[Path], arg(metavar="DIR")]
    """A sweep's directory, or any directory with runs under it."""
    out: Annotated[Path | None, arg(metavar="DIR")] = None
    """Write the files here instead of beside the runs."""
    metric: Annotated[str | None, arg(metavar="NAME")] = None
    """A column of progress.csv, such as q_rmse. By default normalized_regret in games, else return_mean."""
    direction: Literal["min", "max"] | None = None
    """Which end of --metric is better: by default min for errors, regrets, losses and seconds, else max."""
    label: Annotated[UseAppendAction[list[tuple[str, str]]], arg(metavar="OLD NEW")] = field(
        default_factory=list
    )
    """Rename a row or a column. May be repeated."""
    order: Annotated[tuple[str, ...], arg(metavar="LABEL [LABEL ...]")] = ()
    """The rows and columns that come first, in this order."""


def main(args: list[str], prog: str) -> None:
    options = vars(parse_flags(ReportFlags, args, prog))
    from mafqi.reports.writer import report

    report(labels=dict(options.pop("label")), quiet=False, **options)
