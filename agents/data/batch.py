"""What the replay buffer returns, and what networks and algorithms read."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """What the team observes at consecutive steps, in the env's units."""

    observations: Tensor  # (batch, time, agent, feature): flattened, and 0 if absent or padding
    action_mask: Tensor  # (batch, time, agent, action): an absent agent has action 0 alone
    agent_mask: Tensor  # (batch, time, agent): true for the agents that are present
    state: Tensor  # (batch, time, feature): no features if the env has no state, or it is not used
    hidden_state: Tensor | None = None  # (batch, agent, unit), before the first step; None means zeros
    # (batch, time, agent), and -1 at an episode's start. None means the greedy ones, one step at a time.
    previous_actions: Tensor | None = None


class Batch(NamedTuple):
    """Sequences of transitions."""

    inputs: Inputs
    actions: Tensor  # (batch, time, agent)
    reward: Tensor  # (batch, time): the team's
    discount: Tensor  # (batch, time): gamma, or 0 where the step terminated the episode
    next_inputs: Inputs
    valid_mask: Tensor  # (batch, time): false on padding, and between two episodes


def map_tensors[T](function: Callable[[Tensor], Tensor], value: T) -> T:
    """`value` with `function` applied to each tensor in its nested tuples and dicts."""
    result: Any = value
    if isinstance(value, Tensor):
        result = function(value)
    elif isinstance(value, dict):
        result = {name: map_tensors(function, item) for name, item in value.items()}
    elif isinstance(value, tuple):
        result = getattr(value, "_make", tuple)([map_tensors(function, item) for item in value])
    return result  # type: ignore[no-any-return]


def list_tensors(value: object) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in its order."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, value)  # type: ignore[arg-type]
    return tensors
