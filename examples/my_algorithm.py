"""An algorithm of your own, with a second network and its own loss. It earns 8 where VDN earns 0.

python train.py --env matrix-v0 --algo examples/my_algorithm.py:MyAlgorithm --steps 50000
"""

import torch
from torch import Tensor, nn

import mafqi


class MyAlgorithm(mafqi.Algorithm):
    """A sum of utilities, fitted mainly to the joint actions that an unrestricted critic rates highly."""

    def __init__(self, context: mafqi.AlgorithmContext, low_weight: float = 0.01) -> None:
        super().__init__(context)  # with no mixer, the team's value is the sum of the utilities
        n_agents, self.n_actions, state_size = context.sizes
        self.low_weight = low_weight
        self.critic = nn.Sequential(
            nn.Linear(state_size + n_agents * self.n_actions, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def compute_critic_q(self, inputs: mafqi.Inputs, actions: Tensor) -> Tensor:
        """From actions (batch, time, agent) to values (batch, time), in the env's units."""
        one_hot = nn.functional.one_hot(actions, self.n_actions).flatten(2)
        output = self.critic(torch.cat([self.encode_state(inputs), one_hot], 2))
        return self.value_normalizer.denormalize(output.squeeze(2))

    def compute_targets(self, batch: mafqi.Batch) -> dict[str, Tensor]:
        """Runs once per iteration, without gradients. `compute_loss` gets slices of the result."""
        next_value = self.compute_critic_q(batch.next_inputs, self.select_greedy_actions(batch.next_inputs))
        target = self.compute_returns(batch, next_value)
        greedy_actions = self.select_greedy_actions(batch.inputs)
        is_greedy = (batch.actions == greedy_actions).all(2)
        is_better = target > self.compute_critic_q(batch.inputs, greedy_actions)
        return {"value": target, "weight": torch.where(is_greedy | is_better, 1.0, self.low_weight)}

    def compute_loss(
        self, batch: mafqi.Batch, targets: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        critic_error = self.compute_critic_q(batch.inputs, batch.actions) - targets["value"]
        sum_error = self.compute_team_q(batch.inputs, batch.actions) - targets["value"]
        critic_loss = self.compute_squared_loss(batch, critic_error)
        sum_loss = self.compute_squared_loss(batch, sum_error, targets["weight"])
        return critic_loss + sum_loss, {"critic_loss": critic_loss}  # logged as train/critic_loss
