"""The numbers in the infos of an episode's last step."""

from collections.abc import Mapping
from typing import Any

import numpy as np

SUCCESS_KEYS = ("success", "is_success", "battle_won", "won", "win")  # in order of precedence


def add_success[T](info: dict[str, T]) -> dict[str, T]:
    """`info` with its win or success flag, if it has one, under the key "success" too."""
    return info | next(({"success": info[key]} for key in SUCCESS_KEYS if key in info), {})


def extract_numbers(infos: Any, agents: Any) -> dict[str, float]:
    """The scalars in `infos` and in the agents' entries of it. A key that several have gets their mean."""
    if not isinstance(infos, Mapping):
        return {}
    values: dict[str, list[float]] = {}
    for info in (infos, *(infos.get(key) for key in (*agents, "common", "__all__", "__common__"))):
        for key, value in info.items() if isinstance(info, Mapping) else ():
            is_scalar = isinstance(value, int | float) or getattr(value, "shape", None) == ()
            if is_scalar and np.asarray(value).dtype.kind in "biuf":
                values.setdefault(str(key), []).append(float(value))
    return add_success({key: sum(numbers) / len(numbers) for key, numbers in values.items()})
