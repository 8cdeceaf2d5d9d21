"""The VectorEnv of PettingZoo parallel envs, in this process or split over worker processes."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import loky
import numpy as np
import torch
from torch import Tensor

from mafqi.agents.adapters.env_batch import make_record_dtype, make_verified_batch, probe_env
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.adapters.teams import OpposedRewardMonitor
from mafqi.agents.adapters.vector_env import TimeStep
from mafqi.agents.data.workers import WorkerPool, WorkerStartError
from mafqi.envs.game import Array

# A round trip to a worker costs about a tenth of this, so a worker with less work per step gains little.
_MIN_SECONDS_PER_WORKER = 1e-3


class PettingZooVectorEnv:
    """Each env's seed depends on its index alone, so the worker count does not change the results."""

    def __init__(
        self,
        make_env: Callable[[], Any],
        spec: TeamSpec,
        num_envs: int,
        *,
        with_state: bool = False,
        team_reward: str = "sum",
        workers: int = 0,
        device: str | torch.device = "cpu",
        monitor: OpposedRewardMonitor | None = None,
        checksum: int | None = None,
    ) -> None:
        self.spec, self.num_envs, self.device = spec, num_envs, device
        self._monitor = monitor
        batch_count = max(1, min(workers, num_envs))
        boundaries = [num_envs * index // batch_count for index in range(batch_count + 1)]
        self._slices = [slice(start, stop) for start, stop in pairwise(boundaries)]
        self._records = np.zeros(num_envs, make_record_dtype(spec, with_state))
        self._record_bytes = self._records.view(np.uint8).reshape(num_envs, -1)
        factories = [
            partial(
                make_verified_batch, checksum, make_env, spec, part.stop - part.start, with_state, team_reward
            )
            for part in self._slices
        ]
        self._batches = WorkerPool(factories) if workers else factories[0]()

    def reset(self, seed: int) -> TimeStep:
        sequences = np.random.SeedSequence(seed).spawn(self.num_envs)
        # 31 bits, because some envs pass the seed to code that takes an int32.
        return self._reset({i: int(s.generate_state(1)[0] >> 1) for i, s in enumerate(sequences)})

    def reset_envs(self, env_mask: Tensor) -> TimeStep:
        return self._reset({index: None for index, is_set in enumerate(env_mask.tolist()) if is_set})

    def step(self, actions: Tensor) -> TimeStep:
        rows = actions.tolist()
        time_step = self._update("step", {index: (rows[part],) for index, part in enumerate(self._slices)})
        if self._monitor and self._monitor.is_active:
            self._monitor.record(self._records["agent_rewards"])
        return time_step

    def render(self) -> Array:
        frame: Array = self._call("render", {0: ()})[0]
        return frame

    def close(self) -> None:
        self._batches.close()

    def _reset(self, seeds: dict[int, int | None]) -> TimeStep:
        for name in ("reward", "terminated", "truncated", "agent_rewards"):
            self._records[name] = 0
        arguments = {}
        for index, part in enumerate(self._slices):
            if batch_seeds := {i - part.start: s for i, s in seeds.items() if part.start <= i < part.stop}:
                arguments[index] = (batch_seeds,)
        return self._update("reset", arguments)

    def _call(self, method_name: str, arguments: dict[int, Any]) -> dict[int, Any]:
        if isinstance(self._batches, WorkerPool):
            return self._batches.call(method_name, arguments)
        return {index: getattr(self._batches, method_name)(*values) for index, values in arguments.items()}

    def _update(self, method_name: str, arguments: dict[int, Any]) -> TimeStep:
        info: dict[str, Array] = {}
        for index, (data, infos) in self._call(method_name, arguments).items():
            part = self._slices[index]
            self._record_bytes[part].reshape(-1)[:] = np.frombuffer(data, np.uint8)
            for env_index, numbers in infos.items():
                for key, value in numbers.items():
                    info.setdefault(key, np.full(self.num_envs, np.nan))[part.start + env_index] = value
        fields = {name: self._copy_to_device(self._records[name]) for name in TimeStep._fields[:-1]}
        return TimeStep(**fields, info={key: self._copy_to_device(values) for key, values in info.items()})

    def _copy_to_device(self, array: Array) -> Tensor:
        return torch.from_numpy(array.copy()).to(self.device)


def make_pettingzoo_vector_env(
    make_env: Callable[[], Any], spec: TeamSpec, num_envs: int, workers: int | None, **options: Any
) -> PettingZooVectorEnv:
    """With `workers=None`, the env's step time sets the count. If workers cannot start, none is used."""
    worker_count, checksum = workers or 0, None
    if workers is None and (max_count := min(loky.cpu_count(), num_envs)) > 1:
        step_seconds, checksum = probe_env(make_env, spec)
        worker_count = min(max_count, int(step_seconds * num_envs / _MIN_SECONDS_PER_WORKER))
        if worker_count < 2:
            worker_count, checksum = 0, None
        elif probe_env(make_env, spec)[1] != checksum:
            checksum = None  # the env ignores its seed, so a worker's steps cannot be compared
    try:
        return PettingZooVectorEnv(
            make_env, spec, num_envs, workers=worker_count, checksum=checksum, **options
        )
    except WorkerStartError as error:
        vector_env = PettingZooVectorEnv(make_env, spec, num_envs, **options)
        cause = str(error).strip().rpartition("\n")[2]
        message = f"The env cannot be made in a worker process ({cause}), so it is stepped in this one."
        warnings.warn(message, stacklevel=1)
        return vector_env
