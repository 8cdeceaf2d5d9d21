"""Outside envs under the PettingZoo parallel API, and the spec that is read from them."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper

from mafqi.agents.adapters.gymnasium_env import GymnasiumParallelEnv, validate_reset_result
from mafqi.agents.adapters.smac_env import SmacParallelEnv, is_smac_style
from mafqi.agents.adapters.spaces import (
    concatenate_numbers,
    convert_space,
    format_one_line,
    make_unbounded_box,
    serialize_space,
)
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.errors import InputError


def convert_to_parallel(env: Any) -> Any:
    """`env` under the parallel API. Raises InputError if it follows no supported API."""
    if _is_turn_based(env):
        agent = env.possible_agents[0]
        raise InputError(
            f"The env is turn-based: {agent} acts alone in {format_one_line(env.action_space(agent))}. "
            "The agents must act simultaneously, so use the env's parallel_env(), if it has one."
        )
    is_gymnasium = any(base.__module__ in ("gymnasium.core", "gym.core") for base in type(env).__mro__)
    if is_gymnasium and not callable(getattr(env, "action_space", None)):
        return GymnasiumParallelEnv(env)
    if not hasattr(env, "possible_agents"):
        if is_smac_style(env):
            return SmacParallelEnv(env)
        raise InputError(
            f"The env factory returned {type(env).__name__}. Return a mafqi.Game, a PettingZoo parallel env "
            "with possible_agents, a Gymnasium env with one entry per agent, or a SMAC-style env."
        )
    return env


def _is_turn_based(env: Any) -> bool:
    """Wrappers hold the inner env under any name, so every attribute that is a parallel env is searched."""
    pending, visited = [env], set()
    while pending:
        if isinstance(current := pending.pop(), turn_based_aec_to_parallel_wrapper):
            return True
        visited.add(id(current))
        attributes = getattr(current, "__dict__", {}).values()
        pending += [x for x in attributes if hasattr(type(x), "observation_space") and id(x) not in visited]
    return isinstance(env, AECEnv)


def read_spec(env: Any) -> tuple[TeamSpec, list[str]]:
    """The spec of a parallel env, which is reset, and notes on whether it has masks and a state."""
    agents = env.possible_agents
    spec = TeamSpec.from_spaces(
        agents,
        [_get_space(env, "observation_space", agent) for agent in agents],
        [_get_space(env, "action_space", agent) for agent in agents],
    )
    try:
        observations, infos = validate_reset_result(env.reset(seed=0))
    except TypeError as error:
        if "unexpected keyword argument 'seed'" in str(error):
            raise InputError(
                "env.reset() takes no seed. Write reset(self, seed=None, options=None)."
            ) from None
        raise
    spec = replace(spec, state_space=_infer_state_space(env))
    return spec, _make_notes(env, spec, observations, infos)


def _get_space(env: Any, method_name: str, agent: Any) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your environment should override")
            return getattr(env, method_name)(agent)
    except (AttributeError, NotImplementedError, TypeError) as error:
        raise InputError(
            f"env.{method_name}({agent!r}) failed ({format_one_line(error)}). "
            f"Define {method_name}(self, agent), returning a space from gymnasium.spaces."
        ) from error


def _infer_state_space(env: Any) -> Space[Any] | None:
    if (state := _get_state(env)) is None:
        return None
    declared = convert_space(getattr(env, "state_space", None))
    if isinstance(declared, spaces.Dict | spaces.Tuple | spaces.Discrete | spaces.MultiDiscrete):
        serialize_space(declared)  # raises for a nested space that is not supported
        return declared
    array = state if isinstance(state, np.ndarray) and state.ndim else concatenate_numbers(state)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"env.state() must be numbers, but its dtype is {array.dtype}. Correct or remove it."
        )
    if isinstance(declared, spaces.Box) and (declared.shape, declared.dtype) == (array.shape, array.dtype):
        return declared
    return make_unbounded_box(array.shape, array.dtype) if array.size else None


def _get_state(env: Any) -> Any:
    try:
        return env.state() if hasattr(env, "state") else None
    except NotImplementedError:
        return None
    except AttributeError as error:
        if error.name != "metadata":
            raise
        return None  # ParallelEnv.state reads `metadata` to report that there is no state
    except TypeError:
        if callable(getattr(getattr(env, "unwrapped", env), "state", None)):
            raise
        return None  # `self.state = ...` hides the method, as in PettingZoo's own tutorial


def _make_notes(env: Any, spec: TeamSpec, observations: Any, infos: Any) -> list[str]:
    dicts = [value for value in (observations, infos) if isinstance(value, dict)]
    entries = [value for outer in dicts for value in outer.values() if isinstance(value, dict)]
    keys = {str(key) for entry in dicts + entries for key in entry}
    names = sorted(keys) + [
        f"{name}()"
        for name in dir(type(getattr(env, "unwrapped", env)))
        if name.removeprefix("get_") in ("action_mask", "action_masks", "global_state") or name == "get_state"
    ]
    mask_names = [
        n for n in names if any(word in n.lower() for word in ("mask", "avail", "legal", "valid_act"))
    ]
    state_names = [name for name in names if name.lower().removesuffix("()").endswith("state")]
    has_masks = any("action_mask" in entry for entry in entries)
    notes = describe_findings(has_masks, spec.state_size)
    if mask_names and not has_masks:
        notes[0] += f" {mask_names[0]!r} is not used: put 'action_mask' in each agent's observation or info."
    if state_names and not spec.state_size:
        notes[1] += f" {state_names[0]!r} is not used as one: define state()."
    return notes


def describe_findings(has_masks: bool, state_size: int) -> list[str]:
    return [
        f"Action masks: {'found' if has_masks else 'none found'}.",
        f"State: {f'found, with {state_size:,} features' if state_size else 'none found'}.",
    ]
