"""A dataset's transitions as the inputs of small networks."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mafqi.agents.data.dataset import Dataset, compute_episode_steps
from mafqi.envs.game import Array


def make_standardizer(sample: Array) -> Callable[[Array], Array]:
    mean = sample.mean(0, dtype=float)
    span = sample.max(0).astype(float) - sample.min(0)
    # A rare feature has a tiny deviation, and must not dominate the others.
    std = np.where(span > 0, np.maximum(sample.std(0, dtype=float), span / 8), 1)
    return lambda x: ((x - mean) / std).astype(np.float32)


def assign_blocks(dataset: Dataset) -> Array:
    """Each transition's episode index. Very long episodes are split, so that some can be held out."""
    episode_steps = compute_episode_steps(dataset)
    block_indices: Array = np.cumsum(episode_steps % max(len(episode_steps) // 100, 1) == 0) - 1
    return block_indices


def encode_transitions(dataset: Dataset, actions: Array, prefix: str = "") -> Tensor:
    """Each agent's standardized observation and one-hot action, with axes (transition, agent, feature)."""
    observations = make_standardizer(dataset["observations"])(dataset[f"{prefix}observations"])
    one_hot = actions[..., None] == np.arange(max(count_actions(dataset)))
    is_present = dataset.get(f"{prefix}present", np.ones(actions.shape, bool))
    return torch.from_numpy(np.dstack([observations, one_hot]) * is_present[..., None])


def count_actions(dataset: Dataset) -> list[int]:
    """Each agent's number of actions, as far as the dataset shows it."""
    if "masks" in dataset:
        return [dataset["masks"].shape[2]] * dataset["actions"].shape[1]
    return (dataset["actions"].max(0) + 1).tolist()  # type: ignore[no-any-return]
