"""`mafqi study NAME`: run a study's trials, and write its table, figure and findings."""

import contextlib
import importlib
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import loky
import tyro
from tqdm import tqdm

from mafqi.cli.commands import guard_torch_import
from mafqi.cli.flags import parse_flags
from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.runs.files import replace_atomically, translate_write_errors, write_text
from mafqi.studies import STUDIES

_QUICK_SEED_COUNT = 2
_SUFFIXES = (".csv", ".png", ".txt")

Trial = Callable[[], list[dict[str, Any]]]


@dataclass(frozen=True)
class Study:
    """Measure a claim of the theory over several seeds, and write NAME.csv, NAME.png and NAME.txt."""

    name: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NAME")]
    """iterations, samples, agents, width, discount, closure or coverage."""
    quick: bool = False
    """Run a small version in a few seconds. It is a smoke test, too small to evaluate a claim."""
    out: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """The output directory; by default a new one under studies/. Nothing is overwritten."""
    seeds: int | None = None
    """The number of seeds: 4 or 5 by study, or 2 with --quick. Each also sets the game's instance."""
    first_seed: int = 100
    """The first of the consecutive seeds."""
    jobs: int | None = None
    """Worker processes: one per core, or none with --quick. Results do not depend on it."""


def main(args: list[str], prog: str) -> None:
    flags = parse_flags(Study, args, prog)
    name = flags.name.lower()
    if name not in STUDIES:
        raise make_unknown_error("study", flags.name, STUDIES)
    first_seed = validate_integer("--first-seed", flags.first_seed, 0, 2**62)
    seed_count = None if flags.seeds is None else validate_integer("--seeds", flags.seeds, 2, 1000)
    job_count = None if flags.jobs is None else validate_integer("--jobs", flags.jobs, 1, 1024)
    with _create_output_directory(flags.out, name, flags.quick) as output_directory:
        with guard_torch_import():
            from mafqi.studies.table import Table

            study = importlib.import_module(f"mafqi.studies.{name}")
        seed_count = seed_count or (_QUICK_SEED_COUNT if flags.quick else study.SEED_COUNT)
        trials: list[Trial] = [
            partial(study.run_trial, seed, **settings)
            for seed in range(first_seed, first_seed + seed_count)
            for settings in study.list_trials(flags.quick)
        ]
        results = _run_trials(trials, job_count or (1 if flags.quick else loky.cpu_count()))
        progress = tqdm(results, desc=name, total=len(trials), unit="trial", disable=None)
        table = Table([row for rows in progress for row in rows])
        paths = [output_directory / f"{name}{suffix}" for suffix in _SUFFIXES]
        write_text(paths[0], table.to_csv())
        figure, findings = study.make_report(table)
        if flags.quick:
            findings.append("This is a --quick run, too small to evaluate a claim.")
            figure.suptitle(findings[-1], fontsize=9)
        with replace_atomically(paths[1]) as temporary:
            figure.savefig(temporary, format="png")
        write_text(paths[2], "\n".join([*findings, ""]))
    print(*findings, f"\nWrote {', '.join(map(str, paths))}", sep="\n")


@contextlib.contextmanager
def _create_output_directory(out: Path | None, name: str, quick: bool) -> Iterator[Path]:
    """Create the output directory before the trials run. On exit, remove it if it is new and empty."""
    if out is None:
        stem = f"{name}-quick" if quick else name
        out = next(
            p for i in count(1) if not (p := Path("studies", f"{stem}-{i}" if i > 1 else stem)).exists()
        )
    out = out.expanduser()
    with translate_write_errors(out):
        if out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file. Pass a directory to --out.")
        if any((out / f"{name}{suffix}").exists() for suffix in _SUFFIXES):
            raise InputError(
                f"{out} already contains the {name} study. Choose another --out, or move those files."
            )
        new_directories = [path for path in (out, *out.parents) if not path.exists()]
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK):
            raise InputError(f"{out} is read-only. Choose another --out.")
    try:
        yield out
    finally:
        with contextlib.suppress(OSError):
            for path in new_directories:
                path.rmdir()


def _run_trials(trials: list[Trial], job_count: int) -> Iterator[list[dict[str, Any]]]:
    if job_count == 1:
        yield from (trial() for trial in trials)
        return
    # Each worker gets one core, and ignores Ctrl-C: this process receives it and kills the workers.
    pool = loky.ProcessPoolExecutor(
        min(job_count, len(trials)),
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
        env={"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")},
    )
    try:
        for future in [pool.submit(trial) for trial in trials]:
            yield future.result()
    finally:
        pool.shutdown(kill_workers=True)
