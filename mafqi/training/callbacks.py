"""What a user's callback receives after each iteration."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mafqi.agents.policy import Policy
from mafqi.config import Config
from mafqi.runs.directory import Evaluation
from mafqi.training.session import Session


@dataclass(frozen=True)
class CallbackInfo:
    """The state of a run after one iteration. A callback that returns False stops the run."""

    steps: int
    total_steps: int
    metrics: dict[str, float]  # of this iteration's fit, such as loss, q_mean and gradient_norm
    episode_return: float | None  # the mean over the last 100 training episodes, once one has ended
    evaluation: Evaluation | None  # the new row of progress.csv, if this iteration was evaluated
    policy: Policy = field(repr=False)  # it keeps learning; `policy.snapshot()` does not
    config: Config = field(repr=False)
    run_dir: Path
    _session: Session = field(repr=False)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """The session's own attributes, such as `progress` and `learner`, stay reachable."""
            return getattr(object.__getattribute__(self, "_session"), name)


Callback = Callable[[CallbackInfo], object]
