"""The evaluation of a trial run's policy by playing episodes."""

from collections.abc import Callable

import numpy as np
import torch

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Actor
from mafqi.agents.networks.agents import Agents
from mafqi.envs.game import Array
from mafqi.evaluation.fitted_q import compute_horizon

# From agents, or None for random play, to samples of the discounted return. The samples of two policies are
# paired, so their difference has a much lower variance than either.
PolicyEvaluator = Callable[[Agents | None], Array]

_MAX_ROUNDS = 50


class MonteCarloEvaluator:
    """Plays rounds of one episode per env, from the same seeds for every policy.

    Random play is evaluated first, and fixes the number of rounds: as many as take `steps`, and at least two.
    """

    def __init__(self, env: VectorEnv, episode_limit: int, gamma: float, steps: int, seed: int) -> None:
        self.env, self.episode_limit, self.gamma = env, episode_limit, gamma
        self.steps, self.round_seeds = steps, np.random.SeedSequence(seed).generate_state(_MAX_ROUNDS)

    def __call__(self, agents: Agents | None) -> Array:
        returns, step_count = [], 0
        for seed in self.round_seeds.tolist():
            round_returns, length = self._play_round(agents, seed)
            returns.append(round_returns)
            step_count += length * self.env.num_envs
            if agents is None and step_count >= self.steps and len(returns) > 1:
                break
        self.round_seeds = self.round_seeds[: len(returns)]
        return np.concatenate(returns)

    def _play_round(self, agents: Agents | None, seed: int) -> tuple[Array, int]:
        actor, generator = Actor(self.env, self.episode_limit), torch.Generator().manual_seed(seed)
        returns, is_running = np.zeros(self.env.num_envs), np.ones(self.env.num_envs, bool)
        for step in range(compute_horizon(self.gamma)):
            rows, _, episodes = actor.run(agents, 1, 0.0, generator)
            returns += is_running * self.gamma**step * rows.reward[rows.episode_step > 0].numpy()
            is_running[[episode.env_index for episode in episodes]] = False
            if not is_running.any():
                break
        return returns, step + 1
