"""Running statistics that make learning independent of the units of observations and rewards."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.adapters.images import is_image
from mafqi.agents.adapters.spaces import iterate_leaves

_MAX_RANGE_IN_STDS = 8  # a rare feature has a tiny deviation, and must not dominate the others
_OUTLIER_DISTANCE = 20  # in units of the typical distance from the median
_UPDATE_ROWS, _QUANTILE_ROWS = 1024, 128


class RunningMoments(nn.Module):
    """The mean, deviation and range of each element of `shape`, in float64."""

    count: Tensor
    mean: Tensor
    squared_error: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        starts = {"count": 0.0, "mean": 0.0, "squared_error": 0.0, "low": torch.inf, "high": -torch.inf}
        for name, start in starts.items():
            self.register_buffer(name, torch.full(shape, start, dtype=torch.float64))

    def update(self, rows: Tensor, mask: Tensor) -> None:
        """Include the elements of `rows`, with axes (row, *shape), for which `mask` is true."""
        self.low.copy_(self.low.minimum(torch.where(mask, rows, torch.inf).amin(0)))
        self.high.copy_(self.high.maximum(torch.where(mask, rows, -torch.inf).amax(0)))
        # Deviations are taken from the rows' own mean, or a large offset would cancel their digits.
        count = mask.sum(0)
        shift = torch.where(mask, rows - self.mean, 0).sum(0) / count.clamp(min=1)
        weight = count / (self.count + count).clamp(min=1)
        self.squared_error += torch.where(mask, rows - self.mean - shift, 0).square().sum(0)
        self.squared_error += shift.square() * self.count * weight
        self.mean += shift * weight
        self.count += count

    def compute_std(self) -> Tensor:
        """The standard deviation, but at least a fixed fraction of the range. It is 0 for a constant."""
        std = (self.squared_error / self.count.clamp(min=1)).clamp(min=0).sqrt()
        span = self.high - self.low
        return torch.where(span > 1e-30, std.maximum(span / _MAX_RANGE_IN_STDS), 0)


def find_inliers(rows: Tensor, mask: Tensor) -> Tensor:
    """`mask` without the elements of `rows` that are far from the others of their column.

    Distances are taken between distinct values, so a sentinel is an outlier however often it occurs,
    while a feature that is usually 0 keeps its other values.
    """
    stride = -(-len(rows) // _QUANTILE_ROWS)
    ordered = torch.where(mask[::stride], rows[::stride], torch.nan).movedim(0, -1).sort().values
    ordered[..., 1:].masked_fill_(ordered[..., 1:] == ordered[..., :-1], torch.nan)
    median = ordered.nanmedian(-1).values
    distances = (ordered - median[..., None]).abs()
    typical_distance = distances.masked_fill_(distances == 0, torch.nan).nanquantile(
        0.9, -1, interpolation="lower"
    )
    return mask & ~((rows - median).abs() > _OUTLIER_DISTANCE * typical_distance)  # NaN excludes nothing


class InputNormalizer(nn.Module):
    """Standardizes (..., owner, feature) with separate statistics for each owner, then clips.

    `owner_spaces` describe the owners' features. An image with bounds is scaled to [0, 1] instead, since
    statistics per pixel would make a pattern look different at each position. With `pool_rows`, the rows of
    each (row, feature) part share their statistics, for the same reason.
    """

    center: Tensor
    gain: Tensor
    is_adaptive: Tensor

    def __init__(
        self, owner_spaces: Sequence[Space[Any]], size: int, clip: float, pool_rows: bool = False
    ) -> None:
        super().__init__()
        shape, self.clip = (len(owner_spaces), size), clip
        self.moments = RunningMoments(*shape)
        self.register_buffer("center", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("gain", torch.ones(shape))
        self.register_buffer("is_adaptive", torch.ones(shape, dtype=torch.bool))
        self._pooled_parts: list[tuple[int, slice, int]] = []  # owner, features and row count
        for owner, space in enumerate(owner_spaces):
            end = 0
            for leaf in iterate_leaves(space):
                start, end = end, end + spaces.flatdim(leaf)
                if pool_rows and len(leaf.shape) == 2:
                    self._pooled_parts.append((owner, slice(start, end), leaf.shape[0]))
                elif is_image(leaf) and leaf.is_bounded():
                    low, high = float(leaf.low.min()), float(leaf.high.max())
                    self.center[owner, start:end], self.gain[owner, start:end] = low, 1 / ((high - low) or 1)
                    self.is_adaptive[owner, start:end] = False

    def forward(self, features: Tensor) -> Tensor:
        # In float64 if the features are, because a large offset would leave float32 no digits.
        center = self.center if features.dtype == torch.float64 else self.center.float()
        return (features - center).float().mul_(self.gain).clamp_(-self.clip, self.clip)

    def update(self, features: Tensor, mask: Tensor) -> None:
        """Include a subset of `features` (row, owner, feature), where `mask` (row, owner) is true."""
        if not self.is_adaptive.any():
            return
        stride = -(-len(features) // _UPDATE_ROWS)
        rows = features[::stride].double()
        self.moments.update(rows, find_inliers(rows, mask[::stride, :, None].expand_as(rows)))
        mean, std = self.moments.mean.clone(), self.moments.compute_std()
        for owner, part, row_count in self._pooled_parts:
            row_mean, row_std = mean[owner, part].view(row_count, -1), std[owner, part].view(row_count, -1)
            row_std[:] = (row_std.square().mean(0) + row_mean.var(0, correction=0)).sqrt()
            row_mean[:] = row_mean.mean(0)
        # A feature that is constant for each owner, such as an id, is scaled by how the owners differ.
        is_constant = (std == 0).all(0)
        span = mean.amax(0) - mean.amin(0)
        mean = torch.where(is_constant, mean.mean(0), mean)
        std = torch.where(is_constant, span * (span > 1e-9 * mean.abs()), std)
        self.center.copy_(torch.where(self.is_adaptive, mean, self.center))
        self.gain.copy_(torch.where(self.is_adaptive, torch.where(std > 0, 1 / std, 0), self.gain))


class ValueNormalizer(nn.Module):
    """value = shift + scale * output. With an initial `scale` of 0, the first targets are the rewards.

    A rare reward or target that lies `outlier_threshold` times the usual range outside it is left out.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, scale: float = 0.0, outlier_threshold: float = torch.inf) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(()))
        self.register_buffer("scale", torch.tensor(scale))
        self.moments, self.outlier_threshold = RunningMoments(), outlier_threshold
        self.has_outliers = False  # whether the last update had one so large that the loss weighs it linearly

    def denormalize(self, output: Tensor) -> Tensor:
        """A network's output, of about unit size, as a value in the env's units."""
        return torch.addcmul(self.shift, self.scale, output)

    def update(self, targets: Tensor, reward: Tensor, discount: Tensor, rate: float) -> None:
        """Move the shift to the targets' mean at `rate`, so that gradient steps need not learn it.

        The scale is the deviation of a discounted sum of the rewards, and of the value lost at termination.
        The targets' own deviation feeds back into the next targets, so it serves only as a floor.
        """
        targets, is_usual = targets.flatten().double(), self._find_inliers(reward)
        target_std, mean = torch.std_mean(targets[self._find_inliers(targets)], correction=0)
        self.moments.update(reward + (discount - discount.max()) * mean.expand_as(reward), is_usual)
        horizon = 1 / (1 - discount.square().mean()).clamp(min=1e-4)
        floor = (target_std / _MAX_RANGE_IN_STDS).maximum(1e-3 * mean.abs()).clamp(min=1e-20)
        rate = rate if self.scale > 0 else 1.0
        self.shift.lerp_(mean.float(), rate)
        self.scale.lerp_((self.moments.compute_std() * horizon.sqrt()).maximum(floor).float(), rate)
        is_large = (reward - reward.median()).abs() > self.outlier_threshold * self.scale
        self.has_outliers = bool((is_large & ~is_usual).any())

    def _find_inliers(self, values: Tensor) -> Tensor:
        subset = values[:: -(-len(values) // _UPDATE_ROWS)]
        low, high = subset.quantile(subset.new_tensor([0.02, 0.98]), interpolation="nearest")
        margin = self.outlier_threshold * (high - low)
        is_outlier: Tensor = (low != high) & ((values < low - margin) | (values > high + margin))
        return ~is_outlier
