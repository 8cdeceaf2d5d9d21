"""Run directories with chosen scores, and readers for a report's files."""

import csv
import re
from html.parser import HTMLParser
from pathlib import Path

import mafqi
from mafqi.config.derivation import record_derived_settings
from mafqi.reports.results import load_results
from mafqi.reports.scorecard import build_scorecards
from mafqi.runs.directory import Info, Run


def write_run(name, score, env="decomp-v0", *, derived=None, info=None, metrics=None, **settings):
    """Write runs/NAME. `derived` holds the settings that count as derived, and `info` fields of run.json."""
    path = Path("runs", name)
    path.mkdir(parents=True)
    config = mafqi.Config(env=env, **{"steps": 200} | settings | (derived or {}))
    structure = None if ":" in env else mafqi.make_game(env).structure
    fields = {"versions": {"mafqi": "1.0"}, "status": "finished", "steps": config.steps} | (info or {})
    run = Run(
        path,
        record_derived_settings(config, derived or ()),
        Info({}, notes=[], structure=structure, **fields),
    )
    run.write_config()
    run.write_info()
    names = ["return_mean", *(["normalized_regret"] if structure else [])]
    first = {"step": 100, "seconds": 1} | dict.fromkeys(names, 0.9)
    last = {"step": config.steps, "seconds": 2} | dict.fromkeys(names, score) | (metrics or {})
    run.write_history([first, last])


def read_table(name, directory="runs"):
    return list(csv.DictReader(Path(directory, name).read_text(encoding="utf-8").splitlines()))


def load_scorecard(directory="runs", **options):
    [card] = build_scorecards(load_results(Path(directory)), **options)
    return card


def list_cells(directory="runs"):
    """The row label, column label and number of runs of every cell."""
    rows = [row for card in build_scorecards(load_results(Path(directory))) for row in card.rows]
    return [(row.label, column, len(cell.results)) for row in rows for column, cell in row.cells.items()]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += re.sub(r"\s+", " ", data)
