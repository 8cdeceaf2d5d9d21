"""entangled-v0: what is lost when an agent's best action depends on a state that it cannot observe?

As independent-v0, but agent i's local gap is evaluated part of the way to the next agent in a ring:

    m_i = s_i + 0.5 coupling (s_{i+1} - s_i)
    gap = sum_i g_i(m_i, a_i)

Answer: each agent takes the move that would be best at m_i. No policy on local observations is optimal,
whatever the mixer. With observe="global" the agents can compute m_i, and a sum of their values is enough.
"""

from typing import Any

import numpy as np

from mafqi.envs.checks import validate_real
from mafqi.envs.continuous import MovingGame
from mafqi.envs.game import Array, Structure


class Entangled(MovingGame):
    question = "What is lost when an agent's best action depends on a state it cannot see?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="no local IGM")

    def __init__(self, *, coupling: float = 1.0, **params: Any) -> None:
        super().__init__(**params)
        self.coupling = validate_real("coupling", coupling, 0, 2)
        self._fraction = np.array(0.5 * self.coupling, np.float32)
        self._doubled_weights = np.tile(self._table_weights, (2, 1, 1))
        if self.coupling == 0 or self.gamma == 0:
            self.structure = Structure(reward_additive=True, transition_additive=False, q_class="additive")
        elif self.observe == "global":  # each agent's term of Q* can then depend on the whole state
            self.structure = Structure(reward_additive=False, transition_additive=False, q_class="additive")

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        # One call evaluates both tables, with the points m_i as further agents.
        points = np.concatenate((s, self._interpolate_neighbours(s, self._fraction)), 1)
        tables = self._doubled_weights @ self._basis.compute_features(points)
        table, gap_table = tables[: self.n_agents], tables[self.n_agents :]
        selected = self._select_moves(gap_table, a)
        return self._sum_over_agents(table, gap_table, selected, self._select_moves(table, a))

    def _compute_optimal_actions(self, s: Array) -> Array:
        return super()._compute_optimal_actions(self._interpolate_neighbours(s, self._fraction))
