"""Reports an env that stops answering."""

import sys
import threading
import time

TIMEOUT_SECONDS = 20.0


class Watchdog:
    """Prints a warning when `feed` has not been called for TIMEOUT_SECONDS, and again each time that doubles.

    It does not end the run, because some simulators take minutes to start.
    """

    def __enter__(self) -> "Watchdog":
        self._stopped = threading.Event()
        self.feed()
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def feed(self) -> None:
        self._fed_at, self._timeout = time.monotonic(), TIMEOUT_SECONDS

    def _watch(self) -> None:
        while not self._stopped.wait(TIMEOUT_SECONDS / 10):
            if (seconds := time.monotonic() - self._fed_at) > self._timeout:
                self._timeout *= 2
                print(
                    f"warning: The env has not answered for {seconds:.0f} s: its step() or reset() may hang. "
                    "Ctrl-C stops the run, and keeps every completed iteration.",
                    file=sys.stderr,
                    flush=True,
                )
