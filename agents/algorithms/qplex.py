"""QPLEX (Wang et al. 2021)."""

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import Mixer
from mafqi.agents.algorithms.layers import Hypernetwork, encode_joint_action
from mafqi.agents.algorithms.reference import ReferenceQPLEX


class QPLEX(Mixer):
    """A sum in which the state and the joint action weight each agent's advantage.

    `reference` selects the published mixer.
    """

    dueling = True

    def __init__(self, n_agents: int, n_actions: int, state_size: int, reference: bool = False) -> None:
        super().__init__(n_agents, n_actions, state_size)
        self.reference_mixer = ReferenceQPLEX(n_agents, n_actions, state_size) if reference else None
        if reference:
            return
        self.n_actions = n_actions
        self.transformation = Hypernetwork(state_size, torch.zeros(n_agents + 1), gain=0.25)
        joint_size = state_size + n_agents * (n_actions + 1)
        self.advantage_weights = Hypernetwork(joint_size, torch.zeros(n_agents), gain=0.25)

    def forward(self, q: Tensor, state: Tensor, best: Tensor, actions: Tensor) -> Tensor:  # type: ignore[override]
        if self.reference_mixer:
            return self.reference_mixer.forward(q, state, best, actions)
        # Detached, or the gradient would flatten the advantages instead of learning their weights.
        advantage = (q - best).detach()
        joint = torch.cat([state, encode_joint_action(actions, self.n_actions), advantage], 1)
        weights = self.advantage_weights(joint).exp()
        log_scale, value = self.transformation(state).split([q.shape[1], 1], 1)
        team_q: Tensor = ((q + (weights - 1) * advantage) * log_scale.exp()).sum(1) + value.squeeze(1)
        return team_q
