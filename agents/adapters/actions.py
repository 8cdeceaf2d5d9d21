"""Any nesting of discrete actions as one index from zero."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mafqi.agents.adapters.spaces import get_subspaces, iterate_leaves
from mafqi.envs.game import Array

DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class ActionCodec:
    """Numbers the combinations of an action space's components in row-major order."""

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.sizes = [size for leaf in iterate_leaves(space) for size in _get_sizes(leaf)]
        self.count = math.prod(self.sizes)
        self._start = int(space.start) if isinstance(space, spaces.Discrete) else None

    def decode(self, index: int) -> Any:
        if self._start is not None:
            return self._start + index
        return _build_action(self.space, iter(np.unravel_index(index, self.sizes)))

    def encode(self, action: Any) -> int:
        """Raises one of MISMATCH_ERRORS for an action outside the space."""
        return int(np.ravel_multi_index(tuple(_iterate_components(self.space, action)), self.sizes))

    def encode_mask(self, mask: Any) -> Array:
        """One flag per index, from a mask as `Space.sample` takes it, or from a flat mask."""
        return _encode_mask(self.space, self.sizes, mask)


def _get_sizes(leaf: Any) -> list[int]:
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * math.prod(leaf.shape)
    return [int(size) for size in np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)]


def _build_action(space: Any, components: Iterator[Any]) -> Any:
    if (subspaces := get_subspaces(space)) is not None:
        parts = {key: _build_action(subspace, components) for key, subspace in subspaces.items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    if isinstance(space, spaces.Discrete):
        return int(space.start + next(components))
    values = np.fromiter(components, np.int64, math.prod(space.shape)).reshape(space.shape)
    return (values + getattr(space, "start", 0)).astype(space.dtype)


def _iterate_components(space: Any, action: Any) -> Iterator[Any]:
    if (subspaces := get_subspaces(space)) is None:
        yield from np.ravel(action) - np.ravel(getattr(space, "start", 0))
    else:
        for key, subspace in subspaces.items():
            yield from _iterate_components(subspace, action[key])


def _encode_mask(space: Any, sizes: list[int], mask: Any) -> Array:
    count = math.prod(sizes)
    if mask is None:
        return np.ones(count, bool)
    if isinstance(space, spaces.Discrete):
        return np.asarray(mask, bool).reshape(count)
    parts: list[Any]
    is_flat = not isinstance(mask, Mapping) and np.isscalar(mask[0])
    if isinstance(space, spaces.MultiBinary) and np.shape(mask) == space.shape:
        parts = [[value != 1, value != 0] for value in np.ravel(mask)]  # 0 or 1 fixes a bit; 2 allows both
    elif is_flat and len(mask) == count:
        if len(sizes) > 1 and sum(sizes) == count:
            raise ValueError("a flat mask could be meant per component or per combination")
        return np.asarray(mask, bool)
    elif is_flat or (subspaces := get_subspaces(space)) is None:
        masks = np.split(np.asarray(mask), np.cumsum(sizes[:-1])) if is_flat else _iterate_masks(mask)
        parts = [np.asarray(part, bool).reshape(size) for part, size in zip(masks, sizes, strict=True)]
    elif len(mask) != len(subspaces):
        raise ValueError(f"it has {len(mask)} entries")
    else:
        parts = [ActionCodec(subspace).encode_mask(mask[key]) for key, subspace in subspaces.items()]
    return np.ravel(reduce(np.logical_and.outer, parts, np.ones((), bool)))


def _iterate_masks(mask: Any) -> Iterator[Any]:
    """The innermost sequences: a MultiDiscrete with several axes nests its components' masks."""
    if np.isscalar(mask[0]):
        yield mask
    else:
        for part in mask:
            yield from _iterate_masks(part)
