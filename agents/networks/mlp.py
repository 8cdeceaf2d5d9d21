"""The default network."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.networks.observations import Observations, flatten_observations


class InputLayer(nn.Module):
    """A linear layer that can tell apart the agents that share it, and an absent agent from a present one."""

    def __init__(self, input_size: int, output_size: int, n_agents: int, has_dynamic_agents: bool) -> None:
        super().__init__()
        self.has_dynamic_agents = has_dynamic_agents
        self.linear = nn.Linear(input_size + has_dynamic_agents, output_size)
        # Equivalent to a one-hot agent id among the inputs, whose cost would grow with the team's size.
        self.agent_bias = nn.Parameter(torch.zeros(n_agents, output_size)) if n_agents > 1 else None

    def forward(self, features: Tensor, agent_index: Tensor, is_present: Tensor) -> Tensor:
        """`features` has axes (batch, feature) or (batch, time, feature)."""
        if self.has_dynamic_agents:
            features = torch.cat([features, is_present.unsqueeze(-1)], -1)
        output: Tensor = self.linear(features)
        if self.agent_bias is None:
            return output
        bias = self.agent_bias.index_select(0, agent_index)
        return output + (bias if output.dim() == 2 else bias[:, None])


def make_layers(sizes: Sequence[int], layer_norm: bool = False) -> nn.Sequential:
    """An activation and a linear layer for each consecutive pair of `sizes`."""
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise(sizes):
        if layer_norm:
            layers.append(nn.RMSNorm(input_size, eps=1e-5, elementwise_affine=False))
        layers += [nn.ReLU(inplace=not layer_norm), nn.Linear(input_size, output_size)]
    return nn.Sequential(*layers)


class MLP(nn.Module):
    """ReLU layers on the flattened observation."""

    def __init__(
        self,
        observation_space: Space[Any],
        n_actions: int,
        *,
        n_agents: int,
        has_dynamic_agents: bool,
        hidden_sizes: Sequence[int],
        layer_norm: bool,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        self.standardize = standardize
        input_size = spaces.flatdim(observation_space)
        self.input_layer = InputLayer(input_size, hidden_sizes[0], n_agents, has_dynamic_agents)
        self.layers = make_layers([*hidden_sizes, n_actions], layer_norm)

    def forward(self, observations: Observations, agent_index: Tensor, is_present: Tensor) -> Tensor:
        hidden = self.input_layer(flatten_observations(observations), agent_index, is_present)
        utilities: Tensor = self.layers(hidden)
        return utilities
