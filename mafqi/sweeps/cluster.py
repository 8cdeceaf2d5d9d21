"""Runs jobs on a Ray cluster, one actor per slot. The driver holds every checkpoint, so a node may die."""

import contextlib
import math
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from mafqi import __version__
from mafqi.envs.errors import InputError
from mafqi.runs.directory import INFO
from mafqi.runs.files import lock_directory, replace_atomically, translate_write_errors
from mafqi.runs.sources import Source
from mafqi.sweeps.jobs import LOG_SUFFIX, Job, add_suffix
from mafqi.sweeps.node import Node, Update, read_run_files
from mafqi.sweeps.worker import SHUTDOWN_TIMEOUT

MAX_ATTEMPTS = 4  # bounds the retries of a run that crashes its node every time
Resources = dict[str, float]


@dataclass(eq=False)
class _Slot:
    actor: Any
    call: Any  # the actor's one outstanding call
    job: Job | None = None


class ClusterPool:
    def __init__(self, jobs: list[Job], max_workers: int | None, gpus_per_run: float | None) -> None:
        config, nodes = jobs[0].config, _list_nodes()
        self._threads, self._max_workers = config.threads, max_workers or len(jobs)
        if gpus_per_run is None:
            gpus_per_run = 0 if config.device == "cpu" else compute_gpu_fraction(nodes, self._threads)
        if config.device == "cuda" and not gpus_per_run:
            raise InputError("--device cuda needs a node with a GPU, and --gpus-per-run above 0.")
        self._gpus_per_run = gpus_per_run
        self._capacity, self._capacity_time = (
            compute_capacity(nodes, self._threads, gpus_per_run),
            time.monotonic(),
        )
        if not self._capacity:
            raise InputError(
                f"No node has the {self._threads} CPUs and {gpus_per_run:g} GPUs that a run needs. "
                "Lower --threads or --gpus-per-run, or wait for the nodes to join."
            )
        self.description = f"{min(self._capacity, self._max_workers, len(jobs))} at a time on Ray"
        self.description += f", with {gpus_per_run:g} of a GPU each" if gpus_per_run else ""
        self._pending, self._actor_class = deque(jobs), ray.remote(Node)
        self._slots: list[_Slot] = []
        self._lost_node_counts: Counter[Path] = Counter()
        self._failed_start_count = 0
        self._uploads: dict[str, Any] = {}
        for job in jobs:  # now, so that a later edit does not reach the runs
            for source in job.sources.values():
                self._upload_source(source)

    def poll(self) -> Iterator[tuple[Job, str]]:
        self._add_slots()
        slots = {slot.call: slot for slot in self._slots}
        for call in ray.wait(list(slots), num_returns=len(slots), timeout=0)[0] if slots else ():
            slot = slots[call]
            try:
                update: Update = ray.get(call)
            except RayError as error:
                yield from self._handle_lost_slot(slot, error)
                continue
            self._failed_start_count = 0
            if job := slot.job:
                store_update(job.path, update)
                if update.error is not None:
                    slot.job = None
                    yield job, update.error
            self._submit_next_call(slot)

    def close(self) -> None:
        """Fetch a last checkpoint of every active run."""
        try:
            stop_calls = [slot.actor.stop.remote() for slot in self._slots]
            deadline = time.monotonic() + SHUTDOWN_TIMEOUT
            for slot, stop_call in zip(self._slots, stop_calls, strict=True):
                with contextlib.suppress(RayError):
                    # An actor that is still waiting for resources has nothing to save.
                    if slot.job or ray.wait([slot.call], timeout=0)[0]:
                        for update in ray.get(
                            [slot.call, stop_call], timeout=max(1, deadline - time.monotonic())
                        ):
                            if slot.job:
                                store_update(slot.job.path, update)
        finally:
            for slot in self._slots:
                ray.kill(slot.actor)

    def _add_slots(self) -> None:
        if time.monotonic() - self._capacity_time > 2:  # nodes join and leave
            self._capacity = compute_capacity(_list_nodes(), self._threads, self._gpus_per_run)
            self._capacity_time = time.monotonic()
        job_count = len(self._pending) + sum(slot.job is not None for slot in self._slots)
        for _ in range(min(job_count, self._max_workers, max(1, self._capacity)) - len(self._slots)):
            options = self._actor_class.options(num_cpus=self._threads, num_gpus=self._gpus_per_run)
            # Ray leaves every GPU visible to an actor that requests none.
            actor: Any = options.remote(self._threads, Path.cwd(), not self._gpus_per_run)
            self._slots.append(_Slot(actor, actor.check_version.remote(__version__)))

    def _submit_next_call(self, slot: _Slot) -> None:
        if slot.job:
            slot.call = slot.actor.poll.remote()
        elif self._pending:
            slot.job = job = self._pending.popleft()
            run_files = read_run_files(job.path) if job.open_run() else {}
            slot.call = slot.actor.start_job.remote(
                job, run_files, *map(self._upload_source, job.sources.values())
            )
        else:  # release its cores
            with contextlib.suppress(RayError):
                ray.get(slot.actor.stop.remote(), timeout=SHUTDOWN_TIMEOUT)
            self._remove_slot(slot)

    def _handle_lost_slot(self, slot: _Slot, error: RayError) -> Iterator[tuple[Job, str]]:
        self._remove_slot(slot)
        cause = " ".join(str(error).strip().splitlines()[-2:])
        if not slot.job:
            self._failed_start_count += 1
            if self._failed_start_count >= MAX_ATTEMPTS * (len(self._slots) + 1):
                raise InputError(f"The nodes cannot start a run ({cause}). Install the same mafqi on each.")
            return
        self._lost_node_counts[slot.job.path] += 1
        if self._lost_node_counts[slot.job.path] < MAX_ATTEMPTS:
            self._pending.appendleft(slot.job)
        else:
            yield slot.job, f"The run lost its node {MAX_ATTEMPTS} times: {cause}"

    def _remove_slot(self, slot: _Slot) -> None:
        self._slots.remove(slot)
        ray.kill(slot.actor)

    def _upload_source(self, source: Source) -> Any:
        """Put the files in Ray's object store, once, and return their reference."""
        if (key := repr(source)) not in self._uploads:
            self._uploads[key] = ray.put({name: (source.root / name).read_bytes() for name in source.files})
        return self._uploads[key]


