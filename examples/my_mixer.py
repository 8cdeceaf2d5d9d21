"""A mixer of your own: python train.py --env monotonic-v0 --algo examples/my_mixer.py:MyMixer"""

from torch import Tensor, nn

import mafqi


class MyMixer(mafqi.Mixer):
    """A weighted sum whose weights and offset depend on the state."""

    def __init__(self, n_agents: int, n_actions: int, state_size: int) -> None:
        super().__init__(n_agents, n_actions, state_size)
        self.hyper = nn.Sequential(nn.Linear(state_size, 64), nn.ReLU(), nn.Linear(64, n_agents + 1))

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """q is (batch, agent), state is (batch, state_size), and the team's value is (batch,)."""
        output = self.hyper(state)
        # Positive weights make each agent's own best action the team's best too.
        weights, offset = nn.functional.softplus(output[:, 1:]), output[:, 0]
        return (weights * q).sum(1) + offset
