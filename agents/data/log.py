"""A logged dataset as training reads it: its summary, a sample of bounded size, and the buffer's rows."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from gymnasium.spaces import Discrete

from mafqi.agents.adapters.spaces import make_unbounded_box
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import map_tensors
from mafqi.agents.data.conversion import check_dataset, convert_to_rows
from mafqi.agents.data.dataset import (
    Dataset,
    DatasetFile,
    compute_episode_steps,
    concatenate_datasets,
    find_episode_starts,
    select_transitions,
)
from mafqi.agents.data.replay import ReplayBuffer
from mafqi.agents.data.statistics import EnvStatistics
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

_MAX_SAMPLE_TRANSITIONS, _MAX_SAMPLE_BYTES = 100_000, 1 << 27
_MIN_SAMPLE_BLOCKS = 20
_HELD_OUT_SHARE = 0.1  # of the sample
_MAX_DISCONTINUITY_SHARE = 0.25  # a log of short fragments has some; a shuffled one has more
_MAX_CLOCK_NUMBERS = 4_000_000
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Log:
    """Reads the file once for the summary and the sample, and once more for each buffer that it fills.

    The sample and the held-out transitions consist of blocks. A block is an episode, or part of a very long
    one. An episode here ends wherever a transition is not continued.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.file = DatasetFile(path)
        self.transition_count = count = self.file.transition_count
        sample_size = min(count, _MAX_SAMPLE_TRANSITIONS, _MAX_SAMPLE_BYTES // self.file.row_bytes + 1)
        self._sample_share = sample_size / count
        self._max_block_length = max(sample_size // _MIN_SAMPLE_BLOCKS, 1)
        self.episode_count = self.max_episode_length = self.end_count = 0
        self.total_reward = self._partial_return = 0.0
        self.min_return, self.max_return = math.inf, -math.inf
        self.max_actions = np.zeros(self.file.shapes["actions"][1], np.int64)
        parts, ranks = [], []
        for chunk, steps, chunk_ranks in self._rank_blocks(self.file.read_chunks()):
            self._add_to_summary(chunk, steps)
            parts.append(select_transitions(chunk, chunk_ranks < 1))
            ranks.append(chunk_ranks[chunk_ranks < 1])
        self._add_returns(np.array([self._partial_return]))
        self.sample = concatenate_datasets(parts)
        self._is_held_out = np.concatenate(ranks) < _HELD_OUT_SHARE
        ends_with_flag = int(chunk["terminated"][-1] | chunk["truncated"][-1])
        # The transitions that neither end an episode nor lead to the next one.
        self._broken_count = self.episode_count - 1 - (self.end_count - ends_with_flag)
        open_count = count - 1 - (self.end_count - ends_with_flag)
        self.is_ordered = self._broken_count <= _MAX_DISCONTINUITY_SHARE * open_count

    @property
    def held_out(self) -> Dataset:
        """Never empty, because the first block is always among them."""
        return select_transitions(self.sample, self._is_held_out)

    def require_ordered(self) -> None:
        """Reject a shuffled log, for targets or networks that read sequences."""
        if not self.is_ordered:
            raise InputError(
                f"The log is not in order: {self._broken_count:,} of its {self.transition_count:,} "
                "transitions neither end an episode nor lead to the next one, and --td-lambda and recurrent "
                "networks need sequences. Store each episode's transitions in sequence, or use --td-lambda 0 "
                "with --network mlp."
            )

    def check_shapes(self, spec: TeamSpec) -> None:
        """Reject another env's log at once. `fill_buffer` checks the values of every transition."""
        check_dataset(select_transitions(self.sample, slice(1)), spec)

    def infer_spec(self) -> TeamSpec:
        """The spec that the file stores, or else flat observations and each agent's largest action."""
        sample = self.sample
        is_dynamic = "masks" in sample or "present" in sample
        if spec := self.file.read_spec():
            spec = replace(spec, has_dynamic_agents=spec.has_dynamic_agents or is_dynamic)
        else:
            counts = np.maximum(self.max_actions + 1, sample["masks"].shape[2] if "masks" in sample else 0)
            box = make_unbounded_box(sample["observations"].shape[2:], sample["observations"].dtype)
            names = [f"agent_{index}" for index in range(len(counts))]
            spec = TeamSpec.from_spaces(names, [box] * len(names), [*map(Discrete, counts.tolist())])
            spec = replace(spec, has_dynamic_agents=is_dynamic)
        if "states" in sample and spec.state_space is None:
            states = sample["states"]
            spec = replace(spec, state_space=make_unbounded_box(states.shape[1:], states.dtype))
        return spec

    def compute_statistics(self) -> EnvStatistics:
        """What `measure_env` would find by playing."""
        sample, length = self.sample, None
        if self.end_count:
            length = self.max_episode_length if self.is_ordered else self.transition_count // self.end_count
        observes_time, rewards, is_outcome = (
            _has_clock(sample),
            np.abs(sample["rewards"]),
            sample["terminated"],
        )
        # Many envs report their time limit as a termination. It is an outcome if it is foreseen or pays most.
        if not (observes_time or 4 * rewards[is_outcome].sum() > rewards.sum()):
            is_outcome = is_outcome & (compute_episode_steps(sample) + 1 != length)
        terminates = 5 * is_outcome.sum() > (sample["terminated"] | sample["truncated"]).sum()
        return EnvStatistics(length, bool(terminates), float((rewards != 0).mean()), observes_time)

    def fill_buffer(self, buffer: ReplayBuffer, spec: TeamSpec, bootstraps: bool, holds_out: bool) -> None:
        """`buffer` has one env, and a row for each transition and each episode."""
        if holds_out and self._is_held_out.sum() == self.transition_count:
            raise InputError("The log has too few transitions to hold some out. Log more, or give --env.")

        def read_training_chunks() -> Iterator[Dataset]:
            start = 0
            for chunk, _, ranks in self._rank_blocks(self.file.read_chunks()):
                check_dataset(chunk, spec, start)
                start += len(ranks)
                yield select_transitions(chunk, ranks >= _HELD_OUT_SHARE) if holds_out else chunk

        add_to_buffer(buffer, read_training_chunks(), spec, bootstraps)

    def _rank_blocks(self, chunks: Iterable[Dataset]) -> Iterator[tuple[Dataset, Array, Array]]:
        """Each chunk, its episode steps, and the rank of each transition's block: below 1 in the sample."""
        last_block = -1
        for chunk, steps in _count_steps(chunks):
            blocks = last_block + np.cumsum(steps % self._max_block_length == 0)
            last_block = blocks[-1]
            # Multiples of the golden ratio spread evenly, and follow no period that the log may have.
            yield chunk, steps, blocks * _GOLDEN_RATIO % 1 / self._sample_share

    def _add_to_summary(self, chunk: Dataset, steps: Array) -> None:
        returns = np.bincount(np.cumsum(steps == 0), chunk["rewards"])
        returns[0] += self._partial_return  # of the episode that the previous chunk ended in
        self._add_returns(returns[0 if self.episode_count else 1 : -1])
        self._partial_return = float(returns[-1])
        self.episode_count += len(returns) - 1
        self.max_episode_length = max(self.max_episode_length, int(steps.max()) + 1)
        self.end_count += int((chunk["terminated"] | chunk["truncated"]).sum())
        self.max_actions = np.maximum(self.max_actions, chunk["actions"].max(0))

    def _add_returns(self, returns: Array) -> None:
        self.total_reward += float(returns.sum())
        self.min_return = float(returns.min(initial=self.min_return))
        self.max_return = float(returns.max(initial=self.max_return))


def add_to_buffer(buffer: ReplayBuffer, chunks: Iterable[Dataset], spec: TeamSpec, bootstraps: bool) -> None:
    """Append consecutive `chunks`. Unless the targets bootstrap there, truncations become terminations."""
    with_state = buffer.layout["state"][0] != (0,)
    for chunk, steps in _count_steps(chunks):
        terminated = chunk["terminated"] if bootstraps else chunk["terminated"] | chunk["truncated"]
        rows = convert_to_rows(chunk | {"terminated": terminated}, spec, with_state, int(steps[0]))
        row_mask = torch.ones_like(rows.terminated)
        row_mask[0, 0] = not steps[0]  # otherwise the previous chunk's last row
        buffer.add(map_tensors(lambda x: x.to(buffer.device), rows), row_mask.to(buffer.device))


def _count_steps(chunks: Iterable[Dataset]) -> Iterator[tuple[Dataset, Array]]:
    """Each non-empty chunk, and each transition's index in its episode, which may span several chunks."""
    previous, previous_step = None, 0
    for chunk in chunks:
        if not len(chunk["rewards"]):
            continue
        steps = compute_episode_steps(chunk)
        if previous is not None:
            pair = concatenate_datasets([previous, select_transitions(chunk, slice(1))])
            if not find_episode_starts(pair)[1]:
                steps[steps == np.arange(len(steps))] += previous_step + 1
        previous, previous_step = select_transitions(chunk, slice(-1, None)), steps[-1]
        yield chunk, steps


def _has_clock(dataset: Dataset) -> bool:
    """Whether a feature starts at one constant in every episode, and changes by another at every step."""
    dataset = select_transitions(dataset, slice(_MAX_CLOCK_NUMBERS // dataset["observations"][0].size + 2))
    starts = dataset["observations"][find_episode_starts(dataset)].astype(float)
    # The observation after an episode's last step may be a placeholder.
    is_open = ~(dataset["terminated"] | dataset["truncated"])
    changes = dataset["next_observations"][is_open].astype(float) - dataset["observations"][is_open]
    if len(starts) < 2 or not len(changes):
        return False
    is_constant = [np.isclose(x, x[0], rtol=0.01, atol=0).all(0) for x in (starts, changes)]
    return bool((is_constant[0] & is_constant[1] & (changes[0] != 0)).any())
