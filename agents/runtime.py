"""Torch's global settings, changed for the length of a block and then restored."""

import contextlib
from collections.abc import Iterator

import torch
from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def seed_global_rng(seed: int) -> Iterator[None]:
    """Seed the CPU's global generator inside fork_rng, for torch.nn layers, which take no generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextlib.contextmanager
def use_float32() -> Iterator[None]:
    """New tensors are float32 and can be trained, whatever the caller's default dtype and inference mode."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        torch.set_default_dtype(previous)


@contextlib.contextmanager
def configure_torch(threads: int) -> Iterator[None]:
    """Use float32 and `threads` threads. NumPy's BLAS gets one thread, since two pools would compete."""
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    # Freeing one large block makes glibc keep smaller ones, which each update would otherwise map anew.
    torch.empty(31 << 20, dtype=torch.uint8)
    try:
        with use_float32(), threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(previous)
