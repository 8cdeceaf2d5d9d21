"""A process that trains one job after another, so that torch is imported once.

When its connection closes, because the sweep stopped or died, it saves its run and exits.
"""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from loky.backend import get_context
from tqdm import tqdm

from mafqi.config import Config, usercode
from mafqi.config.env_source import open_env_source
from mafqi.config.settings import RUNTIME_FIELDS
from mafqi.envs.errors import InputError
from mafqi.runs.files import translate_write_errors
from mafqi.sweeps.jobs import LOG_SUFFIX, Job, add_suffix
from mafqi.training.interrupts import handle_signals

SHUTDOWN_TIMEOUT = 60  # seconds for a run to finish its iteration and save
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Worker:
    def __init__(self, threads: int, working_directory: Path | None = None, hide_gpus: bool = False) -> None:
        self._working_directory = working_directory or Path.cwd()
        self._environment = dict.fromkeys(_THREAD_LIMITS, str(threads))
        self._environment |= {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": "1"}
        self._environment |= {"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}
        self._process: Any = None
        self._has_user_code = False

    def start_job(self, job: Job) -> None:
        # Importing the user's code can change any state of a process, so the next job gets a new one.
        if self._has_user_code or not (self._process and self._process.is_alive()):
            self.close()
            self._launch_process()
        self._has_user_code = any(map(usercode.is_user_code, job.config.get_code_references().values()))
        with contextlib.suppress(ConnectionError):  # `poll_error` reports the exit
            self._connection.send(job)

    def poll_error(self) -> str | None:
        """None while the job runs. Then its error message, which is empty if it succeeded."""
        code = self._process.exitcode
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return str(self._connection.recv())
        if code is None:
            return None
        cause = f"exited with code {code}"
        if code < 0:
            cause = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"The run's process {cause}" + (", perhaps for lack of memory." if code == -9 else ".")

    def request_stop(self) -> None:
        if self._process:
            self._connection.close()

    def close(self, timeout: float = SHUTDOWN_TIMEOUT) -> None:
        if self._process:
            self.request_stop()
            deadline = time.monotonic() + timeout
            try:  # `join` waits on a pipe, which a child of the process may hold open
                while self._process.is_alive() and time.monotonic() < deadline:
                    time.sleep(0.01)
            finally:
                if self._process.is_alive():
                    os.kill(self._process.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
                self._process.join()

    def _launch_process(self) -> None:
        self._connection, child_connection = Pipe()
        # Unlike multiprocessing's spawn, loky does not run the user's main script again.
        process = get_context("loky").Process(
            target=_serve_jobs, args=(child_connection, self._working_directory), env=self._environment
        )
        # The child inherits the ignored SIGINT, and so cannot be interrupted during its imports.
        with child_connection, handle_signals(signal.SIG_IGN, signal.SIGINT):
            process.start()
        self._process = process


def _serve_jobs(connection: Connection, working_directory: Path) -> None:
    sys.path[:] = [str(Path(entry).absolute()) for entry in sys.path]
    os.chdir(working_directory)
    faulthandler.enable()
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which this process's exit would leak
    jobs: SimpleQueue[Job] = SimpleQueue()
    threading.Thread(target=_receive_jobs, args=(connection, jobs), daemon=True).start()
    while True:
        job = jobs.get()
        try:
            with _redirect_output(add_suffix(job.path, LOG_SUFFIX)):
                _train_job(job)
            message = ""
        except KeyboardInterrupt as interrupt:
            os._exit(getattr(interrupt, "exit_code", 130))
        except (Exception, SystemExit) as error:
            message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        with contextlib.suppress(ConnectionError):
            connection.send(message)


def _receive_jobs(connection: Connection, jobs: SimpleQueue[Job]) -> None:
    try:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                jobs.put(connection.recv())
    finally:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(SHUTDOWN_TIMEOUT)
        os._exit(1)


@contextlib.contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    """Send the run's output and traceback to the file `path`, and delete the file if it stays empty."""
    with translate_write_errors(path), path.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        yield
    except Exception:
        traceback.print_exc()
        raise
    finally:
        with contextlib.suppress(OSError):
            if not path.stat().st_size:
                path.unlink()


def _train_job(job: Job) -> None:
    from mafqi.training import api as training

    for source in job.sources.values():
        for name in source.find_changed_files():
            raise InputError(f"{name} has changed since the sweep began. Run the sweep again.")
        if any(name.endswith(".py") for name in source.files):  # a node lacks the driver's PYTHONPATH
            sys.path.append(str(source.root))
    if job.open_run():
        # The references are passed again, so that no code runs only because the run directory names it.
        names = (*job.config.get_code_references(), *job.config.get_paths(), *RUNTIME_FIELDS)
        changes = {name: value for name in names if (value := getattr(job.config, name)) is not None}
        training.resume(job.path, quiet=True, **changes)
    else:
        config = _add_instance(job.config) if job.record.instance_per_seed else job.config
        training.train(config=config, run_dir=str(job.path), quiet=True)


def _add_instance(config: Config) -> Config:
    """Set `instance` to the seed, if the env takes it. Only a call shows that for a factory with **kwargs."""
    env_args = config.env_args | {"instance": config.seed}
    try:
        if open_env_source(config.env, env_args, config.gamma, team=config.team).batched_source:
            return config  # these libraries have no instances, and may ignore an unknown argument
    except (InputError, TypeError) as error:
        if "'instance'" in str(error):
            return config
    return replace(config, env_args=env_args)
