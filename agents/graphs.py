"""CUDA graphs. Small networks leave a GPU idle between kernels, and a graph launches all of them at once."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mafqi.agents.data.batch import list_tensors, map_tensors

_WARM_UP_CALLS = 3  # libraries and optimizers create their state in the first calls


class GraphedFunction[T]:
    """Calls `function`, which computes with `module`. On a GPU, repeated calls replay a CUDA graph.

    The arguments and the result are tensors, in tuples and dicts. An argument that is the same tensor
    as in the previous call must have the same contents. A graph repeats kernels and no Python, so it is
    captured again when a shape or an attribute of `module` changes.
    """

    def __init__(self, function: Callable[..., T], module: nn.Module, name: str) -> None:
        self._function, self._module, self._name = function, module, name
        # Graphs are warmed up and captured on a stream of their own. None disables them.
        self._stream = torch.cuda.Stream() if any(x.is_cuda for x in module.buffers()) else None
        self._signature: object = None
        self._result: T
        self._inputs: list[Tensor] = []  # the static tensors that the graph reads
        self._previous: list[Tensor] = []  # the arguments last written to them
        self._call_count = 0  # with this signature
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arguments: Any) -> T:
        if self._stream is None:
            return self._function(*arguments)
        tensors = list_tensors(arguments)
        signature = ([(x.shape, x.dtype) for x in tensors], _read_attributes(self._module))
        if signature != self._signature:
            self._signature, self._call_count, self.graph = signature, 0, None
        self._call_count += 1
        if self.graph is None:
            with _switch_stream(self._stream):
                if self._call_count <= _WARM_UP_CALLS:
                    return self._warm_up(arguments)
                self._capture(arguments)
        if self.graph is None:
            return self._function(*arguments)
        for static, tensor, previous in zip(self._inputs, tensors, self._previous, strict=True):
            if tensor is not previous:
                static.copy_(tensor)
        self._previous = tensors
        self.graph.replay()
        return map_tensors(torch.clone, self._result)

    def _warm_up(self, arguments: tuple[Any, ...]) -> T:
        """An ordinary call. The last one also checks for what would break a capture, or be lost in it."""
        if self._call_count < _WARM_UP_CALLS:
            return self._function(*arguments)
        attributes, mode = set(_read_attributes(self._module)), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self._function(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        if waits := [w for w in caught if "called a synchronizing" in str(w.message)]:
            self._disable(f"{waits[0].filename}:{waits[0].lineno} waits for the GPU")
        elif changes := set(_read_attributes(self._module)) - attributes:
            self._disable(f"each call changes the attribute {min(name for name, _ in changes)}")
        return result

    def _capture(self, arguments: tuple[Any, ...]) -> None:
        static_arguments = map_tensors(torch.clone, arguments)
        self._inputs, self._previous = list_tensors(static_arguments), list_tensors(arguments)
        graph = torch.cuda.CUDAGraph()
        try:
            # Thread-local, because an env's library, such as JAX, may use the GPU from its own threads.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._result = self._function(*static_arguments)
            self.graph = graph
        except RuntimeError as error:
            self._disable(str(error.__context__ or error).partition("\n")[0])

    def _disable(self, cause: str) -> None:
        self._stream = None
        warnings.warn(f"No CUDA graph is used for {self._name}, which is slower: {cause}", stacklevel=1)


@contextlib.contextmanager
def _switch_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work in `stream`, in order with the work before and after."""
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def _read_attributes(module: nn.Module) -> list[tuple[str, Hashable]]:
    """The Python values that a graph would hold constant: numbers, and the address of each tensor."""
    attributes: list[tuple[str, Hashable]] = [
        (name, x.data_ptr()) for name, x in (*module.named_parameters(), *module.named_buffers())
    ]
    for child in module.modules():
        for name, value in vars(child).items():
            if isinstance(value, (int, float, Tensor)):
                attributes.append((name, value.data_ptr() if isinstance(value, Tensor) else value))
    return attributes
