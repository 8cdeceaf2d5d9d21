"""two-state-v0: can additive iteration diverge in the smallest of games?

From Wang et al. (2021). In the one non-terminal state, (0, 0) has reward 1, and (1, 1) has reward 0 and
ends the episode. The other joint actions have reward 0 and leave the state unchanged.

Answer: play (0, 0), for V* = 1 / (1 - gamma). On uniform data, additive iteration follows
v <- 3/4 + (5/4) gamma v, and so diverges from gamma = 0.8.
"""

from typing import Any

import numpy as np

from mafqi.envs.finite import TERMINAL_INDEX, FiniteGame
from mafqi.envs.game import Structure


class TwoState(FiniteGame):
    question = "Can additive iteration diverge in the smallest of games?"
    structure = Structure(reward_additive=False, transition_additive=False, q_class="monotone")
    state_names = ("live",)

    def __init__(self, **params: Any) -> None:
        super().__init__(
            np.array([[[1.0, 0.0], [0.0, 0.0]]]), np.array([[[0, 0], [0, TERMINAL_INDEX]]]), **params
        )
