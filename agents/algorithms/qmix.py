"""QMIX (Rashid et al. 2018)."""

import math

import torch
from torch import Tensor, nn

from mafqi.agents.algorithms.base import Mixer
from mafqi.agents.algorithms.layers import Hypernetwork
from mafqi.agents.algorithms.reference import ReferenceQMIX

_SHARPNESS = 15  # the ELUs must bend over a range that is small beside the deviation of the values


class QMIX(Mixer):
    """One hidden layer of `width` units, whose positive weights are computed from the state.

    The weights are exponentials: an absolute value can settle at zero, and disconnect its agent for good.
    The ELUs leak, because the sum over a large team can saturate them all, which would stop every gradient.
    `reference` selects the published mixer, whose default width is 32, not 8.
    """

    leak: Tensor

    def __init__(
        self,
        n_agents: int,
        n_actions: int,
        state_size: int,
        width: int | None = None,
        leak: float = 0.1,
        reference: bool = False,
    ) -> None:
        super().__init__(n_agents, n_actions, state_size)
        width = (32 if reference else 8) if width is None else width
        self.reference_mixer = ReferenceQMIX(n_agents, state_size, width) if reference else None
        if reference:
            return
        self.register_buffer("leak", torch.tensor(float(leak)))
        initial_parts = [
            torch.rand(n_agents * width) - 0.5 + math.log(_SHARPNESS * 3 / max(3, n_agents)),
            torch.full((width,), -0.7 - math.log(width)),
            torch.linspace(-0.5, 0, width),
            torch.zeros(1),
        ]
        self.part_sizes = [len(part) for part in initial_parts]
        self.hypernetwork = Hypernetwork(state_size, torch.cat(initial_parts))

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        if self.reference_mixer:
            return self.reference_mixer.forward(q, state)
        log_weights_1, log_weights_2, bias_1, bias_2 = self.hypernetwork(state).split(self.part_sizes, 1)
        weights_1 = log_weights_1.exp().unflatten(1, (q.shape[1], -1))  # (batch, agent, unit)
        linear = (q.unsqueeze(2) * weights_1).sum(1) + _SHARPNESS * bias_1
        hidden = nn.functional.elu(linear).lerp(linear, self.leak)
        team_q: Tensor = (hidden * log_weights_2.exp()).sum(1) + bias_2.squeeze(1)
        return team_q
