"""Independent Q-learning (Tan 1993)."""

from torch import Tensor

from mafqi.agents.algorithms.base import Algorithm
from mafqi.agents.data.batch import Batch, Inputs
from mafqi.agents.targets import compute_masked_argmax, gather_utilities


class IQL(Algorithm):
    """No mixing: each agent's utility is fitted to the team's return on its own."""

    uses_state = False

    def compute_agent_q(self, inputs: Inputs) -> Tensor:
        """Each agent's own estimate of the team's value, with axes (batch, time, agent, action)."""
        return self.value_normalizer.denormalize(self.agents(inputs))

    def compute_team_q(self, inputs: Inputs, actions: Tensor, utilities: Tensor | None = None) -> Tensor:
        """The mean of the agents' estimates. Training does not use it."""
        return gather_utilities(self.compute_agent_q(inputs), actions).mean(-1)

    def compute_advantage(self, inputs: Inputs, actions: Tensor) -> Tensor:
        q = self.compute_agent_q(inputs)
        greedy_actions = compute_masked_argmax(q, inputs.action_mask)
        return gather_utilities(q, actions) - gather_utilities(q, greedy_actions)

    def compute_targets(self, batch: Batch) -> dict[str, Tensor]:
        next_q = self.compute_agent_q(batch.next_inputs)
        actions = compute_masked_argmax(next_q, batch.next_inputs.action_mask)
        if isinstance(self.target_network, IQL):
            next_q = self.target_network.compute_agent_q(batch.next_inputs)
        return {"value": self.compute_returns(batch, gather_utilities(next_q, actions))}

    def compute_loss(self, batch: Batch, targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        error = gather_utilities(self.compute_agent_q(batch.inputs), batch.actions) - targets["value"]
        return self.compute_squared_loss(batch, error), {}
