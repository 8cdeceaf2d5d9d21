"""Training some of an env's agents against the others, and detecting when that is needed."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from mafqi.agents.adapters.actions import DISCRETE_SPACES, ActionCodec
from mafqi.agents.adapters.encoding import find_action_mask
from mafqi.agents.adapters.gymnasium_env import OLD_API_MESSAGE, validate_reset_result
from mafqi.agents.adapters.spaces import convert_space, iterate_leaves
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

# Called once per episode. The function that it returns maps (observations, infos) to actions, as dicts.
OthersFactory = Callable[[], Callable[[Any, Any], Any]]

_MAX_MONITORED_STEPS = 1 << 15
_MIN_CANCELLING_STEPS = 5


@dataclass(frozen=True)
class TeamSelection:
    pattern: str
    others: OthersFactory | None = None  # None plays uniformly among the allowed actions

    def select_agents(self, agents: Sequence[Any]) -> list[Any]:
        members = [agent for agent in agents if fnmatchcase(str(agent), self.pattern)]
        if not members:
            raise InputError(f"--team {self.pattern!r} matches none of the agents: {[*map(str, agents)]}.")
        if self.others is not None and len(members) == len(agents):
            raise InputError(f"--team {self.pattern!r} matches every agent, so --others has none to play.")
        return members


def request_actions(policy: Callable[[Any, Any], Any], observations: Any, infos: Any) -> dict[Any, Any]:
    actions = policy(observations, infos)
    if not (isinstance(actions, Mapping) and all(agent in actions for agent in observations)):
        raise InputError(f"--others returned {actions!r:.200}; expected a dict with keys {[*observations]}.")
    return {agent: actions[agent] for agent in observations}


class TeamEnv:
    """A parallel env with only the selected agents. Its episode ends when none of them is left."""

    def __init__(self, env: Any, selection: TeamSelection) -> None:
        self.env, self._make_policy = env, selection.others
        self.possible_agents = selection.select_agents(env.possible_agents)
        self._other_spaces = {
            agent: copy.deepcopy(convert_space(env.action_space(agent)))
            for agent in env.possible_agents
            if agent not in self.possible_agents
        }
        self._codecs = {
            agent: ActionCodec(space)
            for agent, space in self._other_spaces.items()
            if all(isinstance(leaf, DISCRETE_SPACES) for leaf in iterate_leaves(space))
        }
        self._rng = np.random.default_rng()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    @property
    def agents(self) -> list[Any]:
        return [agent for agent in self.env.agents if agent not in self._other_spaces]

    def reset(self, seed: int | None = None) -> Any:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 1])  # the env may use default_rng(seed)
            for space in self._other_spaces.values():
                space.seed(int(self._rng.integers(2**31)))
        self._policy = self._make_policy and self._make_policy()
        self._observations, self._infos = validate_reset_result(self.env.reset(seed=seed))
        return self._observations, self._drop_others(self._infos)

    def step(self, actions: dict[Any, Any]) -> Any:
        others = [agent for agent in self.env.agents if agent in self._other_spaces]
        observations = {agent: self._observations[agent] for agent in others if agent in self._observations}
        infos = {agent: (self._infos or {}).get(agent, {}) for agent in observations}
        if self._policy and observations:
            actions = actions | request_actions(self._policy, observations, infos)
        for agent in others:
            if agent not in actions:
                actions[agent] = self._sample_action(agent, observations.get(agent), infos.get(agent))
        result = self.env.step({agent: actions[agent] for agent in self.env.agents})
        if len(result) != 5:
            raise InputError(OLD_API_MESSAGE)
        self._observations, rewards, terminated, truncated, self._infos = result
        rewards = self._drop_others(rewards)
        return self._observations, rewards, terminated, truncated, self._drop_others(self._infos)

    def _drop_others(self, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if key not in self._other_spaces}

    def _sample_action(self, agent: Any, observation: Any, info: Any) -> Any:
        if (codec := self._codecs.get(agent)) is None:
            return self._other_spaces[agent].sample()
        allowed = np.flatnonzero(codec.encode_mask(find_action_mask(observation, info)))
        return codec.decode(int(allowed[self._rng.integers(len(allowed))]) if len(allowed) else 0)


class OpposedRewardMonitor:
    """Warns once if, early in a run, one agent's gains are another's losses."""

    def __init__(self, names: list[str]) -> None:
        self._names, self._step_count, self._next_check = names, 0, 16
        self._rewards: list[Array] = []
        self.is_active = len(names) > 1

    def record(self, agent_rewards: Array) -> None:
        """`agent_rewards` has axes (env, agent)."""
        self._rewards.append(agent_rewards.astype(np.float32))
        self._step_count += len(agent_rewards)
        if self._step_count < self._next_check:
            return
        self._next_check = 2 * self._step_count
        pair = find_opposed_pair(np.concatenate(self._rewards))
        if pair or self._step_count >= _MAX_MONITORED_STEPS:
            self.is_active, self._rewards = False, []
        if pair:
            first, second = (self._names[index] for index in pair)
            pattern = first.rstrip("0123456789") + "*" if first[-1].isdigit() and first[:-1] else first
            warnings.warn(
                f"The rewards of {first} and {second} are opposed, so they cancel in the team's reward. "
                f"Select the agents that learn with --team GLOB, such as --team '{pattern}'"
                ", or keep them all with --team '*'.",
                stacklevel=1,
            )


def find_opposed_pair(rewards: Array) -> tuple[int, int] | None:
    """Two agents whose rewards (step, agent) are anticorrelated, and mostly cancel when both are nonzero.

    Either condition alone also holds in cooperative envs: where agents share a resource, or where one
    has a constant cost.
    """
    if not (np.isfinite(rewards).all() and ((rewards.max(1) > 0) & (rewards.min(1) < 0)).any()):
        return None
    with np.errstate(invalid="ignore", divide="ignore"):
        correlations = np.nan_to_num(np.corrcoef(rewards.T))
    first, second = sorted(divmod(int(correlations.argmin()), len(correlations)))
    both = rewards[(rewards[:, first] != 0) & (rewards[:, second] != 0)]
    cancelling_count = np.isclose(both[:, first], -both[:, second], atol=0).sum()
    is_opposed = correlations[first, second] < -0.5 and cancelling_count >= len(both) / 2
    return (first, second) if is_opposed and cancelling_count >= _MIN_CANCELLING_STEPS else None
