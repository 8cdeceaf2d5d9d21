"""two-step-v0: does a learner give up a safe payoff for a better one that needs both agents?

From Rashid et al. (2018). Agent 0's first action selects the reward table of the second step:

    action 0: [[7, 7], [7, 7]]        action 1: [[0, 1], [1, 8]]

Answer: select the second table, for a return of 8. On uniform data VDN learns [[-1.5, 2.5], [2.5, 6.5]]
for that table, so it selects the first table, for 7.
"""

from typing import Any

import numpy as np

from mafqi.envs.finite import TERMINAL_INDEX, FiniteGame
from mafqi.envs.game import Structure


class TwoStep(FiniteGame):
    question = "Does a learner give up a safe 7 for an 8 that needs both agents?"
    structure = Structure(reward_additive=False, transition_additive=True, q_class="monotone")
    state_names = ("start", "safe table", "risky table")

    def __init__(self, *, gamma: float = 0.99, **params: Any) -> None:
        rewards = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]], dtype=float)
        successors = np.full(rewards.shape, TERMINAL_INDEX)
        successors[0] = [[1, 1], [2, 2]]
        super().__init__(rewards, successors, gamma=gamma, **params)
