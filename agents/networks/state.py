"""The features of the whole env that mixers and critics read."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.cnn import ImageEncoder, PartEncoder
from mafqi.agents.networks.normalizers import InputNormalizer
from mafqi.agents.networks.observations import get_network_space, unflatten_observations

_ENCODED_SIZE = 64


def get_state_space(spec: TeamSpec) -> Space[Any]:
    """The env's state space; without one, that of each agent's padded observation and its presence flag."""
    if spec.state_space is not None:
        return spec.state_space
    padding_sizes = [
        spec.observation_size - size + spec.has_dynamic_agents for size in spec.observation_sizes
    ]
    return spaces.Tuple(
        spaces.Tuple([space, spaces.Box(-np.inf, np.inf, (size,))])
        for space, size in zip(spec.observation_spaces, padding_sizes, strict=True)
    )


class StateEncoder(nn.Module):
    """Standardizes the state to (batch, time, output_size). If `convolutional`, its images are encoded."""

    def __init__(self, spec: TeamSpec, input_clip: float, convolutional: bool) -> None:
        super().__init__()
        self.spec, self.space = spec, get_network_space(get_state_space(spec))
        self.output_size = spaces.flatdim(self.space)
        self.normalizer = InputNormalizer([self.space], self.output_size, input_clip)
        self.encoder = None
        if convolutional:
            parts = PartEncoder(self.space, (2, 3), lambda shape: ImageEncoder(shape, channels=8))
            self.encoder = nn.Sequential(parts, nn.Linear(parts.output_size, _ENCODED_SIZE))
            self.output_size = _ENCODED_SIZE

    def forward(self, inputs: Inputs) -> Tensor:
        state: Tensor = self.normalizer(self._get_features(inputs))[:, 0]
        if self.encoder is not None:
            state = self.encoder(unflatten_observations(state, self.space))
        return state.unflatten(0, inputs.agent_mask.shape[:2])  # type: ignore[no-any-return]

    def update_normalizer(self, inputs: Inputs, valid_mask: Tensor) -> None:
        self.normalizer.update(self._get_features(inputs), valid_mask.reshape(-1, 1))

    def _get_features(self, inputs: Inputs) -> Tensor:
        """With axes (batch * time, 1, feature)."""
        features = inputs.observations if self.spec.state_space is None else inputs.state
        if self.spec.state_space is None and self.spec.has_dynamic_agents:
            features = torch.cat([features, inputs.agent_mask.unsqueeze(-1).to(features.dtype)], -1)
        return features.flatten(2).flatten(0, 1)[:, None]
