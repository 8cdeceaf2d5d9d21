"""An outside env that fails on request: two agents walk on a line."""

import os
import signal
import time
from pathlib import Path

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class WalkEnv(ParallelEnv):
    """While a file named "fault" exists, each env's 35th step injects the fault that the file names."""

    def __init__(self, **unused):
        self.metadata = {"name": "walk"}
        self.possible_agents, self.steps = ["left", "right"], 0
        self.observation_spaces = dict.fromkeys(self.possible_agents, spaces.Box(0, 255, (1,), np.uint8))
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(2))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.episode_step, self.x = (
            self.possible_agents,
            0,
            self.rng.integers(20, 200, 2),
        )
        return self.get_observations(), {}

    def get_observations(self):
        return {agent: np.array([x], np.uint8) for agent, x in zip(self.possible_agents, self.x, strict=True)}

    def step(self, actions):
        self.steps, self.episode_step = self.steps + 1, self.episode_step + 1
        self.x += [2 * actions[agent] - 1 for agent in self.agents]
        reward = self.x.sum() / 400
        # Before run.json exists, mafqi measures the env in the main process.
        if self.steps == 35 and Path("fault").exists() and Path("run/run.json").exists():
            reward = inject_fault(Path("fault").read_text())
        rewards, terminated, truncated = (
            dict.fromkeys(self.agents, value) for value in (reward, False, self.episode_step == 6)
        )
        if self.episode_step == 6:
            self.agents = []
        return self.get_observations(), rewards, terminated, truncated, {}

    def close(self):
        Path(f"closed-{os.getpid()}").touch()


def inject_fault(kind):
    if kind == "raise":
        raise ZeroDivisionError("the env's own fault")
    if kind == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "hang":
        Path(f"hanging-{os.getpid()}").touch()
        time.sleep(600)
    return float("nan")


def make_env(**env_args):
    return WalkEnv(**env_args)
