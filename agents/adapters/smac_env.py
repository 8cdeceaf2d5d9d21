"""Envs with the interface of SMAC and PyMARL, under the PettingZoo parallel API."""

import inspect
from typing import Any

import numpy as np
from gymnasium import spaces

from mafqi.agents.adapters.encoding import split_by_agent, split_infos
from mafqi.agents.adapters.spaces import make_unbounded_box
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array


def is_smac_style(env: Any) -> bool:
    return all(callable(getattr(env, name, None)) for name in ("get_obs", "get_avail_actions"))


def _convert_to_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else np.asarray(value, np.float32)


class SmacParallelEnv:
    """Dead units stay present: the env gives each of them one allowed action."""

    def __init__(self, env: Any) -> None:
        self.unwrapped = env
        env.reset()  # PyMARL's envs have no spaces, so the first observations define them
        observations, masks = [*map(_convert_to_array, env.get_obs())], env.get_avail_actions()
        agents = self.possible_agents = [f"agent_{index}" for index in range(len(observations))]
        boxes = [make_unbounded_box(observation.shape, observation.dtype) for observation in observations]
        self.observation_space = dict(zip(agents, boxes, strict=True)).get
        self.action_space = split_by_agent(
            agents, [spaces.Discrete(len(mask)) for mask in masks], "masks"
        ).get
        self._episode_limit = getattr(env, "episode_limit", None)
        if self._episode_limit is None and hasattr(env, "get_env_info"):
            self._episode_limit = env.get_env_info().get("episode_limit")

    def reset(self, seed: int | None = None) -> Any:
        env = self.unwrapped
        if seed is not None and "seed" in inspect.signature(env.reset).parameters:
            env.reset(seed=seed)
        else:
            # SMAC's own seed() takes no argument: it returns the seed of the constructor.
            set_seed = getattr(env, "seed", None)
            if seed is not None and callable(set_seed) and inspect.signature(set_seed).parameters:
                set_seed(seed)
            env.reset()
        self.agents, self._step_count = self.possible_agents, 0
        return self._observe({})

    def step(self, actions: dict[str, int]) -> Any:
        agents = self.possible_agents
        match self.unwrapped.step([actions[agent] for agent in agents]):
            case (reward, is_done, info):
                is_truncated = False
            case (_, reward, is_done, is_truncated, info):  # EPyMARL
                pass
            case _:
                raise InputError("A SMAC-style env's step() must return (reward, terminated, info).")
        self._step_count += 1
        observations, infos = self._observe(info or {})
        if infos.get("episode_limit"):
            is_done, is_truncated = False, True
        elif self._episode_limit and self._step_count >= self._episode_limit:
            # SMAC reports its time limit as termination, with no flag by default.
            can_act = any(np.any(mask[1:]) for mask in infos["action_mask"])
            is_done, is_truncated = is_done and bool(infos.get("battle_won") or not can_act), True
        if is_done or is_truncated:
            self.agents = []
        rewards = {"__all__": reward} if np.size(reward) == 1 else split_by_agent(agents, reward, "rewards")
        return observations, rewards, {"__all__": is_done}, {"__all__": is_truncated}, infos

    def _observe(self, info: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        agents, env = self.possible_agents, self.unwrapped
        infos = split_infos(agents, {**info, "action_mask": env.get_avail_actions()})
        return split_by_agent(agents, env.get_obs(), "observations"), infos

    def state(self) -> Array:
        if not hasattr(self.unwrapped, "get_state"):
            raise NotImplementedError
        return _convert_to_array(self.unwrapped.get_state())

    def render(self) -> Any:
        render: Any = getattr(self.unwrapped, "render", lambda: None)
        return render(mode="rgb_array") if "mode" in inspect.signature(render).parameters else render()

    def close(self) -> None:
        if hasattr(self.unwrapped, "close"):
            self.unwrapped.close()
