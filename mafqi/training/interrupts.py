"""Ctrl-C and SIGTERM, deferred while the learner's state is partially updated."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

# A wrapper process may forward the Ctrl-C that the terminal has already sent. That is not a second request.
_DEBOUNCE_SECONDS = 0.5
# After SIGTERM, the current iteration gets this long to end. Then it is abandoned.
_GRACE_SECONDS = 5.0
# Then saving and closing get this long, before the process exits. Schedulers send SIGKILL after 30 s.
_EXIT_TIMEOUT_SECONDS = 20.0


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_code = 128 + signal_number

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the trainer's frames."""
        return ["KeyboardInterrupt: training was interrupted."]


@contextlib.contextmanager
def handle_signals(handler: Any, *signal_numbers: int) -> Iterator[None]:
    """Install `handler` for `signal_numbers` inside the block. Outside the main thread, do nothing."""
    previous = {number: signal.signal(number, handler) for number in signal_numbers if _is_main_thread()}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, signal.SIG_DFL if old_handler is None else old_handler)


class Interrupts:
    def __init__(self) -> None:
        self._pending_signal: int | None = None
        self._signal_time = 0.0
        self._is_allowed = self._has_raised = self._is_overdue = False

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Defer signals to the next `allow_signals` block, or to the end of this one.

        A second Ctrl-C raises at once, and SIGTERM after its grace period.
        """
        with handle_signals(self._handle_signal, signal.SIGINT, signal.SIGTERM), self._start_watchdog():
            yield
        if not self._has_raised:
            self._raise_pending()

    @contextlib.contextmanager
    def allow_signals(self) -> Iterator[None]:
        """Raise `Interrupted` as soon as a signal is pending."""
        self._is_allowed = True
        try:
            self._raise_pending()
            yield
        finally:
            self._is_allowed = False

    def _raise_pending(self) -> None:
        if self._pending_signal:
            self._is_allowed, self._has_raised = False, True
            raise Interrupted(self._pending_signal)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._pending_signal:
            self._pending_signal, self._signal_time = number, time.monotonic()
        # `timeout` and schedulers repeat SIGTERM by themselves, so only a repeated Ctrl-C counts.
        is_repeated = number == signal.SIGINT and time.monotonic() - self._signal_time > _DEBOUNCE_SECONDS
        if self._is_allowed or is_repeated or (self._is_overdue and not self._has_raised):
            self._raise_pending()

    @contextlib.contextmanager
    def _start_watchdog(self) -> Iterator[None]:
        """Python runs no handler while native code blocks, but it writes each signal to the wakeup socket."""
        if not _is_main_thread():
            yield
            return
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        is_done = threading.Event()
        previous_fd = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        watchdog = threading.Thread(target=self._enforce_sigterm, args=(reader, is_done), daemon=True)
        watchdog.start()
        try:
            yield
        finally:
            is_done.set()
            signal.set_wakeup_fd(previous_fd)
            with reader, writer:
                writer.shutdown(socket.SHUT_WR)
                watchdog.join()

    def _enforce_sigterm(self, reader: socket.socket, is_done: threading.Event) -> None:
        while (received := reader.recv(64)) and signal.SIGTERM not in received:
            pass
        if is_done.wait(_GRACE_SECONDS):
            return
        self._is_overdue = True
        os.kill(os.getpid(), signal.SIGTERM)
        if not is_done.wait(_EXIT_TIMEOUT_SECONDS):
            os._exit(128 + signal.SIGTERM)  # every write is atomic, so the last checkpoint is intact


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _reset_after_fork() -> None:
    """A process that an env forks must die on its own SIGTERM, and not report it to the parent's watchdog."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), Interrupts):
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_reset_after_fork)
