"""Gymnasium envs whose Tuple or Dict spaces have one entry per agent, under the PettingZoo parallel API."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mafqi.agents.adapters.encoding import split_by_agent, split_infos
from mafqi.agents.adapters.smac_env import is_smac_style
from mafqi.agents.adapters.spaces import convert_space, format_one_line, get_subspaces
from mafqi.envs.errors import InputError

OLD_API_MESSAGE = (
    "The env follows the old Gym API. As in gymnasium, reset() must return (observations, infos), and "
    "step() must return (observations, rewards, terminated, truncated, infos)."
)


def validate_reset_result(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2 and not isinstance(result[1], np.ndarray)):
        raise InputError(OLD_API_MESSAGE)
    return result[0], result[1]


def _has_foraging_timed_out(env: Any) -> bool:
    return bool(env.current_step >= env._max_episode_steps and env.field.any())


def _has_warehouse_timed_out(env: Any) -> bool:
    counters = ((env._cur_steps, env.max_steps), (env._cur_inactive_steps, env.max_inactivity_steps))
    return any(limit and steps >= limit for steps, limit in counters)


# These packages report their time limits as termination.
_TIMEOUT_CHECKS = {"lbforaging": _has_foraging_timed_out, "rware": _has_warehouse_timed_out}


class GymnasiumParallelEnv(ParallelEnv[Any, Any, Any]):
    """Agents that are done keep acting until the last one is. A Dict observation omits absent agents."""

    def __init__(self, env: Any) -> None:
        action_space = convert_space(getattr(env, "action_space", None))
        observations = get_subspaces(convert_space(getattr(env, "observation_space", None)))
        actions = get_subspaces(action_space)
        if not actions or not observations or actions.keys() != observations.keys():
            raise InputError(
                f"This Gymnasium env acts as one agent, in {format_one_line(action_space)}. A team needs an "
                "observation_space and an action_space that are Tuples or Dicts with one entry per agent, "
                "or a PettingZoo parallel env."
            )
        self.env = env
        self._is_dict = isinstance(action_space, spaces.Dict)
        self.possible_agents = [key if self._is_dict else f"agent_{key}" for key in actions]
        self.observation_spaces = {
            a: observations[k] for a, k in zip(self.possible_agents, actions, strict=True)
        }
        self.action_spaces = dict(zip(self.possible_agents, actions.values(), strict=True))
        packages = [base.__module__.partition(".")[0] for base in type(env.unwrapped).__mro__]
        self._has_timed_out = next((_TIMEOUT_CHECKS[p] for p in packages if p in _TIMEOUT_CHECKS), None)
        self._is_smac_style = is_smac_style(env.unwrapped)  # as SMAClite is
        self._all_false = dict.fromkeys(self.possible_agents, False)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def observation_space(self, agent: Any) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: Any) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self._observe(*validate_reset_result(self.env.reset(seed=seed, options=options)))

    def step(self, actions: dict[Any, Any]) -> Any:
        agents = self.possible_agents
        result = self.env.step(actions if self._is_dict else tuple([actions[agent] for agent in agents]))
        if len(result) != 5:
            raise InputError(OLD_API_MESSAGE)
        observations, rewards, terminated, truncated, info = result
        observations, infos = self._observe(observations, info)
        if not isinstance(rewards, list | tuple | Mapping):
            rewards = np.ravel(np.asarray(rewards))
        is_team_reward = len(rewards) == 1 < len(agents) and not isinstance(rewards, Mapping)
        is_running = terminated is False and truncated is False
        return (
            observations,
            {"__all__": rewards[0]} if is_team_reward else split_by_agent(agents, rewards, "rewards"),
            *((self._all_false, self._all_false) if is_running else self._split_flags(terminated, truncated)),
            infos,
        )

    def _observe(self, observations: Any, info: Any) -> tuple[dict[Any, Any], Any]:
        agents = self.possible_agents
        observations = split_by_agent(agents, observations, "observations")
        if self._is_smac_style and isinstance(info, Mapping):
            info = {"action_mask": self.unwrapped.get_avail_actions(), **info}
        self.agents = [agent for agent in agents if agent in observations] or agents
        return observations, split_infos(agents, info)

    def _split_flags(self, terminated: Any, truncated: Any) -> tuple[dict[Any, bool], dict[Any, bool]]:
        """Every agent's flags, from flags that are the team's or come one per agent."""
        terminated, truncated = (
            [flags.get(agent) or flags.get("__all__", False) for agent in self.agents]
            if isinstance(flags, Mapping)
            else np.ravel(flags)
            for flags in (terminated, truncated)
        )
        if not np.logical_or(terminated, truncated).all():
            return self._all_false, self._all_false
        self.agents = []
        all_true = dict.fromkeys(self.possible_agents, True)
        has_timed_out = self._has_timed_out is not None and self._has_timed_out(self.unwrapped)
        is_terminal = all(terminated) and not has_timed_out
        return (all_true, self._all_false) if is_terminal else (self._all_false, all_true)

    def state(self) -> Any:
        if self._is_smac_style and hasattr(self.unwrapped, "get_state"):
            return self.unwrapped.get_state()
        env = self.env
        while not hasattr(type(env), "state") and env is not env.unwrapped:
            env = env.env
        if not callable(get_state := getattr(env, "state", None)):
            raise NotImplementedError
        return get_state()

    def render(self) -> Any:
        # lbforaging and rware take the mode here, and ignore their render_mode.
        if "mode" in inspect.signature(self.unwrapped.render).parameters:
            return self.unwrapped.render(mode=self.env.render_mode or "rgb_array")
        return self.env.render()

    def close(self) -> None:
        self.env.close()
