"""A sweep from start to end: plan the jobs, skip the complete ones, run the rest, and record each outcome."""

import contextlib
import shlex
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from mafqi.config.parsing import expand_home
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs.checks import validate_integer, validate_real
from mafqi.envs.errors import InputError
from mafqi.runs.directory import INFO
from mafqi.runs.files import PathLike, StorageError, lock_directory
from mafqi.runs.migration import read_config
from mafqi.sweeps.connection import connect_cluster
from mafqi.sweeps.jobs import COMPLETE_STATUSES, LOG_SUFFIX, RECORD_SUFFIX, Job, add_suffix, create_jobs
from mafqi.sweeps.local import LocalPool
from mafqi.sweeps.plan import Plan, flatten_config
from mafqi.training import console
from mafqi.training.interrupts import Interrupts


@dataclass(frozen=True)
class Outcome:
    path: Path
    status: str  # finished, diverged or failed
    error: str | None = None


class Pool(Protocol):
    description: str

    def poll(self) -> Iterator[tuple[Job, str]]: ...
    def close(self) -> None: ...


def sweep(
    envs: str | Sequence[str] | None = None,
    algos: str | Sequence[str] | None = None,
    *,
    out: PathLike,
    config: PathLike | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    gpus_per_run: float | None = None,
    quiet: bool = False,
    **settings: Any,
) -> list[Outcome]:
    """Train envs x algorithms x grid x seeds under `out`, skipping the runs that are complete there.

    `settings` are seeds, first_seed, instance_per_seed, grid and the fields of `Config`. They override the
    TOML file `config`. A run that fails raises nothing: see its outcome.
    """
    plan = _read_plan(config, {"envs": envs, "algos": algos} | settings)
    cells, max_workers = plan.build_cells(), None if jobs is None else validate_integer("jobs", jobs, 1)
    gpus_per_run = None if gpus_per_run is None else validate_real("gpus_per_run", gpus_per_run, 0, 1)
    if gpus_per_run is not None and ray is None:
        raise InputError("--gpus-per-run applies to a cluster. Add --ray ADDRESS, or drop it.")
    directory = Path(expand_home(out))
    if directory.is_file() or (directory / INFO).exists():
        raise InputError(f"{directory} is a file or a single run. Give --out a directory for the sweep.")
    with contextlib.ExitStack() as stack:
        if ray is not None:
            stack.enter_context(connect_cluster(ray))
        _lock_sweep(directory, stack)
        planned = create_jobs(cells, plan.get_seeds(), directory.absolute())
        pending = [job for job in planned if _get_outcome(job).status not in COMPLETE_STATUSES]
        progress = stack.enter_context(contextlib.closing(_Progress(directory, planned, len(pending), quiet)))
        if pending:
            pool = _create_pool(pending, max_workers, ray, gpus_per_run)
            for job in pending:
                job.write_record()
            _run_jobs(pool, progress)
    outcomes = [_get_outcome(job) for job in planned]
    progress.print_summary(outcomes)
    return outcomes


def _read_plan(path: PathLike | None, overrides: dict[str, Any]) -> Plan:
    table = read_config(path) if path else {}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    for group in ARGUMENT_FIELDS:
        if isinstance(table.get(group), dict) and isinstance(overrides.get(group), dict):
            overrides[group] = table[group] | overrides[group]
    return Plan.from_table({name: v for name, v in table.items() if f"{name}s" not in overrides} | overrides)


def _create_pool(
    jobs: list[Job], max_workers: int | None, ray: str | None, gpus_per_run: float | None
) -> Pool:
    if ray is None:
        return LocalPool(jobs, max_workers)
    from mafqi.sweeps.cluster import ClusterPool

    return ClusterPool(jobs, max_workers, gpus_per_run)


def _lock_sweep(directory: Path, stack: contextlib.ExitStack) -> None:
    try:
        stack.enter_context(lock_directory(directory))
    except StorageError:
        raise
    except InputError:
        raise InputError(f"Another sweep is running in {directory}. Wait, or choose another --out.") from None


