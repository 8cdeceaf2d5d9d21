"""The objects of the paper's analysis, on any game. See docs/theory.md. Nothing here imports torch."""

from mafqi.theory.additive import Additive, distance_from_additive, nearest_additive, project
from mafqi.theory.iteration import projected_iteration
from mafqi.theory.operators import bellman, one_step_error, q_pi, snapshot

__all__ = [
    "Additive",
    "bellman",
    "distance_from_additive",
    "nearest_additive",
    "one_step_error",
    "project",
    "projected_iteration",
    "q_pi",
    "snapshot",
]
