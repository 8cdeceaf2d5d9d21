"""A sweep's directory: ENV/ALGO/seedN is a run, and seedN.job.json beside it records what was requested.

A record is only compared. The code that runs is named by the caller, never by the directory.
"""

import contextlib
import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from mafqi.config import Config
from mafqi.envs.errors import InputError
from mafqi.runs import Run
from mafqi.runs.directory import INFO
from mafqi.runs.files import translate_read_errors, translate_write_errors, write_text
from mafqi.runs.migration import FORMAT_1_VALUES, migrate_config
from mafqi.runs.sources import Source
from mafqi.sweeps.plan import Cell, encode_value, flatten_config

RECORD_SUFFIX, LOG_SUFFIX = ".job.json", ".log"
COMPLETE_STATUSES = ("finished", "diverged")
INSTANCE = "env_args.instance"


@dataclass
class Record:
    settings: dict[str, Any]  # those that the user gave: with the next two, the identity of the cell
    fingerprint: dict[str, str]
    instance_per_seed: bool
    seed: int
    run_settings: dict[str, Any] = field(default_factory=dict)  # what the run had saved when its job ended
    error: str | None = None

    @classmethod
    def read(cls, path: Path) -> "Record":
        with translate_read_errors(path, AttributeError):
            data = json.loads(path.read_text(encoding="utf-8-sig"))
            return msgspec.convert(_migrate_record(data) if "cell" in data else data, cls)


@dataclass
class Job:
    path: Path
    config: Config
    sources: dict[str, Source]
    record: Record

    def open_run(self) -> Run | None:
        return Run.open(self.path) if (self.path / INFO).exists() else None

    def write_record(self) -> None:
        with translate_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        write_text(add_suffix(self.path, RECORD_SUFFIX), json.dumps(asdict(self.record), indent=2) + "\n")


@dataclass
class _StoredCell:
    directory: Path
    record: Record  # of any of its seeds

    @cached_property
    def run_settings(self) -> list[dict[str, Any]]:
        found = []
        for path in self.directory.glob(f"*/{INFO}"):
            with contextlib.suppress(InputError):  # `_check_run` reports it if the cell is used
                found.append(flatten_config(Run.open(path.parent).config))
        return found

    def matches(self, given: dict[str, Any], defaults: dict[str, Any]) -> bool:
        """Whether the two requests agree, apart from settings that one gave at their default value."""
        stored = self.record.settings
        return all(_is_equal(value, (defaults | given).get(name)) for name, value in stored.items()) and all(
            self.run_settings and all(_is_equal(given[name], run.get(name)) for run in self.run_settings)
            for name in given.keys() - stored.keys()
        )


def add_suffix(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def create_jobs(cells: list[Cell], seeds: range, sweep_directory: Path) -> list[Job]:
    """A job for each cell and seed. First seeds come first, so that a broken cell fails early."""
    records = {path: Record.read(path) for path in sorted(sweep_directory.glob(f"*/*/*{RECORD_SUFFIX}"))}
    located = _locate_cells(cells, records, sweep_directory)
    jobs = []
    for seed in seeds:
        for cell, stored in zip(cells, located, strict=True):
            path = stored.directory / f"seed{seed}"
            record = replace(stored.record, seed=seed, run_settings={}, error=None)
            jobs.append(Job(path, replace(cell.config, seed=seed), cell.sources, record))
            _check_run(jobs[-1], cell, records.get(add_suffix(path, RECORD_SUFFIX)))
    return jobs


def _locate_cells(cells: list[Cell], records: dict[Path, Record], sweep_directory: Path) -> list[_StoredCell]:
    """Each cell's existing directory, or else a new one."""
    stored_by_code: dict[str, dict[str, _StoredCell]] = defaultdict(dict)
    for directory, record in {path.parent: record for path, record in records.items()}.items():
        code = encode_value([record.fingerprint, record.instance_per_seed])
        stored_by_code[code][encode_value(record.settings)] = _StoredCell(directory, record)
    used_paths = {str(path).lower() for path in sweep_directory.glob("*/*")}
    defaults, located = flatten_config(Config()), []
    for cell in cells:
        candidates = stored_by_code[encode_value([cell.fingerprint, cell.instance_per_seed])]
        key = encode_value(cell.given_settings)
        if key not in candidates:
            key = next(
                (k for k, stored in candidates.items() if stored.matches(cell.given_settings, defaults)), key
            )
        if not (stored := candidates.pop(key, None)):
            paths = (sweep_directory / (f"{cell.name}~{n}" if n > 1 else cell.name) for n in count(1))
            directory = next(path for path in paths if str(path).lower() not in used_paths)
            used_paths.add(str(directory).lower())
            stored = _StoredCell(
                directory, Record(cell.given_settings, cell.fingerprint, cell.instance_per_seed, 0)
            )
        located.append(stored)
    return located


def _check_run(job: Job, cell: Cell, previous: Record | None) -> None:
    """Reject a run that was copied into the job's directory, or changed there, from outside the sweep."""
    try:
        run = job.open_run()
    except InputError as error:
        raise InputError(f"{error} Or delete {job.path}, and the sweep trains it again.") from None
    if not run:
        return
    job.record.run_settings = actual = flatten_config(run.config)
    expected = cell.given_settings | {"seed": job.config.seed}
    expected.pop("collect_steps", None)  # a run rounds it to a multiple of n_envs
    if "env_args.gamma" not in actual:  # a suite game saves it as the setting
        expected.pop("env_args.gamma", None)
    expected |= {
        name: value for name, value in (previous.run_settings if previous else {}).items() if name in actual
    }
    changed = [name for name, value in expected.items() if not _is_equal(value, actual.get(name))]
    changed += [
        name for name, digest in cell.fingerprint.items() if run.info.fingerprint.get(name, digest) != digest
    ]
    if changed or not previous:
        cause = (
            f"has other settings than this sweep gave it ({', '.join(changed)})"
            if changed
            else "has no job record"
        )
        raise InputError(f"The run in {job.path} {cause}. Move it away, or choose another --out.")


def _is_equal(first: Any, second: Any) -> bool:
    return encode_value(first) == encode_value(second)


def _migrate_record(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 recorded every setting: None if it was to be derived, and its fixed default if not given."""
    stored = {name: value for name, value in data["settings"].items() if value is not None}
    fixed_defaults = FORMAT_1_VALUES | {"algo": None, "greedy_share": None, "env_args": None}
    given = {name for name, value in stored.items() if value != fixed_defaults.get(name)} - {"seed"}
    settings = flatten_config(Config.of(migrate_config(stored)))
    if data["instance_per_seed"]:
        del settings[INSTANCE]
    settings = {name: value for name, value in settings.items() if name.partition(".")[0] in given}
    return data | {"settings": settings, "fingerprint": data["files"], "seed": stored["seed"]}
