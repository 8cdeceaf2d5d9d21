"""The wrapper around a network that owns parameter sharing, agent indices, normalization and padding."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.normalizers import InputNormalizer
from mafqi.agents.networks.observations import get_network_space, unflatten_observations
from mafqi.agents.targets import compute_masked_argmax
from mafqi.envs.errors import InputError

# From an observation space, a number of actions and the number of agents that will share the network.
NetworkFactory = Callable[[Space[Any], int, int], nn.Module]

_OPTIONAL_INPUTS = {"agent_index", "is_present", "hidden_state", "previous_action"}


def get_requested_inputs(network_class: type[nn.Module]) -> set[str]:
    """The optional inputs that a network requests, by naming them as parameters of its `forward`."""
    return _OPTIONAL_INPUTS & set(inspect.signature(network_class.forward).parameters)


class Agents(nn.Module):
    """Computes each agent's utilities from its own observations alone."""

    _agent_indices: Tensor  # of the agents that share a network

    def __init__(self, spec: TeamSpec, make_network: NetworkFactory, share: bool, input_clip: float) -> None:
        super().__init__()
        self.spec, self.share = spec, share
        self.network_spaces = [get_network_space(space) for space in spec.observation_spaces]
        self.action_counts = [spec.n_actions] if share else spec.action_counts
        if share:
            is_common = all(space == self.network_spaces[0] for space in self.network_spaces)
            padded_space = spaces.Box(-np.inf, np.inf, (spec.observation_size,))
            self.network_spaces = [self.network_spaces[0] if is_common else padded_space]
        self._sizes = [spaces.flatdim(space) for space in self.network_spaces]
        self.networks = nn.ModuleList(
            make_network(space, count, spec.n_agents if share else 1)
            for space, count in zip(self.network_spaces, self.action_counts, strict=True)
        )
        network = self.networks[0]
        self.register_buffer("_agent_indices", torch.arange(spec.n_agents if share else 1), persistent=False)
        self.requested_inputs = get_requested_inputs(type(network))
        self.standardize = bool(getattr(network, "standardize", True))
        self.hidden_size = _get_hidden_size(network) if "hidden_state" in self.requested_inputs else 0
        self.takes_actions = "previous_action" in self.requested_inputs and bool(
            getattr(network, "takes_previous_action", True)
        )
        if self.takes_actions and not self.hidden_size:
            raise InputError(f"{type(network).__name__}.forward takes previous_action, so add hidden_state.")
        self.hidden_size += self.takes_actions  # one more unit holds the last action
        # A shared network can follow each agent's own units only if it is told which agent it computes.
        is_pooled = share and "agent_index" not in self.requested_inputs
        owner_spaces = self.network_spaces if is_pooled else spec.observation_spaces
        self.normalizer = InputNormalizer(
            owner_spaces, spec.observation_size, input_clip, getattr(network, "pool_rows", False)
        )

    def forward(self, inputs: Inputs) -> Tensor:
        """The utilities, with axes (batch, time, agent, action)."""
        return self.unroll(inputs)[0]

    def unroll(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The utilities, and the hidden state after the last step if the network has one."""
        features = self.normalizer(inputs.observations) if self.standardize else inputs.observations.float()
        if self.spec.has_dynamic_agents:
            features = features * inputs.agent_mask[..., None]
        if self.hidden_size:
            utilities, hidden_state = self._unroll_recurrent(features, inputs)
        else:
            utilities, hidden_state = self._call_networks(features, 2, is_present=inputs.agent_mask)[0], None
        if self.spec.has_dynamic_agents and "is_present" not in self.requested_inputs:
            utilities = utilities * inputs.agent_mask[..., None]
        return utilities, hidden_state

    def record_actions(self, hidden_state: Tensor | None, actions: Tensor) -> Tensor | None:
        """The hidden state after a step on which the agents took `actions`, and not the greedy ones."""
        if hidden_state is None or not self.takes_actions:
            return hidden_state
        return _append_actions(hidden_state[..., :-1], actions)

    def update_normalizer(self, inputs: Inputs, valid_mask: Tensor) -> None:
        owner_count = len(self.normalizer.gain)
        mask = (inputs.agent_mask & valid_mask[..., None]).reshape(-1, owner_count)
        self.normalizer.update(inputs.observations.reshape(len(mask), owner_count, -1), mask)

    def project(self) -> None:
        """Let constrained networks return their weights to their function class, after a gradient step."""
        for network in self.networks:
            if callable(project := getattr(network, "project_weights", None)):
                project()

    def compute_metrics(self) -> dict[str, float]:
        """The largest value, over the agents, of each metric that the networks define."""
        metrics: list[dict[str, float]] = [
            getattr(network, "compute_metrics", dict)() for network in self.networks
        ]
        return {name: max(values[name] for values in metrics) for name in metrics[0]}

    def _unroll_recurrent(self, features: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        hidden_state = inputs.hidden_state
        if hidden_state is None:
            hidden_state = features.new_zeros(features.shape[0], self.spec.n_agents, self.hidden_size)
        # Each agent's sequence is one sample, so the agent axis goes before the time axis.
        extras = {"is_present": inputs.agent_mask.transpose(1, 2), "hidden_state": hidden_state}
        if self.takes_actions:
            extras["hidden_state"], stored = hidden_state[..., :-1], hidden_state[..., -1:]
            given = inputs.previous_actions
            extras["previous_action"] = stored.long() - 1 if given is None else given.transpose(1, 2)
        utilities, hidden_state = self._call_networks(features.transpose(1, 2), 1, **extras)
        if self.takes_actions:
            actions = compute_masked_argmax(utilities[:, :, -1], inputs.action_mask[:, -1])
            hidden_state = _append_actions(hidden_state, actions)
        return utilities.transpose(1, 2), hidden_state

    def _call_networks(self, features: Tensor, agent_axis: int, **extras: Tensor) -> list[Tensor]:
        """The utilities and any hidden state. The axes before `agent_axis` hold independent samples."""
        extras = {name: x for name, x in extras.items() if name in self.requested_inputs}
        shape = features.shape[: agent_axis + 1]
        if self.share:
            flattened = {name: x.flatten(0, agent_axis) for name, x in extras.items()}
            outputs = self._call_network(0, features.flatten(0, agent_axis), flattened)
        else:
            columns = {name: x.flatten(0, agent_axis - 1).unbind(1) for name, x in extras.items()}
            results = [
                self._call_network(index, own_features, {name: x[index] for name, x in columns.items()})
                for index, own_features in enumerate(features.flatten(0, agent_axis - 1).unbind(1))
            ]
            outputs = tuple(torch.stack(parts, 1).flatten(0, 1) for parts in zip(*results, strict=True))
        return [torch.unflatten(output, 0, shape) for output in outputs]

    def _call_network(self, index: int, features: Tensor, extras: dict[str, Tensor]) -> tuple[Tensor, ...]:
        network, action_count = self.networks[index], self.action_counts[index]
        if "agent_index" in self.requested_inputs:
            indices = self._agent_indices
            extras["agent_index"] = indices.expand(features.shape[0] // indices.shape[0], -1).flatten()
        if "previous_action" in extras:
            all_actions = torch.arange(action_count, device=features.device)
            extras["previous_action"] = (extras["previous_action"][..., None] == all_actions).float()
        expected_shapes = [(*features.shape[:-1], action_count)]
        if "hidden_state" in extras:
            extras["hidden_state"] = extras["hidden_state"].contiguous()
            expected_shapes.append(tuple(extras["hidden_state"].shape))
        size = self._sizes[index]
        own_features = (features if features.shape[-1] == size else features[..., :size]).contiguous()
        result = network(unflatten_observations(own_features, self.network_spaces[index]), **extras)
        utilities, *rest = _check_outputs(network, result, expected_shapes)
        padding = self.spec.n_actions - action_count
        return nn.functional.pad(utilities, (0, padding)) if padding else utilities, *rest


def _append_actions(hidden_state: Tensor, actions: Tensor) -> Tensor:
    """Shifted by 1, so that the zeros that start an episode mean no action."""
    return torch.cat([hidden_state, 1.0 + actions[..., None]], -1)


def _check_outputs(
    network: nn.Module, result: Any, expected_shapes: list[tuple[int, ...]]
) -> tuple[Tensor, ...]:
    outputs = result if isinstance(result, tuple) else (result,)
    shapes = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in outputs]
    if shapes != expected_shapes:
        raise InputError(
            f"{type(network).__name__}.forward returned {' and '.join(map(str, shapes))}; expected "
            f"{' and '.join(map(str, expected_shapes))}. Return a utility for each action, with axes (batch, "
            "action), or with a hidden state (batch, time, action) and the next hidden state."
        )
    return outputs


def _get_hidden_size(network: nn.Module) -> int:
    size = getattr(network, "hidden_size", None)
    if not (isinstance(size, int) and size > 0):
        raise InputError(
            f"{type(network).__name__}.forward takes hidden_state, so set self.hidden_size to its length."
        )
    return size
