"""Envs whose exact values are known, and short training runs on them."""

from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pettingzoo import ParallelEnv

import mafqi

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE = np.ones(1, np.float32)
SHORT_RUN_CONFIG = {"steps": 40, "n_envs": 2, "gradient_steps": 2}  # for tests that do not check learning


def train(env, algo="vdn", **settings):
    defaults = {"steps": 1200, "collect_steps": 40, "batch_size": 64, "gamma": 0.9, "seed": 100, "workers": 0}
    defaults |= {"eval_every": 10**9, "log_every": 10**9, "eval_episodes": 4, "quiet": True}
    return mafqi.train(env, algo, **defaults | settings)


def train_policy(env, algo="vdn", **settings):
    return mafqi.load(train(env, algo, **settings).path, trust_code=True)


def play_episode(env, policy, seed=0):
    """The team's summed rewards, step by step, played as a user would."""
    observations, infos = env.reset(seed=seed)
    policy.reset()
    team_rewards = []
    while env.agents:
        actions = policy.act({agent: observations[agent] for agent in env.agents}, infos)
        observations, rewards, _, _, infos = env.step(actions)
        team_rewards.append(sum(rewards.values()))
    return team_rewards


class ConstantReward(ParallelEnv):
    """Constant observations, and a reward of 0.5 per agent and step until truncation. Q is 10 at gamma 0.9.

    Every step draws a new `bit`. It fails on an action that is outside its space.
    """

    metadata: ClassVar = {"name": "tiny"}
    possible_agents: ClassVar = ["a", "b"]
    length, terminates = 5, False
    agent_observation_space, agent_action_space = Box(0, 10, (1,)), Discrete(2)

    def observation_space(self, agent):
        return self.agent_observation_space

    def action_space(self, agent):
        return self.agent_action_space

    def get_observation(self, agent):
        return ONE

    def get_info(self, agent):
        return {}

    def compute_reward(self, agent, action):
        return 0.5

    def get_agents(self):
        return list(self.possible_agents)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.step_count, self.bit = 0, int(self.rng.integers(2))
        self.agents = self.get_agents()
        return {a: self.get_observation(a) for a in self.agents}, {a: self.get_info(a) for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        rewards = {agent: self.compute_reward(agent, action) for agent, action in actions.items()}
        self.step_count, self.bit = self.step_count + 1, int(self.rng.integers(2))
        done, remaining = self.step_count >= self.length, self.get_agents()
        reported = list(dict.fromkeys(self.agents + remaining))
        self.agents = [] if done else remaining
        return (
            {a: self.get_observation(a) for a in reported},
            {a: rewards.get(a, 0) for a in reported},
            {a: a not in remaining or (done and self.terminates) for a in reported},
            {a: a in remaining and done and not self.terminates for a in reported},
            {a: self.get_info(a) for a in reported},
        )


def make_variant(base=ConstantReward, **members):
    return type("Variant", (base,), members)


class FinalReward(ConstantReward):
    """Three steps that the agents can count, with a team reward of 1 on the last alone."""

    length, terminates = 3, True

    def get_observation(self, agent):
        return ONE * self.step_count

    def compute_reward(self, agent, action):
        return 0.5 * (self.step_count == 2)


class CopyBit(ConstantReward):
    """One step. Each agent earns 0.5 for the action that equals the observed bit."""

    length, terminates = 1, True

    def get_observation(self, agent):
        return ONE * self.bit

    def compute_reward(self, agent, action):
        return 0.5 * (action == self.bit)


class UnequalSpaces(ConstantReward):
    """Every reward is negative. The best is each agent's last action: -1 and -1 per step."""

    def observation_space(self, agent):
        return Box(0, 1, (1 if agent == "a" else 4,))

    def action_space(self, agent):
        return Discrete(2 if agent == "a" else 5)

    def get_observation(self, agent):
        return np.ones(self.observation_space(agent).shape, np.float32)

    def compute_reward(self, agent, action):
        return float(action - self.action_space(agent).n)


class OffsetActions(CopyBit):
    optimal_actions: ClassVar = {"a": [-2, 0], "b": [[1, 7], [2, 5]]}  # by bit
    spaces: ClassVar = {"a": Discrete(3, start=-2), "b": MultiDiscrete([2, 3], np.int32, start=[1, 5])}

    def action_space(self, agent):
        return self.spaces[agent]

    def compute_reward(self, agent, action):
        return 0.5 * np.array_equal(action, self.optimal_actions[agent][self.bit])


class NestedObservations(CopyBit):
    """The bit is encoded in a different kind of space for each agent, and no id is a string."""

    possible_agents: ClassVar = [7, ("team", 1), 0, frozenset()]
    spaces: ClassVar = [
        Discrete(2, start=5),
        Dict(
            [
                ("z", Box(0, 255, (2, 2, 3), np.uint8)),
                ("inner", Dict({"x": Box(0, 1, ()), 4: MultiBinary(2)})),
            ]
        ),
        Tuple([Box(0, 1, (1,)), MultiDiscrete([2, 3])]),
        Box(-np.inf, np.inf, (2, 3), np.float64),
    ]

    def get_index(self, agent):
        return self.possible_agents.index(agent)

    def observation_space(self, agent):
        return self.spaces[self.get_index(agent)]

    def get_observation(self, agent):
        image, grid = np.full((2, 2, 3), 200, np.uint8), np.zeros((2, 3))
        grid[1, 2] = self.bit
        nested = {"inner": {4: [0, 1], "x": 0.25 * self.bit}, "z": image}
        return [5 + self.bit, nested, ([0.5], np.array([1, 2 * self.bit])), grid.T.copy().T][
            self.get_index(agent)
        ]


class ReusedArrays(FinalReward):
    """Writes every observation and state into one array."""

    def __init__(self):
        self.array = np.zeros(1, np.float32)

    def get_observation(self, agent):
        self.array[0] = self.step_count
        return self.array

    def state(self):
        return self.array


class MaskedInInfo(ConstantReward):
    """Action 2 earns 5 and is allowed on the first of two steps only; action 0 is never allowed.

    The agents do not observe the step, so an unmasked target would use 5 on the second too, instead of 0.5.
    """

    length, terminates, agent_action_space = 2, True, Discrete(3)

    def get_mask(self):
        return [0, 1, int(self.step_count == 0)]

    def get_info(self, agent):
        return {"action_mask": self.get_mask()}

    def compute_reward(self, agent, action):
        assert self.get_mask()[action]
        return [None, 0.5, 5.0][action]


class MaskedInObservation(MaskedInInfo):
    def get_info(self, agent):
        return {}

    def get_observation(self, agent):
        return {"observation": ONE, "action_mask": np.array(self.get_mask(), np.int8)}


class DynamicAgents(ConstantReward):
    """a plays steps 0 and 1, b steps 0 to 3, and c steps 2 to 4. Each earns 1 for one action."""

    possible_agents: ClassVar = ["a", "b", "c"]
    terminates, agent_action_space = True, Discrete(3)

    def get_agents(self):
        return [
            a
            for a, is_present in (
                ("c", self.step_count >= 2),
                ("b", self.step_count < 4),
                ("a", self.step_count < 2),
            )
            if is_present
        ]

    def get_observation(self, agent):
        return ONE * self.step_count

    def compute_reward(self, agent, action):
        return float(action == "cab".index(agent))


class StateOnlyReward(CopyBit):
    """The team's reward is 2 * bit, which only state() contains."""

    def get_observation(self, agent):
        return ONE

    def compute_reward(self, agent, action):
        return self.bit

    def state(self):
        return ONE * self.bit


class TupleSpaces(gymnasium.Env):
    """The Tuple convention. Agent 0 earns 0.5 for action 1, and agent 1 for action 2, until step 4."""

    observation_space = Tuple([Box(0, 1, (1,))] * 2)
    action_space = Tuple([Discrete(2), Discrete(3)])

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return (ONE, ONE), self.get_info()

    def step(self, actions):
        self.step_count += 1
        return (ONE, ONE), self.compute_reward(actions), *self.get_flags(), self.get_info()

    def compute_reward(self, actions):
        return [0.5 * (actions[0] == 1), 0.5 * (actions[1] == 2)]

    def get_flags(self):
        return False, self.step_count == 4

    def get_info(self):
        return {}


class DictSpaces(gymnasium.Env):
    """One Dict entry per agent. Each earns 0.5 for action 1, in an episode of one step."""

    observation_space = Dict({0: Discrete(1), 1: Discrete(1)})
    action_space = Dict({0: Discrete(2), 1: Discrete(2)})

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return {0: 0, 1: 0}, {}

    def step(self, actions):
        self.step_count += 1
        rewards = {agent: 0.5 * action for agent, action in actions.items()}
        return {0: 0, 1: 0}, rewards, {0: True, 1: True}, {0: False, 1: False}, {}


class SmacStyle:
    """PyMARL's interface. Action 1 deals 1 damage, and 4 damage wins. The time limit is reported as done."""

    episode_limit = 4

    def reset(self):
        self.step_count = self.damage = 0

    def step(self, actions):
        damage = actions.count(1)
        self.step_count, self.damage = self.step_count + 1, self.damage + damage
        has_won = self.damage >= 4
        return damage, has_won or self.step_count >= self.episode_limit, {"battle_won": has_won}

    def get_obs(self):
        return [ONE * self.step_count] * 2

    def get_state(self):
        return [self.step_count, self.damage]

    def get_avail_actions(self):
        return [[1, 1, 0], [1, 1, 1]]
