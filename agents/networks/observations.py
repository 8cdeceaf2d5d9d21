"""Flattened observations in the shapes of their spaces, as networks receive them."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from mafqi.agents.adapters.images import is_image
from mafqi.agents.adapters.spaces import iterate_leaves

Observations = Any  # a tensor, or nested dicts and tuples of tensors


def get_network_space(space: Space[Any]) -> Space[Any]:
    """`space` with each Discrete and MultiDiscrete part replaced by the Box of its one-hot encoding."""
    match space:
        case spaces.Dict():
            return spaces.Dict([(key, get_network_space(part)) for key, part in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(map(get_network_space, space))
        case spaces.Box() | spaces.MultiBinary():
            return space
    return spaces.Box(0, 1, (spaces.flatdim(space),))


def iterate_tensors(observations: Observations) -> Iterator[Tensor]:
    """The parts of `observations`, in the order in which they are flattened."""
    if isinstance(observations, Tensor):
        yield observations
    else:
        for part in observations.values() if isinstance(observations, dict) else observations:
            yield from iterate_tensors(part)


def unflatten_observations(features: Tensor, space: Space[Any]) -> Observations:
    """From (..., feature) to (..., *shape) for each part of a network's `space`."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        shape = space.shape or ()
        return features if len(shape) == 1 else features.reshape(*features.shape[:-1], *shape)
    parts = list(space.values() if isinstance(space, spaces.Dict) else space)
    chunks = features.split([spaces.flatdim(part) for part in parts], -1)
    values = [unflatten_observations(x.contiguous(), part) for x, part in zip(chunks, parts, strict=True)]
    return dict(zip(space.keys(), values, strict=True)) if isinstance(space, spaces.Dict) else tuple(values)


def flatten_observations(observations: Observations, batch_dims: int = 1) -> Tensor:
    """The inverse of `unflatten_observations`."""
    if isinstance(observations, Tensor) and observations.dim() == batch_dims + 1:
        return observations
    parts = [
        x.reshape(*x.shape[:batch_dims], math.prod(x.shape[batch_dims:]))
        for x in iterate_tensors(observations)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def has_image(space: Space[Any] | None) -> bool:
    return space is not None and any(map(is_image, iterate_leaves(space)))
