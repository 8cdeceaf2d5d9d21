"""The base class of the algorithms whose targets come from an unrestricted critic."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import Algorithm, AlgorithmContext, Mixer
from mafqi.agents.algorithms.layers import encode_joint_action, make_mlp
from mafqi.agents.data.batch import Inputs
from mafqi.agents.targets import gather_utilities


class CriticAlgorithm(Algorithm):
    """The team's value is an MLP of the state, the joint action and that action's utilities.

    So the inherited targets bootstrap from this critic, at the agents' own greedy actions.
    """

    def __init__(self, context: AlgorithmContext, mixer: Mixer | None, hidden_sizes: Sequence[int]) -> None:
        super().__init__(context, mixer)
        n_agents, self.n_actions, state_size = context.sizes
        self.critic = make_mlp(state_size + n_agents * (self.n_actions + 1), *hidden_sizes, 1)

    def compute_team_q(self, inputs: Inputs, actions: Tensor, utilities: Tensor | None = None) -> Tensor:
        # The utilities tell the critic what the agents remember. Its loss must not train them.
        q = gather_utilities(self.agents(inputs) if utilities is None else utilities, actions).detach()
        features = torch.cat([self.encode_state(inputs), encode_joint_action(actions, self.n_actions), q], 2)
        return self.value_normalizer.denormalize(self.critic(features).squeeze(2))

    def compute_mixed_q(self, inputs: Inputs, actions: Tensor, utilities: Tensor) -> Tensor:
        """The mixer's value, which the agents maximize by acting on their own utilities."""
        return super().compute_team_q(inputs, actions, utilities)
