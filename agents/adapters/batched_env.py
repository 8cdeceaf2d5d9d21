"""The VectorEnv of libraries that step all their envs in one call."""

import importlib
import io
import sys
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
from gymnasium import spaces
from torch import Tensor

from mafqi.agents.adapters.infos import add_success
from mafqi.agents.adapters.spaces import MISMATCH_ERRORS
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.adapters.teams import OpposedRewardMonitor, TeamSelection, request_actions
from mafqi.agents.adapters.vector_env import TimeStep
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array


class Observed(NamedTuple):
    """The first four fields of TimeStep, for every agent of the env."""

    observations: Tensor
    action_mask: Tensor
    agent_mask: Tensor
    state: Tensor


class Outcome(NamedTuple):
    agent_rewards: Tensor  # (env, agent)
    terminated: Tensor
    truncated: Tensor
    info: dict[str, Tensor]  # (env,) or (env, agent)


class Simulator(Protocol):
    def reset(self, seed: int) -> Observed: ...
    def reset_envs(self, env_mask: Tensor) -> Observed: ...
    def step(self, actions: Tensor) -> tuple[Observed, Outcome]: ...
    def render(self) -> Array: ...
    def close(self) -> None: ...


class BatchedSource(NamedTuple):
    """What an adapter's `open_source(name, env_args)` returns."""

    spec: TeamSpec
    make_simulator: Callable[[int, torch.device], Simulator]  # takes num_envs and the device
    notes: list[str]
    is_reward_shared: bool = False  # every agent receives the team's reward, which counts once


def import_extra(name: str) -> ModuleType:
    """Import the package of the optional extra `name`, without the banners that it prints."""
    # JaxMARL resets sys.stdout to sys.__stdout__, and its banner would then corrupt the output of --json.
    streams = {key: getattr(sys, key) for key in ("stdout", "stderr", "__stdout__", "__stderr__")}
    vars(sys).update(dict.fromkeys(streams, io.StringIO()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"{name}: envs need {error.name}. Install it: pip install 'mafqi[{name}]'") from None
    finally:
        vars(sys).update(streams)


def select_team(spec: TeamSpec, selection: TeamSelection | None) -> TeamSpec:
    if selection is None:
        return spec
    names = selection.select_agents(spec.names)
    return replace(
        spec,
        names=names,
        observation_spaces=[spec.observation_spaces[spec.agent_indices[name]] for name in names],
        action_spaces=[spec.action_spaces[spec.agent_indices[name]] for name in names],
    )


class BatchedVectorEnv:
    def __init__(
        self,
        source: BatchedSource,
        selection: TeamSelection | None,
        num_envs: int,
        *,
        with_state: bool = False,
        team_reward: str = "sum",
        device: str | torch.device = "cpu",
        monitor: OpposedRewardMonitor | None = None,
    ) -> None:
        self.spec, self.num_envs = select_team(source.spec, selection), num_envs
        self.device, self._with_state, self._monitor = device, with_state, monitor
        self._use_mean_reward = team_reward == "mean" or source.is_reward_shared
        self._simulator = source.make_simulator(num_envs, torch.device(device))
        self.render, self.close = self._simulator.render, self._simulator.close
        self._members: Any = slice(None)
        self._others = None
        if selection and self.spec.n_agents < source.spec.n_agents:
            self._members = [source.spec.agent_indices[name] for name in self.spec.names]
            self._others = _OtherAgents(source.spec, self._members, selection, num_envs)

    def reset(self, seed: int) -> TimeStep:
        if self._others:
            self._others.generator.manual_seed(seed)
            self._others.reset_envs([True] * self.num_envs)
        return self._make_start(self._simulator.reset(seed))

    def reset_envs(self, env_mask: Tensor) -> TimeStep:
        if self._others:
            self._others.reset_envs(env_mask.tolist())
        return self._make_start(self._simulator.reset_envs(env_mask))

    def step(self, actions: Tensor) -> TimeStep:
        if self._others:
            all_actions = self._others.act(self._observed).to(actions)
            all_actions[:, self._members] = actions
            actions = all_actions
        observed, (rewards, terminated, truncated, info) = self._simulator.step(actions)
        if self._monitor and self._monitor.is_active:
            self._monitor.record(rewards.cpu().numpy())
        if self._others:
            terminated = terminated | ~observed.agent_mask[:, self._members].any(1)
            truncated = truncated & ~terminated
        rewards = rewards[:, self._members].double()
        reward = rewards.mean(1) if self._use_mean_reward else rewards.sum(1)
        has_ended = terminated | truncated
        for key, values in info.items():
            mean = values.double() if values.ndim == 1 else values[:, self._members].double().nanmean(1)
            info[key] = mean.where(has_ended, torch.nan).to(self.device)
        outcome = (tensor.to(self.device) for tensor in (reward, terminated, truncated, rewards))
        return TimeStep._make((*self._select(observed), *outcome, add_success(info)))

    def _make_start(self, observed: Observed) -> TimeStep:
        reward = torch.zeros(self.num_envs, dtype=torch.float64, device=self.device)
        flags, rewards = reward.bool(), reward[:, None].expand(-1, self.spec.n_agents)
        return TimeStep._make((*self._select(observed), reward, flags, flags, rewards, {}))

    def _select(self, observed: Observed) -> list[Tensor]:
        self._observed = observed
        observations, action_mask, agent_mask, state = observed
        if self._others:
            observations = observations[:, self._members, : self.spec.observation_size]
            observations = observations.to(getattr(torch, self.spec.observation_dtype))
            action_mask = action_mask[:, self._members, : self.spec.n_actions]
            agent_mask = agent_mask[:, self._members]
        tensors = (observations, action_mask, agent_mask, state if self._with_state else state[:, :0])
        return [tensor.to(self.device) for tensor in tensors]


class _OtherAgents:
    """Selects actions for the agents outside the team."""

    def __init__(self, spec: TeamSpec, members: list[int], selection: TeamSelection, num_envs: int) -> None:
        self.spec, self.make_policy, self.generator = spec, selection.others, torch.Generator()
        self.indices = [index for index in range(spec.n_agents) if index not in members]
        self.policies: list[Any] = [None] * num_envs

    def reset_envs(self, env_mask: list[bool]) -> None:
        if self.make_policy:
            pairs = zip(env_mask, self.policies, strict=True)
            self.policies = [self.make_policy() if is_reset else policy for is_reset, policy in pairs]

    def act(self, observed: Observed) -> Tensor:
        masks = observed.action_mask.cpu()
        actions = (torch.rand(masks.shape, generator=self.generator) + masks).argmax(-1)
        if not self.make_policy:
            return actions
        spec, arrays = self.spec, [tensor.cpu().numpy() for tensor in observed[:3]]
        for row, policy, features, mask, is_present in zip(
            actions.numpy(), self.policies, *arrays, strict=True
        ):
            present = {spec.names[index]: index for index in self.indices if is_present[index]}
            observations = {
                name: spaces.unflatten(
                    spec.observation_spaces[i], features[i, : spec.observation_sizes[i]].copy()
                )
                for name, i in present.items()
            }
            infos = {
                n: {"action_mask": mask[i, : spec.action_counts[i]].astype("int8")}
                for n, i in present.items()
            }
            for name, action in (request_actions(policy, observations, infos) if present else {}).items():
                codec = spec.action_codecs[present[name]]
                try:
                    row[present[name]] = codec.encode(action)
                except MISMATCH_ERRORS:
                    raise InputError(
                        f"--others gave {name} {action!r}, which is not in {codec.space}."
                    ) from None
        return actions
