"""nonmonotonic-v0: can a learner coordinate on a risky optimum that no monotone mixer can represent?

As independent-v0, and each move has three stances. With m = N / 2,

    gap = sum_i g_i + (0 if everyone takes stance 0;  2.5 m if only some do;  m if nobody does)

Answer: the moves of independent-v0, in stance 0. Each agent can still act on its own state, so IGM holds.
But stance 0 is best when the others take it and worst when they do not, so Q* is not monotone.
"""

from typing import Any

import numpy as np

from mafqi.envs.continuous import GAP, MovingGame
from mafqi.envs.game import Array, Structure

SAFE_COST = 1.0
MISCOORDINATION_COST = 2.5


class Nonmonotonic(MovingGame):
    question = "Can a learner coordinate on a risky optimum that no monotone mixer represents?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="IGM only")
    n_stances = 3

    def __init__(self, *, n_agents: int = 2, **params: Any) -> None:
        super().__init__(n_agents=n_agents, **params)
        # Indexed by the number of agents in stance 0.
        costs = [SAFE_COST, *[MISCOORDINATION_COST] * (self.n_agents - 1), 0.0]
        self._costs = np.array(costs) * self.n_agents / 2
        self.reward_bound = self._compute_reward_bound(self._local_gaps_bound + float(self._costs.max()))
        self._is_stance_zero = (np.arange(self.n_actions) < self.n_moves).astype(np.intp)  # by action
        self._integer_ones = np.ones(self.n_agents, np.intp)

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        values = super()._compute_values(s, a, kernel)
        stance_zero_counts = self._is_stance_zero.take(a).dot(self._integer_ones)
        values[GAP] = values[GAP] + self._costs.take(stance_zero_counts)
        return values
