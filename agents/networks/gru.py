"""The network for agents that must remember."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.networks.mlp import InputLayer, make_layers
from mafqi.agents.networks.observations import Observations, flatten_observations


class GRU(nn.Module):
    """An MLP whose last hidden layer is a GRU. With `previous_action`, that action is an input too."""

    def __init__(
        self,
        observation_space: Space[Any],
        n_actions: int,
        *,
        n_agents: int,
        has_dynamic_agents: bool,
        hidden_sizes: Sequence[int],
        previous_action: bool = False,
        standardize: bool = True,
    ) -> None:
        super().__init__()
        *relu_sizes, self.hidden_size = hidden_sizes
        # Without ReLU layers, the input layer is linear, and as wide as the GRU's three gates.
        sizes = relu_sizes or [3 * self.hidden_size]
        self.takes_previous_action, self.standardize = previous_action, standardize
        input_size = spaces.flatdim(observation_space) + n_actions * previous_action
        self.input_layer = InputLayer(input_size, sizes[0], n_agents, has_dynamic_agents)
        self.layers = make_layers(sizes).append(nn.ReLU() if relu_sizes else nn.Identity())
        self.gru = nn.GRU(sizes[-1], self.hidden_size, batch_first=True)
        self.head = nn.Linear(self.hidden_size, n_actions)

    def forward(
        self,
        observations: Observations,
        hidden_state: Tensor,
        agent_index: Tensor,
        is_present: Tensor,
        previous_action: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        features = flatten_observations(observations, batch_dims=2)  # (batch, time, feature)
        if previous_action is not None:
            features = torch.cat([features, previous_action], -1)
        outputs, last = self.gru(
            self.layers(self.input_layer(features, agent_index, is_present)), hidden_state[None]
        )
        return self.head(outputs), last[0]
