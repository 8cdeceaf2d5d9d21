"""nondecomp-v0: can an additive learner find an additive Q* when neither reward nor kernel is additive?

As independent-v0, but each target is interpolated towards that of the next agent in a ring:

    z_i     = y_i + 0.3 coupling (y_{i+1} - y_i),    and s'_i is z_i plus noise
    R(s, a) = Q*(s, a) - gamma sum_i W_i(z_i)

Answer: the Q* of independent-v0, at any coupling. This is the setting of Theorem 5.1: Q* is additive,
but the Bellman backup of any other additive function need not be.
"""

from typing import Any

import numpy as np

from mafqi.envs.checks import validate_real
from mafqi.envs.continuous import MovingGame
from mafqi.envs.game import Array, Structure

FRACTION_PER_COUPLING = 0.3


class Nondecomp(MovingGame):
    question = "Can an additive Q* be found when neither the reward nor the kernel is additive?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="additive")

    def __init__(self, *, coupling: float = 1.0, **params: Any) -> None:
        super().__init__(**params)
        self.coupling = validate_real("coupling", coupling, 0, 3)
        self._fraction = np.array(FRACTION_PER_COUPLING * self.coupling, np.float32)
        self._w_weights = self._basis.compute_unshifted_weights(self._compute_w_coefficients())
        if self.coupling == 0 or self.gamma == 0:
            self.structure = Structure(reward_additive=True, transition_additive=False, q_class="additive")

    def _parameterize_kernel(self, s: Array, a: Array) -> Array:
        return self._interpolate_neighbours(super()._parameterize_kernel(s, a), self._fraction)

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        table = self._compute_table(s)
        expected_next = self._basis.evaluate_unshifted(self._w_weights, kernel)
        return self._sum_over_agents(table, table, self._select_moves(table, a), expected_next)
