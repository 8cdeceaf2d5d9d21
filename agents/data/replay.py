"""The replay buffer: one ring of rows per env, on the training device."""

import math
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import Batch, Inputs
from mafqi.envs.errors import InputError

Layout = dict[str, tuple[tuple[int, ...], str]]  # column name: shape of one row, and dtype


class Rows(NamedTuple):
    """What the team observed, and the step that led there.

    An episode of n steps has n + 1 rows, so no observation is stored twice, and the last one is kept.
    """

    observations: Tensor
    action_mask: Tensor
    agent_mask: Tensor
    state: Tensor
    actions: Tensor
    reward: Tensor
    terminated: Tensor
    episode_step: Tensor  # 0 on an episode's first row, whose actions and reward mean nothing


def get_row_layout(spec: TeamSpec, with_state: bool) -> Layout:
    return {
        "observations": ((spec.n_agents, spec.observation_size), spec.observation_dtype),
        "action_mask": ((spec.n_agents, spec.n_actions), "bool"),
        "agent_mask": ((spec.n_agents,), "bool"),
        "state": ((spec.state_size * with_state,), spec.state_dtype),
        "actions": ((spec.n_agents,), "int16"),
        "reward": ((), "float32"),
        "terminated": ((), "bool"),
        "episode_step": ((), "int32"),
        "has_next": ((), "bool"),  # whether the env's next row is stored, and continues this episode
    }


def count_row_bytes(layout: Layout) -> int:
    return sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in layout.values())


class ReplayBuffer:
    """Row t of env e is at index t * num_envs + e, so the filled part is a prefix of each column."""

    def __init__(
        self, layout: Layout, capacity: int, num_envs: int, gamma: float, device: torch.device
    ) -> None:
        self.layout, self.num_envs, self.gamma, self.device = layout, num_envs, gamma, device
        self._allocate(capacity - capacity % num_envs)
        self.row_counts = torch.zeros(num_envs, dtype=torch.int64, device=device)  # added so far, per env
        self.max_episode_step = 0

    def __len__(self) -> int:
        """The length of the prefix that holds every stored row."""
        return min(int(self.row_counts.max()) * self.num_envs, self.capacity)

    def add(self, rows: Rows, row_mask: Tensor) -> None:
        """Append the `rows`, with axes (env, time, ...), for which `row_mask` is true."""
        times = self.row_counts[:, None] + row_mask.cumsum(1) - 1
        env_indices = torch.arange(self.num_envs, device=self.device)[:, None]
        selected = row_mask.flatten().nonzero()[:, 0]
        indices = (times * self.num_envs + env_indices).flatten()[selected] % self.capacity
        for name, values in rows._asdict().items():
            column = self.columns[name]
            column.index_copy_(0, indices, values.flatten(0, 1).index_select(0, selected).to(column.dtype))
        episode_step = self.columns["episode_step"][indices]
        self.columns["has_next"][indices] = False
        self.columns["has_next"][indices - self.num_envs] = episode_step > 0  # a negative index wraps
        self.row_counts += row_mask.sum(1)
        self.max_episode_step = max(self.max_episode_step, int(episode_step.max()))

    def discard_transitions(self) -> None:
        """Nothing that is stored can be sampled any more, but the next rows still continue their episodes."""
        self.columns["has_next"].fill_(False)

    def sample(
        self,
        batch_size: int,
        sequence_length: int,
        generator: torch.Generator,
        early_share: float = 0.0,
        early_steps: int = 1,
        with_previous_actions: bool = False,
    ) -> Batch:
        """Sequences of consecutive transitions. Up to `early_share` start in an episode's `early_steps`."""
        # At least half of the stored rows start a transition.
        starts = self._draw_starts(batch_size, 3 * batch_size + 64, generator)
        while not (found := int((starts >= 0).sum())):
            starts = self._draw_starts(batch_size, len(self), generator)
        starts = starts[torch.arange(batch_size, device=self.device) % found]
        if early_count := int(early_share * batch_size):
            draw_count = early_count * max(12, 2 * sequence_length) + 64
            early_starts = self._draw_starts(early_count, draw_count, generator, early_steps)
            starts[:early_count] = torch.where(early_starts >= 0, early_starts, starts[:early_count])
        offsets = self.num_envs * torch.arange(sequence_length + 1, device=self.device)
        indices = (starts[:, None] + offsets) % self.capacity
        current, following = indices[:, :-1], indices[:, 1:]
        return Batch(
            inputs=self._gather_inputs(current, with_previous_actions),
            actions=self._gather("actions", following).long(),
            reward=self._gather("reward", following),
            discount=self.gamma * ~self._gather("terminated", following),
            next_inputs=self._gather_inputs(following, with_previous_actions),
            valid_mask=self._gather("has_next", current),
        )

    def state_dict(self) -> dict[str, Tensor]:
        columns = {name: column[: len(self)] for name, column in self.columns.items()}
        return columns | {
            "row_counts": self.row_counts,
            "max_episode_step": torch.tensor(self.max_episode_step),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        length = len(state["reward"])
        if length > self.capacity:  # a migrated buffer, in which one env had more than its share of rows
            self._allocate(length)
        for name, column in self.columns.items():
            column[:length] = state[name]
        self.row_counts.copy_(state["row_counts"])
        self.max_episode_step = int(state["max_episode_step"])

    def _draw_starts(
        self, count: int, draw_count: int, generator: torch.Generator, step_limit: int | None = None
    ) -> Tensor:
        """The first `count` of `draw_count` random rows that start a transition, padded with -1.

        A small buffer is permuted, so that no transition is drawn twice before every one is drawn.
        """
        length = len(self)
        if length <= draw_count:
            candidates = torch.randperm(length, generator=generator, device=self.device)
            candidates = candidates.repeat(-(-draw_count // length))
        else:
            candidates = torch.randint(length, (draw_count,), generator=generator, device=self.device)
        accepted = self._gather("has_next", candidates)
        if step_limit is not None:
            accepted &= self._gather("episode_step", candidates) < step_limit
        positions = torch.nonzero_static(accepted, size=count)[:, 0]
        return torch.where(positions >= 0, candidates[positions], -1)

    def _gather(self, name: str, indices: Tensor) -> Tensor:
        return self.columns[name].index_select(0, indices.flatten()).unflatten(0, indices.shape)  # type: ignore[no-any-return]

    def _gather_inputs(self, indices: Tensor, with_previous_actions: bool) -> Inputs:
        inputs = Inputs(*(self._gather(name, indices) for name in Inputs._fields if name in self.columns))
        if not with_previous_actions:
            return inputs
        is_first = self._gather("episode_step", indices)[..., None] == 0
        return inputs._replace(
            previous_actions=self._gather("actions", indices).long().masked_fill(is_first, -1)
        )

    def _allocate(self, capacity: int) -> None:
        row_bytes, on_gpu = count_row_bytes(self.layout), self.device.type == "cuda"
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if on_gpu else psutil.virtual_memory().available
        try:
            if capacity * row_bytes > free_bytes:
                raise MemoryError
            # NumPy's zeros take no memory until they are written.
            arrays = {
                name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in self.layout.items()
            }
        except MemoryError:
            suggestion = min(free_bytes // row_bytes // 2, capacity // 4)
            raise InputError(
                f"A buffer of {capacity:,} rows needs {capacity * row_bytes / 1e9:,.1f} GB, which is more "
                f"memory than this process can get. Set --buffer-size to {suggestion:,} or less."
            ) from None
        self.capacity = capacity
        self.columns = {name: torch.as_tensor(array, device=self.device) for name, array in arrays.items()}
