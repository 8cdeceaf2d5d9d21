"""The agents of an env and their spaces, which is all that networks and buffers need to know of it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mafqi.agents.adapters.actions import DISCRETE_SPACES, ActionCodec
from mafqi.agents.adapters.spaces import (
    MISMATCH_ERRORS,
    concatenate_numbers,
    convert_space,
    deserialize_space,
    format_one_line,
    iterate_leaves,
    select_storage_dtype,
    serialize_space,
    write_flattened,
)
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array, Game

MAX_AGENTS = 1_024
MAX_ACTIONS = 10_000
MAX_FEATURES = 1_000_000


@dataclass(frozen=True)
class TeamSpec:
    """A run directory stores it, so that a policy can be rebuilt without the env."""

    names: list[str]
    observation_spaces: list[Space[Any]]
    action_spaces: list[Space[Any]]
    state_space: Space[Any] | None = None
    has_dynamic_agents: bool = True  # agents may be absent, and masks may change from step to step

    @classmethod
    def from_spaces(
        cls,
        agents: Sequence[Hashable],
        observation_spaces: Sequence[Any],
        action_spaces: Sequence[Any],
        state_space: Space[Any] | None = None,
    ) -> "TeamSpec":
        """The spec of an outside env. Raises InputError for spaces that the learner does not support."""
        names = [str(agent) for agent in agents]
        if not 1 <= len(names) <= MAX_AGENTS or len(set(names)) < len(names):
            raise InputError(
                f"The env has {len(names)} possible_agents. "
                f"Give it 1 to {MAX_AGENTS}, with ids that differ as text."
            )
        observations, actions = (
            [*map(convert_space, observation_spaces)],
            [*map(convert_space, action_spaces)],
        )
        for name, observation_space, action_space in zip(names, observations, actions, strict=True):
            _validate_action_space(name, action_space)
            _validate_observation_space(name, observation_space)
        return cls(names, observations, actions, state_space)

    @classmethod
    def from_game(cls, game: Game) -> "TeamSpec":
        return cls(
            [f"agent_{index}" for index in range(game.n_agents)],
            [spaces.Box(0, 1, (game.obs_dim,))] * game.n_agents,
            [spaces.Discrete(count) for count in game.action_counts],
            spaces.Box(0, 1, (game.n_agents * game.state_dim,)),
            has_dynamic_agents=False,
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "TeamSpec":
        return cls(
            list(data["names"]),
            [deserialize_space(space) for space in data["observation_spaces"]],
            [deserialize_space(space) for space in data["action_spaces"]],
            deserialize_space(data["state_space"]) if data["state_space"] else None,
            data["has_dynamic_agents"],
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "observation_spaces": [serialize_space(space) for space in self.observation_spaces],
            "action_spaces": [serialize_space(space) for space in self.action_spaces],
            "state_space": None if self.state_space is None else serialize_space(self.state_space),
            "has_dynamic_agents": self.has_dynamic_agents,
        }

    @cached_property
    def n_agents(self) -> int:
        return len(self.names)

    @cached_property
    def agent_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def observation_sizes(self) -> list[int]:
        return [spaces.flatdim(space) for space in self.observation_spaces]

    @cached_property
    def observation_size(self) -> int:
        return max(self.observation_sizes)

    @cached_property
    def observation_dtype(self) -> str:
        return select_storage_dtype(self.observation_spaces)

    @cached_property
    def state_size(self) -> int:
        return 0 if self.state_space is None else spaces.flatdim(self.state_space)

    @cached_property
    def state_dtype(self) -> str:
        return "float32" if self.state_space is None else select_storage_dtype([self.state_space])

    @cached_property
    def action_codecs(self) -> list[ActionCodec]:
        return [ActionCodec(space) for space in self.action_spaces]

    @cached_property
    def action_counts(self) -> list[int]:
        return [codec.count for codec in self.action_codecs]

    @cached_property
    def n_actions(self) -> int:
        return max(self.action_counts)

    @cached_property
    def action_mask(self) -> Array:
        """(agent, action): false on padding."""
        return np.arange(self.n_actions) < np.array(self.action_counts)[:, None]

    @cached_property
    def _layouts(self) -> list[list[dict[str, Any]]]:
        pairs = zip(self.observation_spaces, self.action_spaces, strict=True)
        return [[serialize_space(space, layout_only=True) for space in pair] for pair in pairs]

    @cached_property
    def is_homogeneous(self) -> bool:
        """Whether all agents have the same spaces, apart from the bounds and dtype of a Box."""
        return all(layout == self._layouts[0] for layout in self._layouts)

    def has_same_agents(self, other: "TeamSpec") -> bool:
        """Whether a policy for one spec can act in the other: bounds, dtypes and the state may differ."""
        return self.names == other.names and self._layouts == other._layouts

    def flatten_state(self, state: Any) -> Array:
        """What `env.state()` returned, as a new (feature,) array in `state_dtype`."""
        output = np.zeros(self.state_size, self.state_dtype)
        try:
            is_box = isinstance(self.state_space, spaces.Box)
            write_flattened(self.state_space, concatenate_numbers(state) if is_box else state, output)
        except MISMATCH_ERRORS as error:
            raise InputError(
                f"env.state() does not match {format_one_line(self.state_space)} ({format_one_line(error)}). "
                "Return the same structure and size at every step, or remove state()."
            ) from error
        return output


def _validate_action_space(name: str, space: Any) -> None:
    leaves = list(iterate_leaves(space))
    if not leaves or not all(isinstance(leaf, DISCRETE_SPACES) for leaf in leaves):
        raise InputError(
            f"{name} acts in {format_one_line(space)}, and value decomposition needs discrete actions: "
            "Discrete, MultiDiscrete or MultiBinary from gymnasium.spaces, or a Dict or Tuple of these. "
            "Use the env's discrete mode, or discretize the space."
        )
    if (count := ActionCodec(space).count) > MAX_ACTIONS:
        count_text = f"{count:,}" if count < 10**40 else "over 1e40"
        raise InputError(
            f"{name} has {count_text} actions in {format_one_line(space):.200}; the limit is "
            f"{MAX_ACTIONS:,}. Use fewer, or split the agent into several."
        )
    try:
        serialize_space(space)
    except InputError as error:
        raise InputError(f"Invalid action space of {name}: {error}") from None


def _validate_observation_space(name: str, space: Any) -> None:
    try:
        serialize_space(space, layout_only=True)
    except InputError as error:
        raise InputError(f"Invalid observation space of {name}: {error}") from None
    if (size := spaces.flatdim(space)) > MAX_FEATURES:
        raise InputError(f"{name} observes {size:,} numbers; the limit is {MAX_FEATURES:,}. Downsample them.")
