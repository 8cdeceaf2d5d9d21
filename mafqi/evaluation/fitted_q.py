"""Fitted Q evaluation: an estimate of a policy's discounted return, from logged data alone."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import Inputs
from mafqi.agents.data.conversion import convert_to_rollout
from mafqi.agents.data.dataset import Dataset, find_episode_starts
from mafqi.agents.data.features import assign_blocks, encode_transitions
from mafqi.agents.data.replay import Rows
from mafqi.agents.networks.agents import Agents
from mafqi.agents.networks.normalizers import ValueNormalizer
from mafqi.agents.regressors import BATCH_SIZE, Regressors
from mafqi.agents.targets import compute_masked_argmax
from mafqi.envs.game import Array

_MAX_HORIZON, _CHUNK_SIZE = 1000, 4096
_CRITIC_COUNT, _CRITIC_WIDTH, _MAX_UPDATES, _MAX_BACKUPS = 4, 64, 3000, 150


def compute_horizon(gamma: float) -> int:
    """The number of steps that hold 99% of the discounted weight."""
    return min(math.ceil(math.log(0.01) / math.log(np.clip(gamma, 1e-3, 1 - 1e-9))), _MAX_HORIZON)


class FittedQEvaluator:
    """Fitted Q evaluation, by unrestricted critics that each train on a random half of the episodes."""

    def __init__(self, spec: TeamSpec, dataset: Dataset, gamma: float, seed: int) -> None:
        self.dataset, self.gamma, self.seed = dataset, gamma, seed
        self.rows = convert_to_rollout(dataset, spec, with_state=False).rows
        # The fewest logged joint actions that any evaluated policy would also have taken.
        self.min_match_count = len(dataset["rewards"])

    @torch.enable_grad()
    def __call__(self, agents: Agents | None) -> Array:
        dataset, rng = self.dataset, np.random.default_rng(self.seed)
        row_actions, next_rows = self._select_actions(agents, rng), np.flatnonzero(self.rows.episode_step)
        actions, next_actions = row_actions[next_rows - 1], row_actions[next_rows]
        if agents is not None:
            match_count = int((actions == dataset["actions"]).all(1).sum())
            self.min_match_count = min(self.min_match_count, match_count)
        critics, normalizer = self._fit_critics(encode_transitions(dataset, next_actions, "next_"), rng)
        starts = encode_transitions(dataset, actions)[find_episode_starts(dataset)].flatten(1)
        outputs = critics.predict(starts[:, None].expand(-1, _CRITIC_COUNT, -1))
        values: Array = normalizer.denormalize(outputs).mean((0, 2)).double().numpy()
        # The deviation of fits to halves estimates the error of one fit, which more critics do not reduce.
        samples: Array = values.mean() + (values - values.mean()) * math.sqrt(_CRITIC_COUNT)
        return samples

    @torch.no_grad()
    def _select_actions(self, agents: Agents | None, rng: Generator) -> Array:
        mask = self.rows.action_mask
        scores = torch.from_numpy(rng.random(mask.shape))  # always drawn, so that the fits stay paired
        if agents is not None:
            scores = _compute_utilities(agents, self.rows)
        return compute_masked_argmax(scores, mask)[0].numpy()

    def _fit_critics(self, next_x: Tensor, rng: Generator) -> tuple[Regressors, ValueNormalizer]:
        dataset, blocks = self.dataset, assign_blocks(self.dataset)
        x, next_x = encode_transitions(dataset, dataset["actions"]).flatten(1), next_x.flatten(1)
        reward = torch.tensor(dataset["rewards"], dtype=torch.float32)
        discount = self.gamma * torch.from_numpy(~dataset["terminated"])
        halves = [
            np.flatnonzero(rng.permutation(blocks[-1] + 1)[blocks] % 2 == 0) for _ in range(_CRITIC_COUNT)
        ]
        example = x[:1, None].expand(-1, _CRITIC_COUNT, -1)
        critics, normalizer = Regressors(lambda x: x, example, _CRITIC_WIDTH, 1, rng), ValueNormalizer()
        backup_count = int(np.clip(2 * compute_horizon(self.gamma), 50, _MAX_BACKUPS))
        row_count = min(_MAX_UPDATES, max(len(x) // 8, 500)) // backup_count * BATCH_SIZE
        for learning_rate_factor in np.linspace(1, 0, backup_count, endpoint=False).tolist():
            rows = torch.from_numpy(np.column_stack([rng.choice(half, row_count) for half in halves]))
            next_values = normalizer.denormalize(critics.predict(next_x[rows])[..., 0])
            targets = reward[rows] + discount[rows] * next_values  # (row, critic)
            normalizer.update(targets, reward[rows].flatten(), discount[rows].flatten(), learning_rate_factor)
            targets = (targets - normalizer.shift) / normalizer.scale
            for batch, batch_targets in zip(rows.split(BATCH_SIZE), targets.split(BATCH_SIZE), strict=True):
                critics.minimize_error(critics(x[batch])[..., 0] - batch_targets, learning_rate_factor)
        return critics, normalizer


def _compute_utilities(agents: Agents, rows: Rows) -> Tensor:
    """The utilities in each of `rows`. Recurrent agents read their episodes as they were logged."""
    device, steps = agents.normalizer.gain.device, rows.episode_step[0]
    utilities = torch.empty(rows.action_mask.shape)
    if agents.hidden_size:  # each group continues some of the episodes of the one before it
        groups = steps.argsort(stable=True).split(steps.bincount().tolist())
    else:
        groups = torch.arange(len(steps)).split(_CHUNK_SIZE)
    hidden_state, previous = None, groups[0]
    for indices in groups:
        if hidden_state is not None:
            continued = hidden_state[torch.searchsorted(previous, indices - 1).to(device)]
            hidden_state = agents.record_actions(continued, rows.actions[0, indices].to(device))
        inputs = Inputs(*(column[0, indices, None].to(device) for column in rows[:4]))
        outputs, hidden_state = agents.unroll(inputs._replace(hidden_state=hidden_state))
        utilities[0, indices], previous = outputs[:, 0].cpu(), indices
    return utilities
