"""The network for images."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.adapters.images import MAX_INPUT_SIDE
from mafqi.agents.adapters.spaces import iterate_leaves
from mafqi.agents.networks.mlp import MLP
from mafqi.agents.networks.observations import Observations, flatten_observations, iterate_tensors

_MAX_OUTPUT_SIDE = 6


class ImageEncoder(nn.Module):
    """Strided convolutions from (batch, *shape) to (batch, output_size). The shorter end axis is channels."""

    def __init__(self, shape: tuple[int, ...], channels: int = 16) -> None:
        super().__init__()
        self.shape = shape if len(shape) == 3 else (*shape, 1)
        self.is_channels_last = self.shape[2] <= self.shape[0]
        input_channels, *sides = (self.shape[2], *self.shape[:2]) if self.is_channels_last else self.shape
        pooling = [math.ceil(side / MAX_INPUT_SIDE) for side in sides]
        sides = [side // factor for side, factor in zip(sides, pooling, strict=True)]
        # Convolutions dominate the cost, so a large image is averaged down first.
        self.layers = nn.Sequential(
            nn.AvgPool2d((pooling[0], pooling[1])) if max(pooling) > 1 else nn.Identity()
        )
        while len(self.layers) == 1 or max(sides) > _MAX_OUTPUT_SIDE:
            stride = 2 if max(sides) > _MAX_OUTPUT_SIDE else 1
            convolution = nn.Conv2d(input_channels, channels, 3, stride, padding=1)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            self.layers.extend([convolution, nn.ReLU()])
            input_channels, sides = channels, [math.ceil(side / stride) for side in sides]
        self.output_size = channels * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        images = images.reshape(-1, *self.shape)
        features: Tensor = self.layers(images.movedim(3, 1) if self.is_channels_last else images)
        return features.flatten(1)


class PartEncoder(nn.Module):
    """Encodes the parts of an observation that have `dimensions` axes, and flattens the others."""

    def __init__(
        self,
        space: Space[Any],
        dimensions: tuple[int, ...],
        make_encoder: Callable[[tuple[int, ...]], nn.Module],
    ) -> None:
        super().__init__()
        shapes = [leaf.shape for leaf in iterate_leaves(space)]
        encoders: dict[str, Any] = {
            str(index): make_encoder(shape) for index, shape in enumerate(shapes) if len(shape) in dimensions
        }
        self.encoders = nn.ModuleDict(encoders)
        self.output_size = sum(
            encoders[str(index)].output_size if str(index) in encoders else math.prod(shape)
            for index, shape in enumerate(shapes)
        )

    def forward(self, observations: Observations) -> Tensor:
        parts = [
            self.encoders[str(index)](part) if str(index) in self.encoders else flatten_observations(part)
            for index, part in enumerate(iterate_tensors(observations))
        ]
        return torch.cat(parts, 1)


class EncodedMLP(MLP):
    """An MLP on the output of `encoder`."""

    def __init__(self, encoder: PartEncoder, n_actions: int, /, **mlp_args: Any) -> None:
        super().__init__(spaces.Box(-np.inf, np.inf, (encoder.output_size,)), n_actions, **mlp_args)
        self.encoder = encoder

    def forward(self, observations: Observations, agent_index: Tensor, is_present: Tensor) -> Tensor:
        return super().forward(self.encoder(observations), agent_index, is_present)


class CNN(EncodedMLP):
    """Convolutions on each part of the observation that has two or three axes, then an MLP."""

    def __init__(
        self, observation_space: Space[Any], n_actions: int, channels: int = 16, **mlp_args: Any
    ) -> None:
        encoder = PartEncoder(observation_space, (2, 3), lambda shape: ImageEncoder(shape, channels))
        super().__init__(encoder, n_actions, **mlp_args)
