"""Gymnasium spaces: conversion from other libraries, JSON serialization, and checked flattening."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mafqi.agents.adapters.images import DownscaledImage
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

# What NumPy and containers raise for a value of the wrong type, shape or range.
MISMATCH_ERRORS = (ValueError, TypeError, LookupError, OverflowError)
_FLOAT32_MAX_INTEGER = 2**24


def format_one_line(value: object) -> str:
    return f"no key {value}" if isinstance(value, KeyError) else " ".join(str(value).split())


def get_subspaces(space: Space[Any]) -> dict[Any, Space[Any]] | None:
    """The children of a Dict by key, or of a Tuple by index. None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def iterate_leaves(space: Space[Any]) -> Iterator[Any]:
    if (subspaces := get_subspaces(space)) is None:
        yield space
    else:
        for subspace in subspaces.values():
            yield from iterate_leaves(subspace)


def convert_space(space: Any) -> Any:
    """The Gymnasium equivalent of a `gym` or JaxMARL space. Any other value is returned unchanged."""
    class_names = {base.__name__ for base in type(space).__mro__}
    if "Dict" in class_names and hasattr(space, "spaces"):
        return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    if "Tuple" in class_names and hasattr(space, "spaces"):
        return spaces.Tuple([convert_space(part) for part in space.spaces])
    if isinstance(space, Space):
        return space
    if "Box" in class_names:
        shape = tuple(int(size) for size in np.ravel(space.shape))
        low, high = (np.broadcast_to(bound, shape).astype(space.dtype) for bound in (space.low, space.high))
        return spaces.Box(low, high, shape, np.dtype(space.dtype).type)
    if "Discrete" in class_names:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in class_names:
        return spaces.MultiDiscrete(np.array(space.nvec if hasattr(space, "nvec") else space.num_categories))
    return spaces.MultiBinary(space.n) if "MultiBinary" in class_names else space


def _get_dtype_range(dtype: Any) -> tuple[Any, Any]:
    kind = np.dtype(dtype).kind
    if kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if kind == "b" else (-np.inf, np.inf)


def make_unbounded_box(shape: tuple[int, ...], dtype: Any) -> spaces.Box:
    return spaces.Box(*_get_dtype_range(dtype), shape, np.dtype(dtype).type)


def _serialize_bound(bound: Array) -> Any:
    """One value if all are equal, else a flat list. JSON has no infinity, so that is a string."""
    is_uniform = (bound == bound.ravel()[:1]).all()
    values = [x if np.isfinite(x) else str(x) for x in bound.ravel()[: 1 if is_uniform else None].tolist()]
    return values[0] if len(values) == 1 else values


def serialize_space(space: Space[Any], *, layout_only: bool = False) -> dict[str, Any]:
    """`space` as JSON values. With `layout_only`, spaces that flatten alike give equal results."""
    match space:
        case DownscaledImage():
            return {"type": "DownscaledImage", "shape": list(space.source_shape)}
        case spaces.Box() | spaces.MultiBinary() if layout_only:
            return {"type": "Box", "shape": list(space.shape)}
        case spaces.Box():
            bounds = {"low": _serialize_bound(space.low), "high": _serialize_bound(space.high)}
            return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), **bounds}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "shape": list(space.shape)}
        case spaces.Discrete():
            return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            ranges = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", **ranges, "dtype": str(space.dtype)}
        case spaces.Tuple():
            parts = [serialize_space(part, layout_only=layout_only) for part in space]
            return {"type": "Tuple", "parts": parts}
        case spaces.Dict():
            if not all(type(key) in (str, int) for key in space):
                raise InputError(f"the Dict keys {list(space)} cannot be saved. Use str or int keys.")
            parts = [serialize_space(part, layout_only=layout_only) for part in space.values()]
            return {"type": "Dict", "keys": list(space.keys()), "parts": parts}
    raise InputError(
        f"{format_one_line(space)} is not supported. "
        "Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple from gymnasium.spaces."
    )


