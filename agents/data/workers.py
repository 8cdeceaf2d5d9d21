"""Worker processes that each hold one object, such as a batch of envs, and call its methods on request.

They are new interpreters: forking a parent that has threads, JAX or CUDA can deadlock. They do not import
torch unless the env does.
"""

import atexit
import contextlib
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import loky.backend.resource_tracker
import psutil

from mafqi.agents.adapters.pickling import deserialize_factory, serialize_factory
from mafqi.envs.errors import InputError

_CLOSE_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.5
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_WORKER_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
}


class WorkerError(RuntimeError):
    """An exception in a worker process, with its traceback there, or the worker's death."""


class WorkerStartError(WorkerError):
    """A factory could not be pickled, or failed in its worker."""


class WorkerPool:
    """One process per factory. The object that a factory returns has a `close` method."""

    def __init__(self, factories: Sequence[Callable[[], Any]]) -> None:
        try:
            payloads = [serialize_factory(factory) for factory in factories]
        except Exception as error:
            raise WorkerStartError(f"{type(error).__name__}: {error}") from error
        self._pipes: list[Connection] = []
        self._processes: list[Any] = []
        try:
            for _ in payloads:
                self._start_process()
            for index, payload in enumerate(payloads):
                self._send(index, payload)
            for index in range(len(payloads)):
                self._receive(index)
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerError):
                raise WorkerStartError(str(error)) from None
            raise

    def call(self, method_name: str, arguments: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call the method in each worker whose index is a key, concurrently. Any failure closes the pool."""
        try:
            for index, values in arguments.items():
                self._send(index, pickle.dumps((method_name, values)))
            return {index: self._receive(index) for index in arguments}
        except BaseException:
            self.close()  # unread replies would answer the next call
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.terminate()
            pipe.close()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for process in self._processes:
            process.join(max(0.0, deadline - time.monotonic()))
            if process.is_alive():
                psutil.Process(process.pid).kill()  # loky's processes lack kill()
                process.join()

    def _start_process(self) -> None:
        context = loky.backend.get_context("loky")
        pipe, worker_pipe = context.Pipe()
        process = context.Process(target=_serve, args=(worker_pipe, os.getpid()), env=_WORKER_ENVIRONMENT)
        with contextlib.closing(worker_pipe), _block_signals():
            process.start()
            self._pipes.append(pipe)
            self._processes.append(process)
            # Python joins its children at exit, and a worker that nobody closed would wait forever.
            atexit.register(self.close)

    def _send(self, index: int, message: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # `_receive` reports why the worker is gone
            self._pipes[index].send_bytes(message)

    def _receive(self, index: int) -> Any:
        pipe, process = self._pipes[index], self._processes[index]
        # The env's own child processes may keep the pipe open after the worker's death.
        while not (is_ready := pipe.poll(_POLL_SECONDS)) and process.is_alive():
            pass
        try:
            if not (is_ready or pipe.poll()):
                raise EOFError
            reply = pickle.loads(pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self.close()
            raise WorkerError(
                f"An env worker died with exit code {process.exitcode}. "
                "Run with --workers 0 to reproduce the failure in this process."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply


@contextlib.contextmanager
def _block_signals() -> Iterator[None]:
    """A worker inherits the signal mask, and unblocks once it has installed its handlers."""
    if sys.platform != "win32":
        # Starting a tracker resets the mask, so they start first.
        loky.backend.resource_tracker.ensure_running()
        multiprocessing.resource_tracker.ensure_running()
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _serve(pipe: Connection, parent_id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if sys.platform != "win32":
        threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    with contextlib.ExitStack() as stack:
        try:
            target = stack.enter_context(contextlib.closing(deserialize_factory(pipe.recv_bytes())()))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # lets close() finish
            reply = None
            while True:
                pipe.send_bytes(pickle.dumps(reply))
                method_name, arguments = pickle.loads(pipe.recv_bytes())
                reply = getattr(target, method_name)(*arguments)
        except Exception as error:
            failure = WorkerError(f"The env failed in a worker process:\n\n{traceback.format_exc()}")
            with contextlib.suppress(ConnectionError):  # the parent has closed the pipe
                pipe.send_bytes(
                    pickle.dumps(InputError(str(error)) if isinstance(error, InputError) else failure)
                )


def _exit_on_signal(number: int, frame: object) -> None:
    """Exit by an exception, so that the envs are closed."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def _exit_with_parent(parent_id: int) -> None:
    """An idle worker sees its pipe close, but one whose env hangs does not."""
    while os.getppid() == parent_id:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLOSE_TIMEOUT_SECONDS)
    os._exit(1)
