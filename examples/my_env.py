"""An env of your own: python train.py --env examples/my_env.py:make_env --env-arg length=9 --steps 10000"""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Rendezvous(ParallelEnv):
    """Two walkers in a corridor must reach the same cell. Each step costs the team 1."""

    def __init__(self, length, render_mode):
        self.length, self.render_mode = length, render_mode
        self.metadata = {"name": "rendezvous", "render_modes": ["rgb_array"]}
        self.possible_agents = ["red", "blue"]
        self.position_space = spaces.Box(0, length - 1, (2,))
        self.move_space = spaces.Discrete(3, start=-1)
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return self.position_space

    def action_space(self, agent):
        return self.move_space

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.step_count = self.possible_agents[:], 0
        self.cells = self.rng.choice(self.length, 2, replace=False)
        return self._broadcast(self.state()), self._broadcast({})

    def step(self, actions):
        self.cells = (self.cells + np.array([actions["red"], actions["blue"]])).clip(0, self.length - 1)
        self.step_count += 1
        terminated, truncated = bool(self.cells[0] == self.cells[1]), self.step_count >= 2 * self.length
        if terminated or truncated:
            self.agents = []
        return tuple(map(self._broadcast, (self.state(), -0.5, terminated, truncated, {})))

    def state(self):
        """Optional: what the mixer reads."""
        return self.cells.astype(np.float32)

    def render(self):
        """Optional: for evaluate.py --gif."""
        image = np.full((1, self.length, 3), 255, np.uint8)
        image[0, self.cells[0], 1:] = image[0, self.cells[1], :2] = 40
        return image.repeat(32, 0).repeat(32, 1)

    def _broadcast(self, value):
        return dict.fromkeys(self.possible_agents, value)


def make_env(length=7, render_mode=None):
    return Rendezvous(length, render_mode)
