"""decomp-v0: does value decomposition find Q* in a game that is decomposable by the paper's definition?

A leader i is sampled uniformly, and its target is y = s_i + step(a_i). Every agent's next state is y plus
noise, with standard deviation 0.05 for the leader and 0.15 for the others. So the kernel is a mixture,
P = sum_i F_i(s' | s_i, a_i), as Definition 3.1 requires, and

    W_i(y) = (1/N) sum_j E[V_j(s'_j) | i is the leader, with target y]
    R(s)   = sum_i V_i(s_i) - gamma max_b W_i(s_i + step_b)

Answer: Q* = sum_i V_i(s_i) - g_i(s_i, a_i) is additive. The reward ignores the actions, so only an agent
that plans does better than the random policy.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from mafqi.envs.continuous import NOISE_STD, MovingGame
from mafqi.envs.game import Array, Structure
from mafqi.envs.landscape import sample_reflected_normal

FOLLOWER_STD = 0.15


class Decomp(MovingGame):
    question = "Does value decomposition find Q* in a decomposable game?"
    structure = Structure(reward_additive=True, transition_additive=True, q_class="additive")

    def __init__(self, **params: Any) -> None:
        super().__init__(**params)
        stds = np.where(np.eye(self.n_agents), NOISE_STD, FOLLOWER_STD).astype(np.float32)
        self._stds = stds[:, :, None].repeat(self.state_dim, axis=2)  # (leader, agent, axis)
        self._agent_count = np.array(float(self.n_agents))

    def _compute_w_coefficients(self) -> Array:
        leader_terms = self._coefficients * self._basis.compute_damping(NOISE_STD)
        followers = self._coefficients.sum(axis=0) - self._coefficients
        total: Array = leader_terms + followers * self._basis.compute_damping(FOLLOWER_STD)
        return total / self.n_agents

    def _sample_kernel(self, kernel: Array, rng: Generator) -> Array:
        n, n_agents, dim = kernel.shape
        # In a small batch, scaling a uniform sample is several times faster than `rng.integers`.
        leaders = (rng.random(n) * self._agent_count).astype(np.intp)
        targets = kernel.reshape(-1, 1, dim).take(leaders + np.arange(0, n * n_agents, n_agents), 0)
        return sample_reflected_normal(targets.repeat(n_agents, 1), self._stds.take(leaders, 0), rng)
