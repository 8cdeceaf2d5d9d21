"""Two ways to write a log: by wrapping a PettingZoo env, and from arrays of episodes."""

import os
import secrets
import sys
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from pettingzoo.utils.wrappers import BaseParallelWrapper

from mafqi.agents.adapters.env_batch import EnvBatch
from mafqi.agents.adapters.parallel_env import convert_to_parallel, read_spec
from mafqi.agents.adapters.spaces import MISMATCH_ERRORS
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.dataset import Dataset, write_dataset
from mafqi.agents.data.episode_arrays import convert_episodes
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array
from mafqi.runs import files
from mafqi.runs.files import PathLike

_TEAM_REWARDS = ("sum", "mean")
_RECORD_FIELDS = {
    "observations": "observations",
    "states": "state",
    "masks": "action_mask",
    "present": "agent_mask",
}


def write_log(
    path: PathLike,
    observations: Any,
    actions: Any,
    rewards: Any,
    terminated: Any,
    truncated: Any = None,
    *,
    states: Any = None,
    masks: Any = None,
    present: Any = None,
    lengths: Any = None,
    n_actions: int | None = None,
    team_reward: str = "sum",
) -> None:
    """Write a log from arrays with the leading axes (episode, time). docs/datasets.md lists their shapes."""
    output_path = _validate_arguments(path, team_reward)
    arrays = {"observations": observations, "actions": actions, "rewards": rewards, "terminated": terminated}
    optional = {"truncated": truncated, "states": states, "masks": masks, "present": present}
    arrays |= {name: array for name, array in optional.items() if array is not None}
    _write_new_file(output_path, *convert_episodes(arrays, lengths, n_actions, team_reward))


class LogRecorder(BaseParallelWrapper[Any, Any, Any]):
    """A parallel env that keeps its transitions, and writes them to `path` when it is closed.

    If it is never closed, it writes them when it is collected or when Python exits.
    """

    def __init__(self, env: Any, path: PathLike, team_reward: str = "sum") -> None:
        output_path = _validate_arguments(path, team_reward)
        super().__init__(convert_to_parallel(env))
        self._recording = _Recording(self.env, team_reward)
        self._write_once = weakref.finalize(self, self._recording.write_unclosed, output_path)
        self._path = output_path

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._check_open()
        result = self.env.reset(seed=seed, options=options)
        self._recording.add_reset(result)
        return result

    def step(self, actions: dict[Any, Any]) -> Any:
        self._check_open()
        indices = self._recording.encode_actions(actions)  # first, because an env may modify them
        result = self.env.step(actions)
        self._recording.add_step(indices, result)
        return result

    def close(self) -> None:
        """If the file cannot be written, the transitions are kept, and `close` may be called again."""
        if self._write_once.alive:
            self._recording.write(self._path)
            self._write_once.detach()
        self.env.close()  # type: ignore[no-untyped-call]

    def _check_open(self) -> None:
        if not self._write_once.alive:
            raise InputError(f"The recorder of {self._path} is closed. Make a new one, with another path.")


class _ReplayedEnv:
    """Returns the env's latest result again, so that training's own adapter can encode it."""

    def __init__(self, env: Any) -> None:
        self.unwrapped, self.result = env, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrapped, name)

    def reset(self, seed: int | None = None) -> Any:
        return self.result

    def step(self, actions: dict[Any, Any]) -> Any:
        return self.result


class _Recording:
    """One record for each reset and each step."""

    def __init__(self, env: Any, team_reward: str) -> None:
        self.env, self.team_reward = _ReplayedEnv(env), team_reward
        self.records, self.actions, self.step_indices = bytearray(), list[list[int]](), list[int]()
        self.encoder: EnvBatch | None = None
        self.is_running = False

    def add_reset(self, result: Any) -> None:
        self.env.result = result
        if self.encoder is None:  # only now, because state() may need a reset
            self.spec: TeamSpec = read_spec(self.env)[0]
            self.encoder = EnvBatch(
                lambda: self.env, self.spec, 1, self.spec.state_size > 0, self.team_reward
            )
        self.records += self.encoder.reset({0: None})[0]
        self.is_running = True

    def encode_actions(self, actions: dict[Any, Any]) -> list[int]:
        if not (self.encoder and self.is_running):
            raise InputError("No episode is running. Call reset() before step().")
        indices = [0] * self.spec.n_agents
        for index in np.flatnonzero(self.encoder.records["agent_mask"][0]).tolist():
            agent, codec = self.env.possible_agents[index], self.spec.action_codecs[index]
            try:
                indices[index] = codec.encode(actions[agent])
            except (LookupError, *MISMATCH_ERRORS):
                raise InputError(f"actions must give {agent} an action in {codec.space}.") from None
            if not self.encoder.records["action_mask"][0, index, indices[index]]:
                # The env accepts it, or the step fails. A log must allow the actions that it holds.
                records: Array = np.frombuffer(self.records, self.encoder.records.dtype)
                records["action_mask"][-1, index, indices[index]] = True
        return indices

    def add_step(self, indices: list[int], result: Any) -> None:
        assert self.encoder is not None
        self.env.result, record = result, self.encoder.records
        self.records += self.encoder.step([indices])[0]
        self.actions.append(indices)
        self.step_indices.append(len(self.records) // record.itemsize - 1)
        self.is_running = not (record["terminated"][0] or record["truncated"][0])

    def write_unclosed(self, path: Path) -> None:
        """No caller could handle an error here, so a path that has been taken gets a suffix."""
        if os.path.lexists(path) and self.actions:
            taken_path, path = path, path.with_stem(f"{path.stem}-{secrets.token_hex(4)}")
            print(f"warning: {taken_path} exists, so the log is written to {path}.", file=sys.stderr)
        self.write(path)

    def write(self, path: Path) -> None:
        if self.encoder is None or not self.actions:
            return
        records: Array = np.frombuffer(bytes(self.records), self.encoder.records.dtype)
        reached = np.array(self.step_indices)
        dataset = {"actions": np.array(self.actions, np.int16), "rewards": records["reward"][reached]}
        dataset |= {name: records[name][reached] for name in ("terminated", "truncated")}
        for name, field in _RECORD_FIELDS.items():
            if (column := records[field]).size:
                dataset |= {name: column[reached - 1], f"next_{name}": column[reached]}
        _write_new_file(path, dataset, self.spec)


def _validate_arguments(path: PathLike, team_reward: str) -> Path:
    """The absolute path, whose directory now exists."""
    if team_reward not in _TEAM_REWARDS:
        raise make_unknown_error("team_reward", team_reward, _TEAM_REWARDS)
    output_path = Path(path).expanduser().absolute()
    if output_path.suffix.lower() != ".npz":
        raise InputError(f"The name of a log must end in .npz, and {path} does not. Choose another name.")
    _check_absent(output_path)
    with files.translate_write_errors(output_path):
        output_path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(output_path.parent, os.W_OK):
        raise InputError(f"{output_path.parent} is read-only. Choose another directory.")
    return output_path


def _check_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(
            f"{path} exists, and logged data is never overwritten. Move it, or use another name."
        )


def _write_new_file(path: Path, dataset: Dataset, spec: TeamSpec) -> None:
    with files.replace_atomically(path) as temporary:
        write_dataset(temporary, dataset, spec)
        _check_absent(path)  # another recorder may have written it in the meantime
