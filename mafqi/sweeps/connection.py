"""Joins the Ray cluster at a given address. It never starts one."""

import contextlib
import importlib.util
import ipaddress
import logging
import os
import re
import signal
import socket
import threading
from collections.abc import Iterator

from mafqi.envs.errors import InputError


@contextlib.contextmanager
def connect_cluster(address: str) -> Iterator[None]:
    if not (match := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d{1,5})", address)) or int(match[2]) > 65535:
        raise InputError(f"--ray takes HOST:PORT, as `ray start --head` prints it, not {address!r}.")
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs Ray. Install mafqi with its ray extra: pip install '.[ray]'.")
    try:  # Ray itself would retry for minutes
        with socket.create_connection((match[1], int(match[2])), timeout=10) as probe:
            is_loopback = ipaddress.ip_address(probe.getpeername()[0]).is_loopback
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"Cannot connect to {address} ({cause}). Start the cluster first.") from None
    # Ray reads these on import. Under `uv run`, it would upload the whole working directory.
    variables = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    if is_loopback:  # or else Ray replaces the address with the network interface's
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with _set_default_variables(variables):
        import ray
    if ray.is_initialized():
        raise InputError("This process is already connected to Ray. Call ray.shutdown() before the sweep.")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise InputError(f"Cannot join the Ray cluster at {address}: {_explain_error(error)}") from None
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray installs its own
    try:
        yield
    finally:
        ray.shutdown()


def _explain_error(error: BaseException) -> str:
    """Ray wraps most causes in a generic ConnectionError, so this describes the innermost one."""
    while error.__cause__:
        error = error.__cause__
    cause = " ".join(str(error).split()).rstrip(".")
    if "authentication" in cause.lower():  # Ray's message includes the remedy
        return cause
    if "Version mismatch" in cause:
        return f"{cause}. Install the same Ray and Python versions here and on the nodes."
    if "working_dir" in cause or "package" in cause.lower():  # the caller imported Ray before the sweep did
        return f"{cause}. Under `uv run`, set RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 to prevent this upload."
    return f"{cause}. Run the sweep on one of the cluster's nodes."


@contextlib.contextmanager
def _set_default_variables(variables: dict[str, str]) -> Iterator[None]:
    missing = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(missing)
    try:
        yield
    finally:
        for name in missing:
            del os.environ[name]
