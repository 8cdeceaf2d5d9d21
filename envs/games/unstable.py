"""unstable-v0: does fitted iteration need a small gamma, even though Q* is additive?

Contagion in one dimension. Agent i causes an outbreak with probability h_i = x_i^4 under action 0, and half
of that under action 1, so p = 1 - prod_i (1 - h_i). Every agent's next state is then normal with mean 0.95
and standard deviation 0.05. Without an outbreak the mean is 0.25 and the standard deviation 0.15.

    gap     = sum_i |cos(pi x_i)| over the agents that take the suboptimal action
    R(s, a) = Q*(s, a) - gamma (p E[V* | outbreak] + (1 - p) E[V* | none])

Answer: action 0 is best above x = 0.5, action 1 below, and Q* is additive. But on uniform data each
additive fit multiplies the error by gamma rho. With three agents rho is 1.70, so it diverges above 0.59.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from mafqi.envs.checks import validate_integer
from mafqi.envs.continuous import LandscapeGame
from mafqi.envs.game import Array, Structure
from mafqi.envs.landscape import sample_reflected_normal

OUTBREAK, NO_OUTBREAK = (0.95, 0.05), (0.25, 0.15)  # the next state's mean and standard deviation
HAZARD_SCALES = np.array([1.0, 0.5], np.float32)  # by action
OUTBREAK_COST = 2.0  # E[V_i | no outbreak] - E[V_i | outbreak]
_MEANS, _STDS = np.array([NO_OUTBREAK, OUTBREAK], np.float32).T.copy()
_SUBOPTIMAL_SIGNS = np.array([1.0, -1.0], np.float32)  # by action: the sign of cos(pi x) where it is worse
_ZERO, _HALF, _PI = (np.array(x, np.float32) for x in (0, 0.5, np.pi))
_ONE = np.array(1.0)


class Unstable(LandscapeGame):
    question = "Does fitted iteration need a small gamma, even though Q* is additive?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="additive")

    def __init__(self, *, n_agents: int = 3, state_dim: int = 1, **params: Any) -> None:
        super().__init__(
            n_agents, validate_integer("state_dim", state_dim, 1, 1), len(HAZARD_SCALES), **params
        )
        self._no_outbreak_value = np.array(
            (self._coefficients @ self._compute_mean_terms(*NO_OUTBREAK)).sum()
        )
        self._team_outbreak_cost = np.array(self.n_agents * OUTBREAK_COST)
        self.reward_bound = self._compute_reward_bound(self.n_agents)
        if self.gamma == 0:
            self.structure = Structure(reward_additive=True, transition_additive=False, q_class="additive")

    @property
    def rho(self) -> float:
        """N (1 - mean h)^(N-1) (E[h | outbreak] - E[h | none]), where E takes h at the optimal action."""
        y = np.arange(-2, 3, 1e-4) + 5e-5  # midpoints of a grid that covers both normals before reflection
        x = np.abs(y - 2 * np.rint(y / 2))
        hazard = x**4 * np.where(x > 0.5, *HAZARD_SCALES)
        after_outbreak, after_none = (
            np.average(hazard, weights=np.exp(-0.5 * ((y - mean) / std) ** 2))
            for mean, std in (OUTBREAK, NO_OUTBREAK)
        )
        mean_hazard = float(HAZARD_SCALES.mean()) / 5
        return float(self.n_agents * (1 - mean_hazard) ** (self.n_agents - 1) * (after_outbreak - after_none))

    def _compute_mean_terms(self, mean: float, std: float) -> Array:
        terms: Array = self._basis.compute_terms(np.array([mean])) * self._basis.compute_damping(std)
        return terms

    def _sample_coefficients(self) -> Array:
        # Apply the smallest change that sets an outbreak's cost to OUTBREAK_COST. A random cost could be near
        # zero, which makes the reward additive, or negative, so that the error at Q = 0 has the stable sign.
        sampled = super()._sample_coefficients()
        difference = self._compute_mean_terms(*NO_OUTBREAK) - self._compute_mean_terms(*OUTBREAK)
        correction = np.outer(OUTBREAK_COST - sampled @ difference, difference / (difference @ difference))
        adjusted: Array = sampled + correction
        return adjusted

    def _parameterize_kernel(self, s: Array, a: Array) -> Array:
        """Return the probability of an outbreak, (n,)."""
        hazards = np.square(np.square(s[:, :, 0])) * HAZARD_SCALES.take(a)
        probability: Array = _ONE - np.multiply.reduce(_ONE - hazards.T.astype(float, "C"))
        return probability

    def _sample_kernel(self, kernel: Array, rng: Generator) -> Array:
        outbreaks = (rng.random(len(kernel)) < kernel).astype(np.intp).repeat(self.n_agents)
        next_s = sample_reflected_normal(_MEANS.take(outbreaks), _STDS.take(outbreaks), rng)
        return next_s.reshape(-1, self.n_agents, 1)

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        # sin(pi (0.5 - x)) is cos(pi x), with an exact sign at x = 0.5.
        gaps = np.maximum(np.sin(_PI * (_HALF - s[:, :, 0])) * _SUBOPTIMAL_SIGNS.take(a), _ZERO)
        expected_next = self._no_outbreak_value - self._team_outbreak_cost * kernel
        return np.array((self._compute_v_star(s), gaps.dot(self._ones), expected_next))

    def _compute_optimal_actions(self, s: Array) -> Array:
        return (s[:, :, 0] < 0.5).astype(np.int64)
