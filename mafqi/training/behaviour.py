"""What each agent did between two TensorBoard points."""

from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.learner import Iteration
from mafqi.envs.game import Array


class BehaviourStatistics:
    def __init__(self, spec: TeamSpec) -> None:
        self.spec = spec
        self._episode_count = self._truncated_count = 0
        self._return_sums = np.zeros(spec.n_agents)
        self._action_counts = np.zeros((spec.n_agents, spec.n_actions))

    def add(self, iteration: Iteration) -> None:
        self._episode_count += len(iteration.episodes)
        self._truncated_count += sum(episode.is_truncated for episode in iteration.episodes)
        self._return_sums += np.sum([episode.agent_returns for episode in iteration.episodes], 0)
        self._action_counts += iteration.action_counts.numpy(force=True)

    def make_summary(self) -> Any:
        """One event for all the agents, since an event for each number would slow a large team's run."""
        summary = Summary()
        if self._episode_count:
            fraction = self._truncated_count / self._episode_count
            summary.value.add(tag="rollout/truncated_fraction", simple_value=fraction)
            for name, total in zip(self.spec.names, self._return_sums, strict=True):
                summary.value.add(tag=f"agent_return/{name}", simple_value=total / self._episode_count)
        for name, counts, size in zip(
            self.spec.names, self._action_counts, self.spec.action_counts, strict=True
        ):
            if counts.any():
                fractions = counts[counts > 0] / counts.sum()
                summary.value.add(
                    tag=f"action_entropy/{name}", simple_value=fractions @ np.log(1 / fractions)
                )
                summary.value.add(tag=f"actions/{name}", histo=_make_histogram(counts[:size]))
        return summary


def _make_histogram(counts: Array) -> Any:
    """A bucket of width 1 around each action's index."""
    actions, taken = np.arange(len(counts)), counts.nonzero()[0]
    return HistogramProto(
        min=taken[0] - 0.5,
        max=taken[-1] + 0.5,
        num=counts.sum(),
        sum=counts @ actions,
        sum_squares=counts @ actions**2,
        bucket_limit=(actions + 0.5).tolist(),
        bucket=counts.tolist(),
    )
