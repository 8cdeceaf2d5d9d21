"""Adapters from other policy interfaces to the batched function that `score` takes."""

import copy
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mafqi.envs.checks import format_briefly
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array
from mafqi.envs.gymnasium_env import JointActionSpace
from mafqi.envs.scoring import PolicyFunction

DictPolicy = Callable[[dict[str, Array]], Mapping[str, Any]]

# A standardized value lies in [0, 1] about one time in three, so this many rule out standardization.
_MIN_RAW_VALUE_COUNT = 24
_NORMALIZER_REMEDY = (
    "Pass normalizer= the VecNormalize that it was trained under, or the path that VecNormalize.save wrote. "
    "If it was trained on raw observations, pass normalizer=False."
)


class _BatchedDictPolicy:
    def __init__(self, act: DictPolicy) -> None:
        self._act = act
        self._episode_policies: list[DictPolicy] = []

    def reset(self) -> None:
        self._episode_policies = []

    def __call__(self, observations: Array) -> Array:
        if len(self._episode_policies) != len(observations):
            self._episode_policies = [self._make_episode_policy() for _ in observations]
        agents = [f"agent_{i}" for i in range(observations.shape[1])]
        action_dicts = [
            act(dict(zip(agents, row, strict=True)))
            for act, row in zip(self._episode_policies, observations, strict=True)
        ]
        try:
            return np.array([[actions[agent] for agent in agents] for actions in action_dicts])
        except KeyError as error:
            raise InputError(f"The policy returned no action for {error}.") from None

    def _make_episode_policy(self) -> DictPolicy:
        if not hasattr(getattr(self._act, "__self__", self._act), "reset"):
            return self._act
        act = copy.deepcopy(self._act)  # a bound method is copied with its object
        owner: Any = getattr(act, "__self__", act)
        owner.reset()
        return act


def from_dict_policy(act: DictPolicy) -> PolicyFunction:
    """Adapt a PettingZoo-style policy, which maps a dict of observations to a dict of actions.

    If `act` is, or is a method of, an object with a `reset` method, each episode gets its own copy of that
    object, so it may keep a hidden state. Any other `act` is shared by all episodes.
    """
    return _BatchedDictPolicy(act)


def from_sb3(model: Any, normalizer: Any = None) -> PolicyFunction:
    """Adapt a Stable-Baselines3 model: a controller of the whole team, or a policy shared by the agents.

    `normalizer` is the VecNormalize that `model` was trained under, the path of a saved one (a pickle), or
    False for raw observations. By default it is taken from the model's env.
    """
    space = model.observation_space
    if np.any(getattr(space, "low", None) != 0) or np.any(space.high != 1):
        raise InputError(
            f"The model's observation space is {format_briefly(space)}, but a game's is a Box in [0, 1]. "
            "Pass score() a function that applies the same observation wrappers, then calls model.predict."
        )
    normalizers = _find_normalizers(model) if normalizer is None else _load_normalizers(normalizer)
    is_joint = isinstance(model.action_space, JointActionSpace)
    is_shared = is_shared_policy(model)

    def predict_actions(observations: Array) -> Array:
        n, n_agents, obs_dim = observations.shape
        if is_shared:
            inputs = observations.reshape(n * n_agents, obs_dim)
        elif space.shape == (obs_dim,):  # observe="global": every agent observes the whole state
            inputs = observations[:, 0]
        else:
            inputs = observations.reshape(n, n_agents * obs_dim)
        if inputs.shape[1:] != space.shape:
            raise InputError(
                f"The model takes observations of shape {space.shape}, but this game gives it "
                f"{inputs.shape[1:]}. Score the game that it was trained on, with the same parameters."
            )
        for wrapper in normalizers:
            inputs = wrapper.normalize_obs(inputs)
        actions = model.predict(inputs, deterministic=True)[0]
        if is_joint:
            actions = model.action_space.decode_actions(actions, (n,))
        return np.reshape(actions, (n, -1))

    return predict_actions


def is_shared_policy(model: Any) -> bool:
    """Return whether a Stable-Baselines3 model chooses one agent's action, not the whole team's."""
    return not (isinstance(model.action_space, JointActionSpace) or model.action_space.shape)


def _list_normalizers(env: Any) -> list[Any]:
    """Return the VecNormalize wrappers of `env`, innermost first. `vars` avoids attribute forwarding."""
    attributes = getattr(env, "__dict__", {})
    inner = _list_normalizers(attributes["venv"]) if "venv" in attributes else []
    return [*inner, env] if "norm_obs" in attributes else inner


def _load_normalizers(normalizer: Any) -> list[Any]:
    if normalizer is False:
        return []
    source = normalizer
    if isinstance(source, str | os.PathLike):
        try:
            normalizer = pickle.loads(Path(source).expanduser().read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            cause = getattr(error, "strerror", "not a saved VecNormalize")
            raise InputError(f"Cannot read normalizer={source}: {cause}. Check the path.") from None
    if not (normalizers := _list_normalizers(normalizer)):
        raise InputError(
            f"normalizer must be a VecNormalize, its path or False, not {format_briefly(source)}."
        )
    return normalizers


def _find_normalizers(model: Any) -> list[Any]:
    """Return the normalizers of the model's env. Raise if the model may have been trained under others.

    `model.save` omits the normalizer, but keeps the last observations. `_last_obs` is None after `set_env`
    or `load(env=...)`, and `_last_original_obs` is None only if there never was a VecNormalize.
    """
    if hasattr(model, "state_dict"):
        raise InputError(f"model.policy does not record how it was trained. {_NORMALIZER_REMEDY}")
    env, last_observations = getattr(model, "env", None), getattr(model, "_last_obs", None)
    normalizers = _list_normalizers(env)
    if getattr(model, "_last_original_obs", None) is None and not normalizers:
        return []
    if last_observations is None:  # the env was replaced, and a new VecNormalize has seen too few samples
        counts = [(n.obs_rms if n.norm_obs else n.ret_rms).count for n in normalizers]
        is_known = max(counts, default=-1) >= model.num_timesteps / 2
    else:
        is_known = env is not None or _are_raw_observations(last_observations)
    if not is_known:
        raise InputError(f"This model's file does not store its observation statistics. {_NORMALIZER_REMEDY}")
    return normalizers


def _are_raw_observations(observations: Array) -> bool:
    values = np.unique(observations)
    is_one_hot = values[-1] == 1 and len(values) <= 2
    return bool(values[0] >= 0 and values[-1] <= 1 and (is_one_hot or len(values) >= _MIN_RAW_VALUE_COUNT))
