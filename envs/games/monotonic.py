"""monotonic-v0: does a monotone mixer help, when Q* is monotone in the agents' values but is not their sum?

As independent-v0, and each move has two stances. With m = N / 2,

    G   = sum_i g_i + 4 for each agent in stance 1
    gap = G / 4 + 6 m sigmoid(2 V*(s) / m) (1 - exp(-G / (2 m)))

Answer: the moves of independent-v0, in stance 0. The gap rises with G, so Q* is a monotone mix. A mistake
costs most where V* is highest, so an additive fit underestimates the best region and avoids it.
"""

from typing import Any

import numpy as np

from mafqi.envs.continuous import GAP, V_STAR, MovingGame
from mafqi.envs.game import Array, Structure

STANCE_COST = 4.0
PENALTY_SCALE = 6.0


class Monotonic(MovingGame):
    question = "Does a monotone mixer help, when Q* is monotone but not a sum?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="monotone")
    n_stances = 2

    def __init__(self, *, n_agents: int = 2, **params: Any) -> None:
        super().__init__(n_agents=n_agents, **params)
        m = self.n_agents / 2
        max_loss = self._local_gaps_bound + STANCE_COST * self.n_agents
        self.reward_bound = self._compute_reward_bound(max_loss / 4 + PENALTY_SCALE * m)
        self._stance_costs = np.repeat([0, STANCE_COST], self.n_moves)  # by action
        self._constants = tuple(map(np.array, (PENALTY_SCALE * m, 1.0, -2 / m, 0.25, -0.5 / m)))

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        values = super()._compute_values(s, a, kernel)
        penalty_scale, one, value_rate, quarter, loss_rate = self._constants
        loss = values[GAP] + self._stance_costs.take(a).dot(self._ones)  # G
        max_penalty = penalty_scale / (one + np.exp(value_rate * values[V_STAR]))
        values[GAP] = quarter * loss - max_penalty * np.expm1(loss_rate * loss)
        return values
