"""VMAS scenarios, which are batched in torch."""

import contextlib
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor

from mafqi.agents.adapters.batched_env import BatchedSource, Observed, Outcome, import_extra
from mafqi.agents.adapters.parallel_env import describe_findings
from mafqi.agents.adapters.spaces import format_one_line
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array

_DEFAULT_MAX_STEPS = 100  # VMAS has no time limit by default, and many scenarios never terminate
_FIXED_ARGUMENTS = {"continuous_actions": False, "multidiscrete_actions": False, "dict_spaces": False}


def open_source(name: str, env_args: dict[str, Any]) -> BatchedSource:
    vmas = import_extra("vmas")
    if name not in (scenarios := [*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios]):
        raise make_unknown_error("VMAS scenario", name, scenarios)
    for key, value in env_args.items():
        if (
            key in ("num_envs", "device", "seed", "terminated_truncated")
            or _FIXED_ARGUMENTS.get(key, value) != value
        ):
            raise InputError(f"mafqi sets VMAS's {key} itself. Remove --env-arg {key}.")
    arguments = {"max_steps": _DEFAULT_MAX_STEPS, **env_args, **_FIXED_ARGUMENTS}
    make_env = partial(vmas.make_env, name, seed=0, terminated_truncated=True, **arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Scenario kwargs")  # VMAS only warns of a misspelled parameter
        try:
            env = make_env(num_envs=1)
        except UserWarning as warning:
            cause = format_one_line(warning).partition(" This will")[0]
            raise InputError(f"{cause} Check each --env-arg against vmas:{name}.") from None
    spec = TeamSpec.from_spaces([agent.name for agent in env.agents], env.observation_space, env.action_space)
    notes = [*describe_findings(False, 0), f"Episodes are truncated at max_steps={arguments['max_steps']}."]
    return BatchedSource(spec, partial(VmasSimulator, make_env, spec), notes)


def _flatten(space: Space[Any], observation: Any) -> Tensor:
    if isinstance(space, spaces.Dict):
        return torch.cat([_flatten(part, observation[key]) for key, part in space.spaces.items()], 1)
    flattened: Tensor = observation.reshape(len(observation), -1)
    return flattened


class VmasSimulator:
    def __init__(self, make_env: Any, spec: TeamSpec, num_envs: int, device: torch.device) -> None:
        self._spec, self._device = spec, device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._env = make_env(num_envs=num_envs, device=device)
            self._save_random_state()
        self._action_mask = torch.tensor(spec.action_mask, device=device).repeat(num_envs, 1, 1)
        self._agent_mask = self._action_mask.any(2)

    def reset(self, seed: int) -> Observed:
        with self._use_own_random_state():
            return self._observe(self._env.reset(seed=seed % 2**32))

    def reset_envs(self, env_mask: Tensor) -> Observed:
        indices = env_mask.nonzero()[:, 0].tolist()
        with self._use_own_random_state():
            if len(indices) == len(env_mask):
                return self._observe(self._env.reset())
            for index in indices:
                self._env.reset_at(index, return_observations=False)
            (observations,) = self._env.get_from_scenario(True, False, False, False)
        return self._observe(observations, env_mask.to(self._device))

    def step(self, actions: Tensor) -> tuple[Observed, Outcome]:
        with self._use_own_random_state():
            observations, rewards, terminated, truncated, infos = self._env.step([*actions.split(1, 1)])
        info: dict[str, Tensor] = {}
        if (terminated | truncated).any():
            for index, agent_info in enumerate(infos):
                for key, value in agent_info.items():
                    if isinstance(value, Tensor) and value.numel() == len(actions):
                        missing = torch.full(actions.shape, torch.nan, device=self._device)
                        info.setdefault(key, missing)[:, index] = value.ravel()
        agent_rewards = torch.stack([reward.ravel() for reward in rewards], 1)
        return self._observe(observations), Outcome(agent_rewards, terminated, truncated & ~terminated, info)

    def render(self) -> Array:
        frame: Array = self._env.render(mode="rgb_array")
        return frame

    def close(self) -> None:
        if self._env.viewer is not None:
            self._env.viewer.close()

    def _observe(self, observations: list[Any], env_mask: Tensor | None = None) -> Observed:
        shape = (*self._agent_mask.shape, self._spec.observation_size)
        padded = torch.zeros(shape, dtype=torch.float32, device=self._device)
        for index, space in enumerate(self._spec.observation_spaces):
            padded[:, index, : self._spec.observation_sizes[index]] = _flatten(space, observations[index])
        if env_mask is not None:  # some scenarios add new noise to every observation that they compute
            padded = padded.where(env_mask[:, None, None], self._observations)
        self._observations: Tensor = padded
        return Observed(padded, self._action_mask, self._agent_mask, padded[:, 0, :0])

    @contextlib.contextmanager
    def _use_own_random_state(self) -> Iterator[None]:
        """All VMAS envs share one random state, so seeding an evaluation env would reseed training."""
        is_cuda = self._device.type == "cuda"
        with torch.random.fork_rng([self._device], enabled=is_cuda):
            self._env.vmas_random_state[:] = self._cpu_random_state
            if is_cuda:
                torch.cuda.set_rng_state(self._cuda_random_state, self._device)
            yield
            self._save_random_state()

    def _save_random_state(self) -> None:
        self._cpu_random_state = list(self._env.vmas_random_state)
        if self._device.type == "cuda":
            self._cuda_random_state = torch.cuda.get_rng_state(self._device)
