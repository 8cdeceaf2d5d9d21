"""What `--preset reference` selects: PyMARL's training recipe, and the published QMIX and QPLEX mixers."""

from typing import Any

import torch
from torch import Tensor, nn

from mafqi.agents.algorithms.layers import encode_joint_action, make_mlp

# The recipe of every algorithm that has no `reference_settings` of its own.
PYMARL_SETTINGS: dict[str, Any] = {
    "steps": 2_000_000,
    "network": "gru",
    "hidden_sizes": (64, 64),
    "network_args": {"previous_action": True, "standardize": False},
    "n_envs": 1,
    "collect_episodes": 1,
    "gradient_steps": 1,
    "batch_episodes": 32,
    "sequence_episodes": 1,
    "buffer_episodes": 5000,
    "early_share": 0.0,
    "gamma": 0.99,
    "td_lambda": 0.0,
    "bootstrap_truncation": True,
    "double_q": True,
    "target_update_interval": 200,
    "optimizer": "rmsprop",
    "learning_rate": 5e-4,
    "final_learning_rate_fraction": 1.0,
    "weight_decay": 0.0,
    "max_grad_norm": 10.0,
    "outlier_threshold": 1e30,
    "exploration_final_eps": 0.05,
    "exploration_steps": 50_000,
    "exploration_temperature": 0.0,
    "greedy_share": 0.0,
    "advantage_weight": 0.0,
}


class ReferenceQMIX(nn.Module):
    """A hypernetwork for each weight matrix and bias. The weights are absolute values."""

    def __init__(self, n_agents: int, state_size: int, width: int) -> None:
        super().__init__()
        self.weights_1 = make_mlp(state_size, 64, n_agents * width)
        self.bias_1 = make_mlp(state_size, width)
        self.weights_2 = make_mlp(state_size, 64, width)
        self.bias_2 = make_mlp(state_size, width, 1)

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        weights_1 = self.weights_1(state).abs().unflatten(1, (q.shape[1], -1))  # (batch, agent, unit)
        hidden = nn.functional.elu((q.unsqueeze(2) * weights_1).sum(1) + self.bias_1(state))
        team_q: Tensor = (hidden * self.weights_2(state).abs()).sum(1) + self.bias_2(state).squeeze(1)
        return team_q


class ReferenceQPLEX(nn.Module):
    """An affine transformation of each utility, and multi-head attention for the advantages' weights."""

    def __init__(self, n_agents: int, n_actions: int, state_size: int, head_count: int = 10) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.scale, self.shift = make_mlp(state_size, 64, n_agents), make_mlp(state_size, 64, n_agents)
        joint_size = state_size + n_agents * n_actions
        self.keys, self.agent_gates, self.action_gates = (
            nn.ModuleList(make_mlp(input_size, 64, 64, output_size) for _ in range(head_count))
            for input_size, output_size in ((state_size, 1), (state_size, n_agents), (joint_size, n_agents))
        )

    def forward(self, q: Tensor, state: Tensor, best: Tensor, actions: Tensor) -> Tensor:
        joint = torch.cat([state, encode_joint_action(actions, self.n_actions)], 1)
        weights = sum(
            key(state).abs() * agent_gate(state).sigmoid() * action_gate(joint).sigmoid()
            for key, agent_gate, action_gate in zip(
                self.keys, self.agent_gates, self.action_gates, strict=True
            )
        )
        scale = self.scale(state).abs()
        advantage = (scale * (q - best)).detach()
        team_q: Tensor = (scale * q + self.shift(state) + (weights - 1) * advantage).sum(1)
        return team_q
