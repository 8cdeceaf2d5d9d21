"""From arrays with the axes (episode, time, agent, ...) to a dataset's transitions."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from mafqi.agents.adapters.spaces import make_unbounded_box
from mafqi.agents.adapters.team_spec import MAX_ACTIONS, TeamSpec
from mafqi.agents.data.dataset import Dataset, require_all, validate_actions, validate_array
from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

_OBSERVED = ("observations", "states", "masks", "present")  # these may have one more step than the actions
_TEAM_AXES = "(episode, time) or (episode, time, agent)"
_AXES = dict.fromkeys(("rewards", "terminated", "truncated"), _TEAM_AXES) | {
    "actions": "(episode, time, agent)",
    "observations": "(episode, time, agent, ...)",
    "states": "(episode, time, ...)",
    "masks": "(episode, time, agent, action)",
    "present": "(episode, time, agent)",
}


def convert_episodes(
    given: dict[str, Any], lengths: Any, n_actions: int | None, team_reward: str
) -> tuple[Dataset, TeamSpec]:
    """A row of the arrays may hold several episodes. Its steps beyond its entry in `lengths` are padding."""
    arrays = _validate_shapes(given)
    step_count = arrays["actions"].shape[1]
    has_final_step = arrays["observations"].shape[1] > step_count
    row_lengths = _validate_lengths(lengths, *arrays["actions"].shape[:2])[:, None]
    for name, array in arrays.items():  # padding may hold anything
        is_real = np.arange(array.shape[1]) < row_lengths + array.shape[1] - step_count
        is_real = is_real.reshape(*is_real.shape, *[1] * (array.ndim - 2))
        arrays[name] = validate_array(name, np.where(is_real, array, array.dtype.type(0)))
    count = MAX_ACTIONS if n_actions is None else validate_integer("n_actions", n_actions, 1, MAX_ACTIONS)
    actions = validate_actions({name: array[:, :step_count] for name, array in arrays.items()}, 0, count)
    terminated, truncated = _combine_flags(arrays)
    has_ended, times = terminated | truncated, np.arange(step_count)
    if lengths is None:
        _reject_padding(arrays["observations"][:, :step_count], has_ended)
    # The step after an episode's end belongs to the next episode, unless it is the row's extra one.
    is_last = times == row_lengths - 1
    has_successor = np.where(is_last, has_final_step, ~has_ended)
    rows, times = np.nonzero((times < row_lengths) & (has_successor | has_ended))
    if not len(rows):
        raise InputError("No step has a next observation or ends an episode. Give longer episodes.")
    rewards = arrays["rewards"].astype(np.float64)
    if rewards.ndim == 3:
        counts = (
            arrays["present"][:, :step_count].sum(2).clip(min=1) if "present" in arrays else rewards.shape[2]
        )
        rewards = rewards.sum(2) / (counts if team_reward == "mean" else 1)
    steps: Dataset = {"actions": actions.astype(np.int16), "rewards": rewards}
    steps |= {"terminated": terminated, "truncated": truncated}
    dataset = {name: array[rows, times] for name, array in steps.items()}
    for name in arrays.keys() & _OBSERVED:
        axis_count = 2 if name == "states" else 3
        array = (
            arrays[name] if name == "present" else arrays[name].reshape(*arrays[name].shape[:axis_count], -1)
        )
        dataset |= {name: array[rows, times], f"next_{name}": array[rows, times + has_successor[rows, times]]}
    return dataset, _make_spec(arrays, dataset["actions"], n_actions)


def _validate_shapes(given: dict[str, Any]) -> dict[str, Array]:
    arrays = {}
    for name, value in given.items():
        try:
            arrays[name] = np.asarray(value)
        except ValueError:
            raise InputError(f"The episodes of {name} differ in shape. Pad them, and pass lengths.") from None
    if arrays["actions"].shape[3:] == (1,):
        arrays["actions"] = arrays["actions"][..., 0]
    shape = arrays["actions"].shape
    has_final_step = len(shape) == 3 and arrays["observations"].shape[1:2] == (shape[1] + 1,)
    observed = (shape[0], shape[1] + 1, shape[2]) if has_final_step else shape
    for name in sorted(arrays, key=lambda name: name != "actions"):
        actual = arrays[name].shape
        is_valid = {
            "actions": len(actual) == 3,
            "observations": actual[:3] == observed,
            "states": actual[:2] == observed[:2],
            "masks": actual[:-1] == observed,
            "present": actual == observed,
        }.get(name, actual in (shape, shape[:2], (*shape[:2], 1)))
        if not (is_valid and arrays[name].size and arrays[name].dtype.kind in "biuf"):
            sizes = "" if name == "actions" else f", to match actions of shape {shape}"
            raise InputError(
                f"{name} is {arrays[name].dtype} of shape {actual}. It must be numbers with axes "
                f"{_AXES[name]}{sizes}."
            )
        if name not in (*_OBSERVED, "actions") and actual[2:] == (1,):
            arrays[name] = arrays[name][..., 0]
    return arrays


def _validate_lengths(lengths: Any, row_count: int, step_count: int) -> Array:
    values = np.full(row_count, step_count) if lengths is None else np.asarray(lengths)
    if values.shape != (row_count,) or values.dtype.kind not in "iuf":
        raise InputError(
            f"lengths has shape {values.shape}. Give one number for each of {row_count} episodes."
        )
    is_valid = np.isin(values, np.arange(step_count + 1))
    require_all("lengths", is_valid, f"is out of range. Give whole numbers from 0 to {step_count}")
    return values.astype(np.int64)


def _combine_flags(arrays: dict[str, Array]) -> tuple[Array, Array]:
    """The team's flags. An episode ends when it does for every present agent."""
    shape = arrays["actions"].shape
    terminated, truncated = (
        np.atleast_3d(arrays.get(name, np.zeros(shape[:2], bool))) for name in ("terminated", "truncated")
    )
    is_absent = ~arrays["present"][:, : shape[1]] if "present" in arrays else np.zeros(shape, bool)
    has_ended = (terminated | truncated | is_absent).all(2) & (terminated | truncated).any(2)
    is_terminal = has_ended & (terminated | is_absent).all(2) & terminated.any(2)
    return is_terminal, has_ended & ~is_terminal


def _reject_padding(observations: Array, has_ended: Array) -> None:
    """Padding would be learned as episodes. Its steps observe only zeros, or repeat the flag of the end."""
    follows_end = np.cumsum(has_ended, 1) > has_ended
    is_zero = ~observations.reshape(*has_ended.shape, -1).any(2)
    for is_padding in (is_zero, has_ended):
        is_padded = follows_end.any(1) & (is_padding | ~follows_end).all(1) & ~is_padding.all(1)
        if is_padded.any():
            raise InputError(
                f"Episode {is_padded.argmax()} seems to be padded after its end. Pass lengths, with each "
                "episode's number of steps."
            )


def _make_spec(arrays: dict[str, Array], actions: Array, n_actions: int | None) -> TeamSpec:
    observations, states = arrays["observations"], arrays.get("states")
    count = arrays["masks"].shape[3] if "masks" in arrays else n_actions
    counts = [count or largest + 1 for largest in actions.max(0).tolist()]
    box = make_unbounded_box(observations.shape[3:] or (1,), observations.dtype)
    state_space = None if states is None else make_unbounded_box(states.shape[2:] or (1,), states.dtype)
    names = [f"agent_{index}" for index in range(len(counts))]
    spec = TeamSpec.from_spaces(names, [box] * len(names), [*map(Discrete, counts)], state_space)
    return replace(spec, has_dynamic_agents="masks" in arrays or "present" in arrays)
