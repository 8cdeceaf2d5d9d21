"""PettingZoo parallel envs, stepped one after another into NumPy arrays. Worker processes run this too."""

import contextlib
import warnings
import zlib
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import numpy as np

from mafqi.agents.adapters.encoding import write_agent
from mafqi.agents.adapters.gymnasium_env import OLD_API_MESSAGE, validate_reset_result
from mafqi.agents.adapters.infos import extract_numbers
from mafqi.agents.adapters.spaces import format_one_line
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

_PROBE_STEP_COUNT = 8

# The bytes of one record per env, which cross a pipe faster than arrays, and the infos of ended episodes.
BatchResult = tuple[bytes, dict[int, dict[str, float]]]


def make_record_dtype(spec: TeamSpec, with_state: bool) -> np.dtype[Any]:
    """The fields of TimeStep for one env."""
    fields = [
        ("observations", spec.observation_dtype, (spec.n_agents, spec.observation_size)),
        ("action_mask", bool, (spec.n_agents, spec.n_actions)),
        ("agent_mask", bool, (spec.n_agents,)),
        ("state", spec.state_dtype, (spec.state_size if with_state else 0,)),
        ("reward", float, ()),
        ("terminated", bool, ()),
        ("truncated", bool, ()),
        ("agent_rewards", float, (spec.n_agents,)),
    ]
    return np.dtype(fields, align=True)


class EnvBatch:
    """`make_env` returns a parallel env."""

    def __init__(
        self, make_env: Callable[[], Any], spec: TeamSpec, num_envs: int, with_state: bool, team_reward: str
    ) -> None:
        self.records = np.zeros(num_envs, make_record_dtype(spec, with_state))
        with contextlib.ExitStack() as stack:
            self.envs = [stack.enter_context(contextlib.closing(make_env())) for _ in range(num_envs)]
            self.close = stack.pop_all().close
        self._writers = [
            _RecordWriter(env, spec, self.records[index : index + 1], team_reward == "mean")
            for index, env in enumerate(self.envs)
        ]

    def reset(self, seeds: dict[int, int | None]) -> BatchResult:
        """Start an episode in each env whose index is a key. A seed of None continues its random stream."""
        self._clear_outcomes()
        for index, seed in seeds.items():
            self._writers[index].reset(seed)
        return self.records.tobytes(), {}

    def step(self, actions: list[list[int]]) -> BatchResult:
        self._clear_outcomes()
        infos = [writer.step(indices) for writer, indices in zip(self._writers, actions, strict=True)]
        return self.records.tobytes(), {index: info for index, info in enumerate(infos) if info}

    def render(self) -> Any:
        return self.envs[0].render()

    def _clear_outcomes(self) -> None:
        for name in ("reward", "terminated", "truncated", "agent_rewards"):
            self.records[name] = 0


def probe_env(make_env: Callable[[], Any], spec: TeamSpec) -> tuple[float, int]:
    """The median seconds per step over a few steps of a new env, and a checksum of those steps."""
    durations = []
    with contextlib.closing(EnvBatch(make_env, spec, 1, False, "sum")) as batch:
        checksum = zlib.crc32(batch.reset({0: 0})[0])
        for _ in range(_PROBE_STEP_COUNT):
            actions = batch.records["action_mask"].argmax(-1).tolist()
            start = perf_counter()
            checksum = zlib.crc32(batch.step(actions)[0], checksum)
            if batch.records["terminated"][0] or batch.records["truncated"][0]:
                batch.reset({0: None})
            durations.append(perf_counter() - start)
    return float(np.median(durations)), checksum


def make_verified_batch(
    checksum: int | None, make_env: Callable[[], Any], spec: TeamSpec, *args: Any
) -> EnvBatch:
    """A worker misses any change that the parent made to an installed package. The checksum detects it."""
    if checksum is not None and probe_env(make_env, spec)[1] != checksum:
        raise RuntimeError("its first steps there differ from those in the main process")
    return EnvBatch(make_env, spec, *args)


