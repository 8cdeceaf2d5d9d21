"""A network of your own.

python train.py --env decomp-v0 --network examples/my_network.py:MyNetwork --network-arg width=32
"""

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn


class MyNetwork(nn.Module):
    """An MLP on the observation and on sines and cosines of it."""

    def __init__(self, observation_space: Box, n_actions: int, width: int = 64) -> None:
        super().__init__()
        input_size = 3 * observation_space.low.size
        self.layers = nn.Sequential(
            nn.Linear(input_size, width),
            nn.SiLU(),
            nn.Linear(width, width),
            nn.SiLU(),
            nn.Linear(width, n_actions),
        )

    def forward(self, observations: Tensor) -> Tensor:
        """From one agent's standardized observations (batch, *shape) to its utilities (batch, n_actions)."""
        features = observations.flatten(1)
        utilities: Tensor = self.layers(torch.cat([features, features.sin(), features.cos()], 1))
        return utilities
