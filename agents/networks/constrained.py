"""The function classes of the paper's theorems, with their constraints enforced after every gradient step.

The paper gives each action a network of its own. Here an agent's actions share their hidden layers, so each
action's network is part of the agent's, and obeys the same limits.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.networks.mlp import InputLayer, make_layers
from mafqi.agents.networks.observations import Observations, flatten_observations
from mafqi.envs.errors import InputError

_INWARD_PERIOD = 16  # one first-layer unit in this many is active at the center of the unit cube
_NORM_MARGIN = 1 - 2e-6  # keeps a path norm under its limit, however the sum is rounded
_MAX_PRUNING_RATIO = 1.5  # a sparse network starts from a dense one with at most this many times its weights


class _ReluNetwork(nn.Module):
    """ReLU layers with no output bias. The constraints hold in the env's own units."""

    standardize = can_share = False

    def __init__(self, sizes: Sequence[int], has_dynamic_agents: bool, input_weight_norm: float) -> None:
        super().__init__()
        self.input_layer = InputLayer(sizes[0], sizes[1], 1, has_dynamic_agents)
        self.layers = make_layers(sizes[1:-1])
        self.head = nn.Linear(sizes[-2], sizes[-1], bias=False)
        with torch.no_grad():
            _initialize_input_layer(self.input_layer.linear, input_weight_norm)
            self.head.weight[1:] = self.head.weight[:1]  # or the first targets would maximize over noise

    def forward(self, observations: Observations, agent_index: Tensor, is_present: Tensor) -> Tensor:
        hidden = self.input_layer(flatten_observations(observations), agent_index, is_present)
        utilities: Tensor = self.head(self.layers(hidden).relu())
        return utilities


def _initialize_input_layer(layer: nn.Linear, weight_norm: float) -> None:
    """Inputs are not standardized, so make every unit's ReLU threshold pass through the unit cube.

    Most units are inactive at its center: their outputs then overlap little, and Adam fits them sooner.
    """
    weight, bias = layer.weight, layer.bias
    weight.copy_(weight_norm * nn.functional.normalize(weight.normal_(), dim=1))
    bias.copy_(-(weight * torch.rand(weight.shape)).sum(1))
    sign = torch.where(weight.sum(1) / 2 + bias > 0, -1.0, 1.0)
    sign[::_INWARD_PERIOD] *= -1
    weight.mul_(sign[:, None])
    bias.mul_(sign)


class Sparse(_ReluNetwork):
    """Definition 4.3: at most `sparsity` non-zero weights in [-1, 1], and outputs within `utility_bound`."""

    def __init__(
        self,
        observation_space: Space[Any],
        n_actions: int,
        *,
        has_dynamic_agents: bool,
        hidden_sizes: Sequence[int],
        sparsity: int,
        utility_bound: float,
    ) -> None:
        if not math.isfinite(utility_bound):
            raise InputError(
                "--network sparse needs a game with a reward_bound. Use mlp or two-layer in this env."
            )
        input_size, widths = spaces.flatdim(observation_space), list(hidden_sizes)
        super().__init__([input_size, *widths, n_actions], has_dynamic_agents, input_weight_norm=1.0)
        self.sparsity, self.utility_bound = sparsity, utility_bound
        # Pruning a much larger network at once would cut every path, and no gradient could restore one.
        while (
            max(widths) > 1
            and _count_weights([input_size, *widths, n_actions]) > _MAX_PRUNING_RATIO * sparsity
        ):
            widths[widths.index(max(widths))] -= 1
        linear_layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        with torch.no_grad():
            for (layer, next_layer), width in zip(pairwise(linear_layers), widths, strict=True):
                layer.weight[width:], layer.bias[width:], next_layer.weight[:, width:] = 0, 0, 0
                next_layer.weight.mul_(
                    (6 * next_layer.in_features / width) ** 0.5
                )  # He's scale, for the kept units
        self.project_weights()

    def forward(self, observations: Observations, agent_index: Tensor, is_present: Tensor) -> Tensor:
        return (
            super()
            .forward(observations, agent_index, is_present)
            .clamp(-self.utility_bound, self.utility_bound)
        )

    @torch.no_grad()
    def project_weights(self) -> None:
        """Keep the largest weights, clipped: the nearest point of the class."""
        parameters = list(self.parameters())
        weights = nn.utils.parameters_to_vector(parameters)
        largest = weights.abs().topk(min(self.sparsity, len(weights)), sorted=False).indices
        kept = torch.zeros_like(weights).scatter_(0, largest, weights[largest].clamp_(-1, 1))
        for parameter, values in zip(parameters, kept.split([p.numel() for p in parameters]), strict=True):
            parameter.copy_(values.view_as(parameter))

    def compute_metrics(self) -> dict[str, float]:
        return {"nonzero_weights": float(sum(int(p.count_nonzero()) for p in self.parameters()))}


def _count_weights(sizes: Sequence[int]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))


class TwoLayer(_ReluNetwork):
    """Section 5: one hidden layer, with each action's path norm at most `path_norm`."""

    default_hidden_sizes = (256,)

    def __init__(
        self,
        observation_space: Space[Any],
        n_actions: int,
        *,
        has_dynamic_agents: bool,
        hidden_sizes: Sequence[int],
        path_norm: float,
    ) -> None:
        if len(hidden_sizes) != 1:
            raise InputError("--network two-layer has one hidden layer. Give --hidden-sizes one width.")
        sizes = [spaces.flatdim(observation_space), *hidden_sizes, n_actions]
        super().__init__(sizes, has_dynamic_agents, input_weight_norm=2.2)
        self.path_norm = path_norm
        self.project_weights()

    @torch.no_grad()
    def project_weights(self) -> None:
        """Shrink the output weights by a soft threshold, which spares the large ones, then scale the rest."""
        weight, norms, limit = self.head.weight, self._compute_unit_norms(), _NORM_MARGIN * self.path_norm
        excess = (weight.abs() @ norms - limit).clamp_(min=0)
        threshold = excess[:, None] * norms / norms.square().sum()
        weight -= weight.clamp(-threshold, threshold)
        weight *= (limit / (weight.abs() @ norms)).clamp_(max=1)[:, None]

    @torch.no_grad()
    def compute_metrics(self) -> dict[str, float]:
        return {"path_norm": float((self.head.weight.abs() @ self._compute_unit_norms()).max())}

    def _compute_unit_norms(self) -> Tensor:
        """||b||_1 + |c| of each hidden unit."""
        layer = self.input_layer.linear
        return layer.weight.abs().sum(1) + layer.bias.abs()
