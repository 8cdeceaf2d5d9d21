"""Observations and masks, from PettingZoo dicts or Gymnasium tuples to padded arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mafqi.agents.adapters.spaces import MISMATCH_ERRORS, format_one_line, write_flattened
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

SEQUENCE_TYPES = (tuple, list, np.ndarray)  # one entry per agent, in order


def encode_steps(
    spec: TeamSpec, observations: Sequence[Any], infos: Sequence[Any]
) -> tuple[Array, Array, Array, list[dict[Any, int]]]:
    """Observations, action_mask and agent_mask with a row per step, and the index of each step's agents."""
    shape = (len(observations), spec.n_agents)
    flattened = np.zeros((*shape, spec.observation_size), spec.observation_dtype)
    action_mask = np.zeros((*shape, spec.n_actions), bool)
    action_mask[..., 0] = True
    agent_mask = np.zeros(shape, bool)
    agent_indices = [
        _write_step(spec, observations[row], infos[row], flattened[row], action_mask[row], agent_mask[row])
        for row in range(len(observations))
    ]
    if not np.isfinite(flattened).all():
        raise InputError("An observation contains NaN or infinity. Check the env.")
    return flattened, action_mask, agent_mask, agent_indices


def _write_step(
    spec: TeamSpec, observations: Any, infos: Any, flattened: Array, action_mask: Array, agent_mask: Array
) -> dict[Any, int]:
    if isinstance(observations, SEQUENCE_TYPES):
        observations = split_by_agent(spec.names, observations, "observations")
    elif not isinstance(observations, Mapping):
        raise InputError(f"observations must be a dict with keys from {spec.names}.")
    agent_indices = {}
    for agent in observations:
        if (index := spec.agent_indices.get(str(agent))) is not None:
            agent_indices[agent] = index
        elif agent != "common":  # PettingZoo reserves this key for data that belongs to no agent
            raise InputError(f"Unknown agent {agent!r} in observations. The agents are {spec.names}.")
    infos = split_infos(list(agent_indices), infos)
    for agent, index in agent_indices.items():
        agent_mask[index] = True
        write_agent(spec, index, observations[agent], infos.get(agent), flattened, action_mask)
    return agent_indices


def find_action_mask(observation: Any, info: Any) -> Any:
    if (
        type(observation) is not np.ndarray
        and isinstance(observation, Mapping)
        and "action_mask" in observation
    ):
        return observation["action_mask"]
    return info.get("action_mask") if isinstance(info, dict) else None


def write_agent(
    spec: TeamSpec, index: int, observation: Any, info: Any, observations: Array, action_mask: Array
) -> None:
    """Write row `index` of the zeroed `observations` (agent, feature) and of `action_mask` (agent, action).

    A mask that allows no action leaves its row unchanged.
    """
    space, mask = spec.observation_spaces[index], find_action_mask(observation, info)
    if (
        type(observation) is np.ndarray
        and type(space) is spaces.Box
        and observation.dtype == space.dtype
        and observation.shape == space.shape
        and (observations.itemsize > 1 or observations.dtype == space.dtype)
    ):
        observations[index, : observation.size] = observation.ravel()  # the common case needs no checks
    else:
        if isinstance(observation, Mapping):
            is_declared = isinstance(space, spaces.Dict) and "observation" in space.spaces
            if "observation" in observation and not is_declared:
                observation = observation["observation"]  # the space omits the mask beside it
        try:
            write_flattened(space, observation, observations[index])
        except MISMATCH_ERRORS as error:
            raise InputError(
                f"The observation of {spec.names[index]} does not match its space, "
                f"{format_one_line(space):.300} ({format_one_line(error):.200}). Correct one of the two."
            ) from error
    if mask is None:
        action_mask[index] = spec.action_mask[index]
        return
    try:
        flags = spec.action_codecs[index].encode_mask(mask)
    except MISMATCH_ERRORS as error:
        raise InputError(
            f"The action_mask of {spec.names[index]} does not match "
            f"{format_one_line(spec.action_spaces[index])} ({format_one_line(error)}). "
            "Give one flag per action or, for several components, a tuple of masks."
        ) from error
    if np.count_nonzero(flags):
        action_mask[index, : len(flags)] = flags


def split_by_agent(agents: Sequence[Any], values: Any, description: str) -> dict[Any, Any]:
    """A dict by agent, from a dict or from a sequence with one entry per agent."""
    if isinstance(values, Mapping):
        return dict(values)
    if len(values) != len(agents):
        raise InputError(f"There are {len(values)} {description} for {len(agents)} agents. Give one each.")
    return dict(zip(agents, values, strict=True))


def split_infos(agents: Sequence[Any], infos: Any) -> Mapping[Any, Any]:
    """PettingZoo infos, from those, from a list of them, or from one info with a mask for each agent."""
    if not infos:
        return {}
    if not isinstance(infos, Mapping):
        return split_by_agent(agents, infos, "infos")
    if infos.get("action_mask") is None:
        return infos
    masks = split_by_agent(agents, infos["action_mask"], "masks in info['action_mask']")
    return {**infos, **{a: {**infos.get(a, {}), "action_mask": mask} for a, mask in masks.items()}}
