"""Image spaces, and the downscaling of large images before they are stored."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from PIL import Image

from mafqi.envs.game import Array

MAX_INPUT_SIDE = 48  # the convolutional network averages larger images down to this
_MIN_IMAGE_SIDE, _MAX_STORED_SIDE = 16, 128


def is_image(space: Space[Any]) -> bool:
    """Whether `space` is a large grid with channels, or a large grid of bytes."""
    if not isinstance(space, spaces.Box):
        return False
    is_grid = len(space.shape) == 3 or (len(space.shape) == 2 and space.dtype == np.uint8)
    return is_grid and sorted(space.shape)[-2] >= _MIN_IMAGE_SIDE


class DownscaledImage(spaces.Box):
    """The block means of byte images of `source_shape`, whose last axis is the channel."""

    def __init__(self, source_shape: tuple[int, ...]) -> None:
        self.source_shape = source_shape
        self.factors = [math.ceil(side / MAX_INPUT_SIDE) for side in source_shape[:2]]
        sides = [math.ceil(side / factor) for side, factor in zip(source_shape, self.factors, strict=False)]
        super().__init__(0, 255, (*sides, *source_shape[2:]), np.uint8)

    def downscale(self, value: Any) -> Array:
        image = np.asarray(value).astype(np.uint8, copy=False).reshape(*self.source_shape[:2], -1)
        channels = [
            Image.fromarray(channel).reduce((self.factors[1], self.factors[0]))
            for channel in image.transpose(2, 0, 1)
        ]
        return np.stack([np.asarray(channel) for channel in channels], -1)


def downscale_space(space: Any) -> Any:
    """`space` with each very large byte image replaced by its `DownscaledImage`."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, downscale_space(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(downscale_space, space))
    is_large = is_image(space) and space.dtype == np.uint8 and max(space.shape) > _MAX_STORED_SIDE
    return DownscaledImage(space.shape) if is_large and min(space.shape[:2]) >= _MIN_IMAGE_SIDE else space