class _RecordWriter:
    """Steps one env, and keeps its record up to date."""

    def __init__(self, env: Any, spec: TeamSpec, record: Array, use_mean_reward: bool) -> None:
        self.env, self.spec, self.record, self.use_mean_reward = env, spec, record, use_mean_reward
        self.observations, self.action_mask, self.agent_mask, self.state, self.agent_rewards = (
            record[name][0]
            for name in ("observations", "action_mask", "agent_mask", "state", "agent_rewards")
        )
        self.reward = record["reward"]
        self.default_mask = np.arange(spec.n_actions) == 0
        self.agent_indices = {agent: index for index, agent in enumerate(env.possible_agents)}
        self.decoders = [codec.decode for codec in spec.action_codecs]
        self.active_agents: list[Any] = []
        self.done_agents: list[Any] = []  # done, but still listed in env.agents

    def reset(self, seed: int | None) -> None:
        observations, infos = validate_reset_result(self.env.reset(seed=seed))
        self.active_agents, self.done_agents = list(getattr(self.env, "agents", ())), []
        if not self.active_agents:
            raise InputError("The env has no agents after reset(). Set self.agents there.")
        self._write_step(observations, infos)

    def step(self, action_indices: list[int]) -> dict[str, float] | None:
        """Returns the numeric infos if the episode ended."""
        indices, previous_agents, done_agents = self.agent_indices, self.active_agents, self.done_agents
        actions = {a: self.decoders[indices[a]](action_indices[indices[a]]) for a in previous_agents}
        for agent in done_agents:
            actions[agent] = self.decoders[indices[agent]](0)
        result = self.env.step(actions)
        if len(result) != 5:
            raise InputError(OLD_API_MESSAGE)
        observations, rewards, terminated, truncated, infos = result
        terminated, truncated = self._expand_flags(terminated), self._expand_flags(truncated)
        self._write_rewards(rewards)
        listed = self.env.agents
        active = [a for a in listed if not (terminated.get(a, a in done_agents) or truncated.get(a))]
        self.active_agents = active
        self.done_agents = [a for a in listed if a not in active] if len(listed) > len(active) else []
        if active:
            self._write_step(observations, infos)
            return None
        # Agents that only the time limit stopped would have continued, so the team bootstraps from them.
        if truncated_agents := [a for a in previous_agents if truncated.get(a) and not terminated.get(a)]:
            self.record["truncated"] = True
            self._write_truncated_step(truncated_agents, observations, infos)
        else:
            self.record["terminated"] = True
            self._clear_agents()
            self.state.fill(0)
        return extract_numbers(infos, indices)

    def _expand_flags(self, flags: Any) -> Any:
        if type(flags) is not dict and not isinstance(flags, Mapping):
            raise InputError("env.step()'s terminated and truncated must be dicts, with a flag per agent.")
        # RLlib's key for the whole team.
        return dict.fromkeys(self.agent_indices, True) if flags.get("__all__") else flags

    def _write_rewards(self, rewards: Any) -> None:
        total, count = 0.0, 0
        try:
            for agent, value in rewards.items():
                reward = value if type(value) is float else np.asarray(value, float).item()
                if (index := self.agent_indices.get(agent)) is not None:
                    self.agent_rewards[index] = reward
                elif agent == "__all__" and len(rewards) > 1:
                    continue  # a summary of the other entries
                total, count = total + reward, count + 1
        except (AttributeError, TypeError, ValueError):
            raise InputError(
                f"env.step() returned rewards={format_one_line(rewards):.200}; expected a dict of scalars."
            ) from None
        self.reward[0] = total / count if self.use_mean_reward and count else total

    def _clear_agents(self) -> None:
        self.observations.fill(0)
        self.agent_mask.fill(False)
        self.action_mask[:] = self.default_mask

    def _write_agents(self, agents: list[Any], observations: Any, infos: Any) -> None:
        for agent in agents:
            if (index := self.agent_indices.get(agent)) is None:
                raise InputError(f"The env's agent {agent!r} is not in its possible_agents. Add it there.")
            if agent not in observations:
                raise InputError(f"The env lists {agent!r} in agents, but returned no observation for it.")
            info = infos.get(agent) if infos else None
            write_agent(self.spec, index, observations[agent], info, self.observations, self.action_mask)
            self.agent_mask[index] = True

    def _write_step(self, observations: Any, infos: Any) -> None:
        self._clear_agents()
        self._write_agents(self.active_agents, observations, infos)
        if self.state.size:
            self.state[:] = self.spec.flatten_state(self.env.state())

    def _write_truncated_step(self, agents: list[Any], observations: Any, infos: Any) -> None:
        """Many envs have discarded part of the last step by now. The previous step's values replace it."""
        previous_observations, previous_mask = self.observations.copy(), self.action_mask.copy()
        self._clear_agents()
        indices = [self.agent_indices[agent] for agent in agents]
        self.agent_mask[indices] = True
        self.action_mask[indices] = previous_mask[indices]  # kept where the last mask allows nothing
        self._write_agents([agent for agent in agents if agent in observations], observations, infos)
        if missing := [self.agent_indices[agent] for agent in agents if agent not in observations]:
            _warn_missing("observation")
            self.observations[missing] = previous_observations[missing]
        if self.state.size:
            try:
                self.state[:] = self.spec.flatten_state(self.env.state())
            except Exception:
                _warn_missing("state()")


def _warn_missing(name: str) -> None:
    warnings.warn(
        f"The env returned no {name} at its time limit, so the previous one is used. "
        "Return it on the last step too, for exact targets.",
        stacklevel=1,
    )