def deserialize_space(data: dict[str, Any]) -> Space[Any]:
    match data["type"]:
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (
                np.resize(np.array(data.get(key, default), object).astype(dtype), shape)
                for key, default in zip(("low", "high"), _get_dtype_range(dtype), strict=True)
            )
            return spaces.Box(low, high, shape, dtype.type)
        case "DownscaledImage":
            return DownscaledImage(tuple(data["shape"]))
        case "MultiBinary":
            return spaces.MultiBinary(data["shape"][0] if len(data["shape"]) == 1 else data["shape"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "Tuple":
            return spaces.Tuple([deserialize_space(part) for part in data["parts"]])
        case "Dict":
            return spaces.Dict(list(zip(data["keys"], map(deserialize_space, data["parts"]), strict=True)))
    raise ValueError(f"unknown space type {data['type']!r}")


def select_storage_dtype(space_list: list[Space[Any]]) -> str:
    """The smallest of int8, uint8, float32 and float64 that holds the flattened values of all the spaces."""
    boxes = [leaf for space in space_list for leaf in iterate_leaves(space) if isinstance(leaf, spaces.Box)]
    # Envs often exceed a Box's bounds, so only a one-byte dtype is stored in one byte.
    if all(box.low.itemsize == 1 for box in boxes):
        has_unsigned = any(box.dtype == np.uint8 for box in boxes)
        if not has_unsigned:
            return "int8"
        return "uint8" if all((box.low >= 0).all() for box in boxes) else "float32"
    return "float64" if any(map(_needs_float64, boxes)) else "float32"


def _needs_float64(box: spaces.Box) -> bool:
    if box.low.dtype.kind == "f":
        return box.low.itemsize > 4
    return max(-int(box.low.min(initial=0)), int(box.high.max(initial=0))) > _FLOAT32_MAX_INTEGER


def write_flattened(space: Any, value: Any, output: Array, offset: int = 0) -> int:
    """Write `value` into the zeroed `output` in the order of `gymnasium.spaces.flatten`; return the end.

    Unlike that function, it raises one of MISMATCH_ERRORS for a value that it would corrupt.
    """
    if isinstance(space, DownscaledImage):
        value = space.downscale(value)
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        array = np.asarray(value).reshape(space.shape).ravel()
        if array.dtype.kind not in "biuf":
            raise TypeError(f"its dtype is {array.dtype}")
        if isinstance(space, spaces.MultiBinary) and (array.astype(bool) != array).any():
            raise ValueError(f"it contains {array[array.astype(bool) != array][0]}")
        target = output[offset : offset + array.size]
        target[:] = array
        if target.itemsize == 1 and array.dtype != target.dtype and (target != array).any():
            raise ValueError(f"it contains {array[target != array][0]}, which is not {target.dtype}")
        return offset + array.size
    if isinstance(space, spaces.Discrete):
        index = np.asarray(value).item() - int(space.start)
        if not (0 <= index < space.n and index == int(index)):
            raise ValueError(f"it contains {value}")
        output[offset + int(index)] = 1
        return offset + int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        sizes = space.nvec.ravel().astype(np.int64)
        indices = np.asarray(value, float).reshape(sizes.shape) - space.start.ravel()
        if not ((indices >= 0) & (indices < sizes) & (indices == indices.round())).all():
            raise ValueError(f"it contains {value}")
        ends = offset + sizes.cumsum()
        output[ends - sizes + indices.astype(np.int64)] = 1
        return offset + int(sizes.sum())
    if isinstance(space, spaces.Tuple) and len(value) != len(space):
        raise ValueError(f"it has {len(value)} entries")
    for key, subspace in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
        offset = write_flattened(subspace, value[key], output, offset)
    return offset


def concatenate_numbers(value: Any) -> Array:
    """All the numbers in nested dicts, tuples and lists, for a value that has no space."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, tuple | list) and value and not all(isinstance(x, int | float) for x in value):
        return np.concatenate([concatenate_numbers(part) for part in value])
    return np.ravel(value)
