"""A game of your own, for every env API and for `score`: define V*, the gap and the dynamics."""

import gymnasium
import numpy as np
import pettingzoo

from mafqi.envs import PlantedGame, register_game, score


class Vote(PlantedGame):
    """Each agent should vote 1 when its own x exceeds 1/2. The fraction of 1s shifts the next states."""

    def __init__(self, *, n_agents=3, **params):
        super().__init__(n_agents, 1, 2, **params)  # agents, state dimensions, actions

    def v_star(self, s):
        return s.sum(axis=(1, 2))

    def optimal_actions(self, s):
        return (s[:, :, 0] > 0.5).astype(int)

    def gap(self, s, a):
        return 0.5 * (a != self.optimal_actions(s)).sum(axis=1)

    def transition(self, s, a, rng):
        return 0.25 * a.mean(axis=1)[:, None, None] + 0.75 * rng.random(s.shape)

    def expected_next_value(self, s, a):
        return self.n_agents * (0.25 * a.mean(axis=1) + 0.375)


register_game("vote-v0", Vote)

if __name__ == "__main__":
    print(pettingzoo.make("parallel", "vote-v0", n_agents=4).reset(seed=0)[0])
    print(gymnasium.make_vec("vote-v0", num_envs=1024).reset(seed=0)[0].shape)
    print(score("vote-v0", lambda observations: np.where(observations[:, :, 0] > 0.6, 1, 0)))