def _get_outcome(job: Job) -> Outcome:
    run = job.open_run()
    if run and run.info.status in COMPLETE_STATUSES:
        return Outcome(job.path, run.info.status, run.info.error)
    return Outcome(job.path, "failed", job.record.error)


def _run_jobs(pool: Pool, progress: "_Progress") -> None:
    interrupts = Interrupts()
    progress.print_header(pool.description)
    try:
        with interrupts.defer_signals(), contextlib.closing(pool):
            while progress.remaining:
                with interrupts.allow_signals():
                    time.sleep(0.02)
                for job, error in pool.poll():
                    run = job.open_run()
                    job.record.run_settings = flatten_config(run.config) if run else {}
                    job.record.error = error or None
                    job.write_record()
                    progress.print_outcome(job)
    except KeyboardInterrupt:
        progress.print_line(
            f"Stopped with {progress.remaining} runs to go. Run the same command to continue.", True
        )
        raise


class _Progress:
    def __init__(self, directory: Path, planned: list[Job], remaining: int, quiet: bool) -> None:
        self.directory, self.total, self.remaining, self.quiet = directory, len(planned), remaining, quiet
        stored_cells = {path.parent for path in directory.absolute().glob(f"*/*/*{RECORD_SUFFIX}")}
        self._has_other_cells = bool(stored_cells - {job.path.parent for job in planned})
        is_hidden = quiet or not remaining or not sys.stderr.isatty()
        self._bar: tqdm[Any] = tqdm(
            total=self.total, initial=self.total - remaining, unit="run", smoothing=0, disable=is_hidden
        )

    def print_line(self, line: str, is_warning: bool = False) -> None:
        if is_warning or not self.quiet:
            self._bar.write(line, file=sys.stderr if is_warning else sys.stdout)
            sys.stdout.flush()

    def print_header(self, pool_description: str) -> None:
        counts = f"{self.total - self.remaining} complete already, {self.remaining} to do"
        self.print_line(f"{self.total} runs in {self.directory}: {counts}, {pool_description}.")
        if self._has_other_cells:
            self.print_line("The directory also holds runs with other settings or code. They are kept apart.")

    def print_outcome(self, job: Job) -> None:
        self.remaining -= 1
        self._bar.update()
        outcome, run = _get_outcome(job), job.open_run()
        text = outcome.status + _format_error(outcome)
        if outcome.status == "finished" and run:
            last = run.history()[-1]
            text = f"return {last['return_mean']:.4g}"
            if "normalized_regret" in last:
                text += f", normalized regret {last['normalized_regret']:.4f}"
        self.print_line(
            f"[{self.total - self.remaining}/{self.total}] {self._get_run_name(job.path)}  {text}"
        )

    def print_summary(self, outcomes: list[Outcome]) -> None:
        counts = Counter(outcome.status for outcome in outcomes)
        self.print_line(f"\n{self.total} runs: {', '.join(f'{n} {status}' for status, n in counts.items())}.")
        for outcome in outcomes:
            if outcome.status != "finished":
                name = self._get_run_name(outcome.path)
                log = add_suffix(self.directory / name, LOG_SUFFIX)
                hint = f" (see {log})" if outcome.error and log.exists() else ""
                self.print_line(f"  {outcome.status} {name}{_format_error(outcome)}{hint}", True)
        quoted = shlex.quote(str(self.directory))
        report, tensorboard = console.format_command("report"), console.locate_program("tensorboard")
        self.print_line(f"\nNext:\n  {report} {quoted}\n  {tensorboard} --logdir {quoted}")

    def close(self) -> None:
        self._bar.close()

    def _get_run_name(self, path: Path) -> Path:
        return path.relative_to(self.directory.absolute())


def _format_error(outcome: Outcome) -> str:
    return f": {' '.join(outcome.error.split())[:300]}" if outcome.error else ""
