"""An env for tests of a policy's interface: random observations and masks, and agents that leave."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from tiny_envs import ConstantReward


class Squad(ConstantReward):
    """Observations have rows, a large offset and a large scale. One agent's actions start at -1."""

    possible_agents: ClassVar = ["a", "b", "c"]
    length, agent_observation_space = 10, Box(-np.inf, np.inf, (4, 2))

    def action_space(self, agent):
        return Discrete(3, start=-1) if agent == "b" else Discrete(4)

    def get_agents(self):
        if self.step_count == 0:
            return list(self.possible_agents)
        return [agent for agent in self.agents if agent == "a" or self.rng.random() > 0.15]

    def get_observation(self, agent):
        return self.rng.normal(500, 40, (4, 2)).astype(np.float32)

    def get_info(self, agent):
        mask = self.rng.random(self.action_space(agent).n) > 0.3
        mask[self.rng.integers(len(mask))] = True
        return {"action_mask": mask.astype(np.int8)}

    def compute_reward(self, agent, action):
        return self.rng.normal()


def play_steps(env, policy, step_count, seed=0):
    """Yield whether a step starts an episode, and its observations, infos and `policy.act`'s actions."""
    env.agents = []
    for step in range(step_count):
        if is_first := not env.agents:
            observations, infos = env.reset(seed=seed + step)
            policy.reset()
        observations = {agent: observations[agent] for agent in env.agents}
        actions = policy.act(observations, infos)
        yield is_first, observations, infos, actions
        observations, _, _, _, infos = env.step(actions)
