"""A run's TensorBoard output, through Stable-Baselines3's logger. docs/runs.md lists the tags."""

import contextlib
import os
import socket
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import Figure, Logger, TensorBoardOutputFormat
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from mafqi import theory
from mafqi.agents.learner import Iteration
from mafqi.agents.policy import Policy
from mafqi.runs.directory import EVALUATION_TAGS, Evaluation
from mafqi.runs.files import translate_write_errors
from mafqi.training.behaviour import BehaviourStatistics
from mafqi.training.hparams import make_summaries
from mafqi.training.session import Session

# Each chart has regular expressions for its tags.
_CHARTS = {
    "Learning": {
        "Return, beside random play": [
            *("eval/mean_reward", "rollout/ep_rew_mean"),
            *("eval/random_return", "oracle/optimal_return"),
        ],
        "Normalized regret": ["oracle/normalized_regret"],
        "Error against Q*": ["oracle/q_rmse", "oracle/q_max_error"],
    },
    "Behaviour": {
        "Return of each agent": ["agent_return/.*"],
        "Action entropy of each agent": ["action_entropy/.*"],
        "Exploration, and truncated episodes": ["rollout/exploration_rate", "rollout/truncated_fraction"],
        "Episode length": ["rollout/ep_len_mean", "eval/mean_ep_length"],
    },
    "Health": {
        "Mean Q and target": ["train/q_mean", "train/target_mean"],
        "Loss": ["train/loss"],
        "Gradient norm": ["train/gradient_norm"],
        "Largest target and its bound": ["train/max_target", "train/value_bound"],
        "Steps per second": ["time/fps"],
    },
}
_LAYOUT = {
    category: {title: ["Multiline", tags] for title, tags in charts.items()}
    for category, charts in _CHARTS.items()
}


class TensorBoardLogger:
    def __init__(self, path: Path, session: Session) -> None:
        self.path, self.session, steps = path, session, session.progress.steps
        _wait_for_later_filename(path)
        with translate_write_errors(path):
            output = TensorBoardOutputFormat(str(path))
            self.logger = Logger(str(path), [output])
            # Readers drop the points of an earlier process from here on: they came after its last checkpoint.
            restart = Event(session_log=SessionLog(status=SessionLog.START))
            assert output.writer.file_writer is not None
            self._file_writer: Any = output.writer.file_writer
            self._file_writer.add_event(restart, steps + 1 if steps else 0)
            if not steps:
                output.writer.add_custom_scalars(_LAYOUT)
                for summary in make_summaries(session.config, session.spec.n_agents, session.source.game):
                    self._file_writer.add_summary(summary)
                self._dump({})
        self._start: tuple[float, int] = time.perf_counter(), steps
        self._logged_steps: int = steps
        self._behaviour: BehaviourStatistics = BehaviourStatistics(session.spec)
        self._previous_policy: Policy | None = self._take_snapshot()

    def log_iteration(self, iteration: Iteration, warning: str | None) -> None:
        session, progress = self.session, self.session.progress
        previous, self._previous_policy = self._previous_policy, self._take_snapshot()
        self._behaviour.add(iteration)
        if warning:
            self.logger.record("train/divergence", warning)
        elif not (
            session.is_finished
            or is_interval_reached(self._logged_steps, progress.steps, session.config.log_every)
        ):
            return
        self._logged_steps, settings = progress.steps, session.learner.config
        scalars = {
            **{f"train/{name}": value for name, value in iteration.metrics.items()},
            "train/max_target": iteration.max_target,
            "train/value_bound": session.value_bound,
            "train/diverged": float(progress.diverged_at is not None),
            "train/learning_rate": session.schedule.learning_rate_factor * settings.learning_rate,
            "train/n_updates": progress.iterations * settings.gradient_steps,
            "time/fps": (progress.steps - self._start[1]) / (time.perf_counter() - self._start[0]),
            **{f"train/{name}": value for name, value in session.policy.agents.compute_metrics().items()},
        }
        if previous:
            scalars["train/one_step_error"] = theory.one_step_error(
                previous.game, previous, session.policy, sigma=session.sigma, seed=progress.iterations
            )
        if progress.recent:
            scalars["rollout/ep_rew_mean"], scalars["rollout/ep_len_mean"] = np.mean(progress.recent, 0)
            scalars["rollout/exploration_rate"] = session.schedule.epsilon
        with translate_write_errors(self.path):
            self._file_writer.add_summary(self._behaviour.make_summary(), progress.steps)
        self._behaviour = BehaviourStatistics(session.spec)
        self._dump(scalars)

    def log_evaluation(self, row: Evaluation) -> None:
        tags = {name: tag for name, tag in EVALUATION_TAGS.items() if "regret" in row or "oracle/" not in tag}
        extra_names = [name for name in row if name.startswith("info/") or name == "random_return"]
        self._dump(
            {tag: row[name] for name, tag in tags.items() if name in row}
            | {f"eval/{name}": row[name] for name in extra_names}
        )

    def log_figure(self) -> None:
        if game := self.session.source.game:
            from mafqi.figures import comparison

            policy = self.session.policy
            figure = comparison(game, policy.batched(remember=False), policy.q_total)
            self._dump({"oracle/values_and_policy": Figure(figure, close=False)})

    def close(self) -> None:
        with contextlib.suppress(OSError):  # every dump was flushed, and has reported its own error
            self.logger.close()

    def _take_snapshot(self) -> Policy | None:
        """Q_k, where the data has a fixed sigma under which to measure the next step's error."""
        return theory.snapshot(self.session.policy) if self.session.config.data == "uniform" else None

    def _dump(self, values: dict[str, Any]) -> None:
        for tag, value in values.items():
            self.logger.record(tag, value)
        with translate_write_errors(self.path):
            self.logger.dump(self.session.progress.steps)


def is_interval_reached(last_step: float, step: int, interval: int | None) -> bool:
    """Whether a multiple of `interval` lies in (`last_step`, `step`]."""
    return interval is not None and step // interval > last_step // interval


def _wait_for_later_filename(directory: Path) -> None:
    """Readers take event files in the order of their names, whose timestamps have whole seconds."""
    prefix = f"events.out.tfevents.{int(time.time())}."
    if any(
        path.name > f"{prefix}{socket.gethostname()}.{os.getpid()}." for path in directory.glob(f"{prefix}*")
    ):
        time.sleep(1 - time.time() % 1)


def _suppress_writer_error(args: threading.ExceptHookArgs, default_hook: Any = threading.excepthook) -> None:
    """TensorBoard's thread prints a full disk as a traceback. It also re-raises the error in `_dump`."""
    if not (isinstance(args.exc_value, OSError) and type(args.thread).__module__.startswith("tensorboard.")):
        default_hook(args)


threading.excepthook = _suppress_writer_error
