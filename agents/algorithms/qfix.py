"""Q+FIX, with detached advantages (Baisero et al. 2025)."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import Mixer
from mafqi.agents.algorithms.layers import Hypernetwork, encode_joint_action, make_mlp
from mafqi.agents.algorithms.qmix import QMIX
from mafqi.agents.algorithms.reference import PYMARL_SETTINGS
from mafqi.agents.algorithms.vdn import VDN


class QFIX(Mixer):
    """M(q) + w(s, a) (M(q) - M(max q)) + b(s), with w >= -1. M is the sum, or QMIX if `monotonic`."""

    dueling = True
    reference_settings: ClassVar[dict[str, Any]] = PYMARL_SETTINGS | {
        "steps": 10_000_000,
        "n_envs": 8,
        "collect_episodes": 8,
        "batch_episodes": 128,
        "td_lambda": 0.6,
        "target_update_interval": 25,  # 200 episodes
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "exploration_steps": 100_000,
    }

    def __init__(
        self, n_agents: int, n_actions: int, state_size: int, monotonic: bool = False, reference: bool = False
    ) -> None:
        super().__init__(*(sizes := (n_agents, n_actions, state_size)))
        self.n_actions = n_actions
        self.inner_mixer = QMIX(*sizes, reference=reference) if monotonic else VDN(*sizes)
        self.advantage_weight, self.state_value = (
            make_mlp(size, 64, 1) if reference else Hypernetwork(size, torch.zeros(1), gain=0.25)
            for size in (state_size + n_agents * n_actions, state_size)
        )

    def forward(self, q: Tensor, state: Tensor, best: Tensor, actions: Tensor) -> Tensor:  # type: ignore[override]
        inner_q = self.inner_mixer(q, state)
        advantage = (inner_q - self.inner_mixer(best, state)).detach()
        joint = torch.cat([state, encode_joint_action(actions, self.n_actions)], 1)
        weight = (self.advantage_weight(joint).squeeze(1) + 1).abs() - 1
        team_q: Tensor = inner_q + weight * advantage + self.state_value(state).squeeze(1)
        return team_q