def _list_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]


def compute_gpu_fraction(nodes: list[Resources], threads: int) -> float:
    """The largest fraction of a GPU per run that keeps every core of the GPU nodes in use."""
    runs_per_gpu = [
        math.ceil(node.get("CPU", 0) // threads / node["GPU"]) for node in nodes if node.get("GPU")
    ]
    return 10_000 // max(runs_per_gpu) / 10_000 if any(runs_per_gpu) else 0  # Ray counts in ten-thousandths


def compute_capacity(nodes: list[Resources], threads: int, gpus_per_run: float) -> int:
    """How many runs fit at once. A fraction cannot span two GPUs."""
    total = 0
    for node in nodes:
        cpu_slots = int(node.get("CPU", 0) // threads)
        total += (
            min(cpu_slots, int(node.get("GPU", 0)) * int(1 / gpus_per_run)) if gpus_per_run else cpu_slots
        )
    return total


def store_update(run_directory: Path, update: Update) -> None:
    if update.files or update.events:
        with lock_directory(run_directory), translate_write_errors(run_directory):
            for name in sorted(update.files, key=lambda name: name == INFO):  # run.json last
                with replace_atomically(run_directory / Path(name).name) as temporary:
                    temporary.write_bytes(update.files[name])
            # TensorBoard opens an event file once, so the file must grow in place.
            for name, (offset, content) in update.events.items():
                with (run_directory / Path(name).name).open("ab") as file:
                    file.write(content[max(0, file.tell() - offset) :])
    if update.log:
        with translate_write_errors(run_directory), add_suffix(run_directory, LOG_SUFFIX).open("ab") as log:
            log.write(update.log)
