"""Runs jobs on this machine's cores."""

from collections import deque
from collections.abc import Iterator

import loky

from mafqi.sweeps.jobs import Job
from mafqi.sweeps.worker import Worker


class LocalPool:
    def __init__(self, jobs: list[Job], max_workers: int | None) -> None:
        threads = jobs[0].config.threads
        # loky counts the affinity mask and a container's CPU quota.
        worker_count = min(max_workers or max(1, loky.cpu_count() // threads), len(jobs))
        self.description = f"{worker_count} at a time"
        self._pending = deque(jobs)
        self._assignments: dict[Worker, Job | None] = {Worker(threads): None for _ in range(worker_count)}

    def poll(self) -> Iterator[tuple[Job, str]]:
        """Start pending jobs on idle workers, and yield each job that has ended, with its error message."""
        for worker, job in self._assignments.items():
            if job and (error := worker.poll_error()) is not None:
                self._assignments[worker] = None
                yield job, error
            if not self._assignments[worker] and self._pending:
                self._assignments[worker] = job = self._pending.popleft()
                worker.start_job(job)

    def close(self) -> None:
        """Let the active runs save, and end every worker: immediately if this call is interrupted."""
        try:
            for worker in self._assignments:
                worker.request_stop()
            for worker in self._assignments:
                worker.close()
        finally:
            for worker in self._assignments:
                worker.close(timeout=0)
