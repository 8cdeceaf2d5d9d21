"""An env that needs memory: python train.py --env examples/cue_recall.py:make_env --network gru --steps 20000

Each of two agents observes its own cue, then a blank for `delay` steps, and is then asked to repeat it.
Perfect recall returns 1. No policy without memory can expect more than 1 / cues.
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class CueRecall(ParallelEnv):
    def __init__(self, cues, delay):
        self.delay, self.blank, self.question = delay, cues, cues + 1
        self.metadata = {"name": "cue_recall"}
        self.possible_agents = ["agent_0", "agent_1"]
        self.symbol_space, self.answer_space = spaces.Discrete(cues + 2), spaces.Discrete(cues)
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return self.symbol_space

    def action_space(self, agent):
        return self.answer_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.step_count = self.possible_agents[:], 0
        self.cues = {agent: int(self.rng.integers(self.answer_space.n)) for agent in self.agents}
        return dict(self.cues), self._broadcast({})

    def step(self, actions):
        self.step_count += 1
        answered = self.step_count > self.delay + 1
        rewards = {agent: 0.5 * (answered and actions[agent] == cue) for agent, cue in self.cues.items()}
        if answered:
            self.agents = []
        observations = self._broadcast(self.blank if self.step_count <= self.delay else self.question)
        return observations, rewards, self._broadcast(answered), self._broadcast(False), self._broadcast({})

    def _broadcast(self, value):
        return dict.fromkeys(self.possible_agents, value)


def make_env(cues=3, delay=4):
    return CueRecall(cues, delay)
