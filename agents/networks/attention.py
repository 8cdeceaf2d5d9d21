"""The network for observations that are a set of rows, such as one row for each nearby entity."""

from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from mafqi.agents.networks.cnn import EncodedMLP, PartEncoder
from mafqi.envs.errors import InputError


class SetEncoder(nn.Module):
    """Self-attention over (batch, row, feature), then pooling. The order of the rows does not matter."""

    def __init__(self, feature_size: int, width: int, heads: int) -> None:
        super().__init__()
        self.embedding = nn.Sequential(nn.Linear(feature_size, width), nn.ReLU(), nn.Linear(width, width))
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.output_size = 2 * width

    def forward(self, rows: Tensor) -> Tensor:
        embedded = self.embedding(rows)
        attended = (embedded + self.attention(embedded, embedded, embedded, need_weights=False)[0]).relu()
        return torch.cat([attended.mean(1), attended.amax(1)], 1)


class Attention(EncodedMLP):
    """Attention over each part of the observation that has axes (row, feature), then an MLP."""

    pool_rows = True  # all rows are standardized alike

    def __init__(
        self, observation_space: Space[Any], n_actions: int, width: int = 32, heads: int = 2, **mlp_args: Any
    ) -> None:
        if width % heads:
            raise InputError(f"The attention network's width={width} must be a multiple of heads={heads}.")
        encoder = PartEncoder(observation_space, (2,), lambda shape: SetEncoder(shape[1], width, heads))
        if not encoder.encoders:
            raise InputError(
                "--network attention needs an observation, or a part of one, with axes (row, feature). "
                "Reshape it, or use --network mlp."
            )
        super().__init__(encoder, n_actions, **mlp_args)
