"""Between a dataset's transitions and the rows of a replay buffer."""

from collections.abc import Sequence

import numpy as np
import torch

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.actor import Rollout
from mafqi.agents.data.dataset import Dataset, find_episode_starts, require_all
from mafqi.agents.data.replay import Rows
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array


def convert_to_dataset(rollouts: Sequence[Rollout], spec: TeamSpec) -> Dataset:
    """The transitions of consecutive rollouts of one actor, from its first, grouped by env."""
    row_mask = torch.cat([rollout.row_mask for rollout in rollouts], 1)
    columns = zip(*(rollout.rows for rollout in rollouts), strict=True)
    rows = {
        name: torch.cat(parts, 1)[row_mask].cpu().numpy()
        for name, parts in zip(Rows._fields, columns, strict=True)
    }
    reached = np.flatnonzero(rows["episode_step"] > 0)
    terminated, is_last = rows["terminated"][reached], np.append(rows["episode_step"][1:] == 0, True)[reached]
    dataset = {"actions": rows["actions"][reached], "rewards": rows["reward"][reached]}
    paired = {"observations": rows["observations"]}
    if rows["state"].size:
        paired["states"] = rows["state"]
    if spec.has_dynamic_agents or not spec.action_mask.all():
        paired["masks"] = rows["action_mask"]
    if spec.has_dynamic_agents:
        paired["present"] = rows["agent_mask"]
    for name, column in paired.items():
        dataset |= {name: column[reached - 1], f"next_{name}": column[reached]}
    return dataset | {"terminated": terminated, "truncated": is_last & ~terminated}


def convert_to_rollout(dataset: Dataset, spec: TeamSpec, with_state: bool) -> Rollout:
    """The dataset as the rows of one env, after checking that it matches `spec`."""
    check_dataset(dataset, spec)
    rows = convert_to_rows(dataset, spec, with_state)
    return Rollout(rows, torch.ones_like(rows.terminated), [])


def convert_to_rows(dataset: Dataset, spec: TeamSpec, with_state: bool, first_step: int = 0) -> Rows:
    """`first_step` is the index of the first transition within its episode."""
    is_start = find_episode_starts(dataset)
    episode_indices = np.cumsum(is_start) - 1
    reached = np.arange(len(is_start)) + episode_indices + 1  # each episode has a row before its first step
    first_rows, row_count = reached[is_start] - 1, reached[-1] + 1

    def scatter(values: Array, first_values: Array | None = None) -> Array:
        column = np.zeros((row_count, *values.shape[1:]), values.dtype)
        column[reached], column[first_rows] = values, 0 if first_values is None else first_values[is_start]
        return column

    def scatter_pair(name: str, default: Array | None = None) -> Array:
        if default is not None and name not in dataset:
            return np.tile(default, (row_count, *[1] * default.ndim))
        return scatter(dataset[f"next_{name}"], dataset[name])

    observations = scatter_pair("observations")
    agent_mask = scatter_pair("present", np.ones(spec.n_agents, bool))
    action_mask = scatter_pair("masks", spec.action_mask) & spec.action_mask & agent_mask[..., None]
    action_mask[..., 0] |= ~action_mask.any(2)
    state = scatter_pair("states") if with_state else np.empty((row_count, 0))
    steps = (scatter(dataset[name]) for name in ("actions", "rewards", "terminated"))
    episode_step = scatter(reached - first_rows[episode_indices])
    episode_step[: np.append(first_rows, row_count)[1]] += first_step
    columns = (observations, action_mask, agent_mask, state, *steps, episode_step)
    return Rows(*(torch.from_numpy(column)[None] for column in columns))


def check_dataset(dataset: Dataset, spec: TeamSpec, start: int = 0) -> None:
    """Raise an InputError unless `dataset` matches `spec`. `start` is its first transition's index."""
    shapes = {
        "observations": (spec.n_agents, spec.observation_size),
        "masks": (spec.n_agents, spec.n_actions),
        **({"states": (spec.state_size,)} if spec.state_size else {}),
    }
    for name, shape in shapes.items():
        if name in dataset and dataset[name].shape[1:] != shape:
            raise InputError(
                f"The dataset's {name} have shape {dataset[name].shape[1:]} per transition, and the env's "
                f"have {shape}. Give the --env and --env-arg that the data came from."
            )
    problem = f"is out of range: the agents have {spec.action_counts} actions"
    require_all("actions", dataset["actions"] < spec.action_counts, problem, start)
    for name in ("observations", "next_observations", "states", "next_states"):
        dtype = spec.observation_dtype if name.endswith("observations") else spec.state_dtype
        if name in dataset and not dtype.startswith("float"):
            with np.errstate(invalid="ignore"):
                is_exact = dataset[name].astype(dtype) == dataset[name]
            problem = f"is not {dtype}, as the env's are. Store them as the env returns them"
            require_all(name, is_exact, problem, start)
    if not spec.has_dynamic_agents:
        expected = {"masks": spec.action_mask, "present": np.array(True)}
        for name in dataset.keys() & {*expected, "next_masks", "next_present"}:
            is_valid = dataset[name] | ~expected[name.removeprefix("next_")]
            problem = "is false, but this game has all agents and actions at every step"
            require_all(name, is_valid, problem, start)
