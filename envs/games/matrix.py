"""matrix-v0: does a learner find a joint action that is best together and worst alone?

From Son et al. (2019). One step, whose reward comes from a table with one axis for each agent. By default,

    [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]]

Answer: Q* is the table, and (0, 0) returns 8. On uniform data VDN learns
[[-56, -44, -44], [-44, -32, -32], [-44, -32, -32]] / 9, and its return is 0.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mafqi.envs.checks import format_briefly
from mafqi.envs.errors import InputError
from mafqi.envs.finite import TERMINAL_INDEX, FiniteGame
from mafqi.envs.game import Array, Structure

DEFAULT_PAYOFF = ((8, -12, -12), (-12, 0, 0), (-12, 0, 0))
MAX_PAYOFF_AXES, MAX_PAYOFF_AXIS_LENGTH, MAX_PAYOFF_ENTRIES = 20, 1024, 1 << 20


class Matrix(FiniteGame):
    question = "Does a learner find a joint action that is best together and worst alone?"
    structure = Structure(reward_additive=False, transition_additive=True, q_class="IGM only")
    state_names = ("payoff",)

    def __init__(self, *, payoff: ArrayLike = DEFAULT_PAYOFF, **params: Any) -> None:
        rewards = _check_payoff(payoff)[None]
        super().__init__(rewards, np.full(rewards.shape, TERMINAL_INDEX), **params)

    @property
    def payoff(self) -> Array:
        table: Array = self._rewards[0].copy()
        return table


def _get_nested_shape(value: Any) -> tuple[int, ...]:
    """Return the shape that `value` would have as an array, without allocating that array."""
    if isinstance(value, list | tuple | range) and value:
        return (len(value), *_get_nested_shape(value[0]))
    return tuple(getattr(value, "shape", ()))


def _check_payoff(payoff: ArrayLike) -> Array:
    shape = _get_nested_shape(payoff)
    if (
        len(shape) > MAX_PAYOFF_AXES
        or max(shape, default=0) > MAX_PAYOFF_AXIS_LENGTH
        or math.prod(shape) > MAX_PAYOFF_ENTRIES
    ):
        raise InputError(
            f"payoff has shape {shape}. Use a table with at most {MAX_PAYOFF_AXES} agents, "
            f"{MAX_PAYOFF_AXIS_LENGTH:,} actions per agent and {MAX_PAYOFF_ENTRIES:,} entries."
        )
    try:
        table = np.asarray(payoff)
    except ValueError:
        raise InputError(
            f"payoff is ragged; give its rows equal lengths: {format_briefly(payoff)}."
        ) from None
    if table.dtype.kind not in "iuf" or table.ndim < 2 or table.size == 0:
        raise InputError(
            f"payoff must be a table of numbers like [[1, 0], [0, 1]], not {format_briefly(payoff)}."
        )
    if not np.isfinite(table).all():
        raise InputError("payoff must be finite; replace its NaN or infinite entries.")
    return table.astype(float)
