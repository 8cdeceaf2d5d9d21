"""The loop of a run: iterate, evaluate, log and checkpoint, and stop cleanly whatever ends it."""

import contextlib
import math
import sys
import time

import numpy as np

from mafqi.agents.algorithms.monotonicity import is_monotone
from mafqi.agents.learner import Iteration
from mafqi.runs import files
from mafqi.runs.directory import Evaluation, Run, Status
from mafqi.training import console
from mafqi.training.assessment import get_score
from mafqi.training.callbacks import Callback, CallbackInfo
from mafqi.training.checkpoints import save_best_policy, save_checkpoint
from mafqi.training.evaluator import RunEvaluator
from mafqi.training.interrupts import Interrupts
from mafqi.training.session import Session
from mafqi.training.tensorboard_logger import TensorBoardLogger, is_interval_reached


class Trainer:
    """Takes `session` to its last step, in a run directory whose lock the caller holds."""

    def __init__(self, run: Run, session: Session, callback: Callback | None, quiet: bool) -> None:
        self.run, self.session, self.callback, self.quiet = run, session, callback, quiet
        # Evaluations after the checkpoint belong to steps that were lost, and will be taken again.
        self.history = [row for row in run.history() if row["step"] <= session.progress.steps]
        self._interrupts = Interrupts()
        self._start_time = time.perf_counter() - run.info.seconds
        self._evaluation_seconds = run.info.evaluation_seconds
        self._saved_time, self._saved_steps = 0.0, -1
        self._warning_kinds: set[str] = set()

    def train(self) -> None:
        with self._interrupts.defer_signals():
            self.run.info.status, self.run.info.error = "running", None
            self.run.write_config()
            self.run.write_history(self.history)
            self._save()
            try:
                self._run_loop()
            except BaseException as error:
                self._stop(error)
                raise
            status: Status = "finished" if self.session.progress.diverged_at is None else "diverged"
            self._write_status(status if self.session.is_finished else "stopped")

    def _run_loop(self) -> None:
        run, session = self.run, self.session
        with (
            session.activate(),
            contextlib.closing(RunEvaluator(session)) as self._evaluator,
            contextlib.closing(TensorBoardLogger(run.path, session)) as self._logger,
            contextlib.closing(console.Console(run, session.progress.steps, self.quiet)) as self._console,
        ):
            is_warm_start = bool(run.config.init_from) and not session.progress.steps
            self._evaluate(is_forced=is_warm_start)
            while not session.is_finished:
                if time.perf_counter() - self._saved_time >= session.config.checkpoint_seconds:
                    self._save()
                iteration = session.iterate(while_collecting=self._interrupts.allow_signals)
                self._report(iteration)
                if session.is_finished:
                    self._save()  # first, because the last evaluation may be slow, or fail
                if not self._call_callback(iteration, self._evaluate()):
                    break
            self._save()
            self._evaluate(is_forced=True)
            self._logger.log_figure()

    def _report(self, iteration: Iteration) -> None:
        session, warning = self.session, None
        self._console.advance(iteration.steps)
        if session.progress.diverged_at is not None:
            warning = self._warn_once(
                "divergence",
                f"The values have diverged: at step {session.progress.steps:,} a target is "
                f"{iteration.max_target:.3g}, and the rewards allow {session.value_bound:.3g}. "
                "Try a lower --gamma, other --data or another --algo.",
            )
        self._logger.log_iteration(iteration, warning)

    def _call_callback(self, iteration: Iteration, evaluation: Evaluation | None) -> bool:
        """Returns whether the run continues."""
        if self.callback is None:
            return True
        session, recent = self.session, self.session.progress.recent
        info = CallbackInfo(
            steps=session.progress.steps,
            total_steps=session.total_steps,
            metrics=dict(iteration.metrics),
            episode_return=float(np.mean(recent, 0)[0]) if recent else None,
            evaluation=evaluation and dict(evaluation),
            policy=session.policy,
            config=session.config,
            run_dir=self.run.path,
            _session=session,
        )
        result = self.callback(info)
        return result is not False and result is not np.False_

    def _evaluate(self, is_forced: bool = False) -> Evaluation | None:
        """Evaluate at each interval and at the end, but never twice at one step."""
        session, steps, info = self.session, self.session.progress.steps, self.run.info
        last = self.history[-1]["step"] if self.history else 0
        is_due = (
            is_forced or session.is_finished or is_interval_reached(last, steps, session.config.eval_every)
        )
        if not is_due or (self.history and last == steps):
            return None
        start_seconds = self._get_seconds()
        with self._interrupts.allow_signals():
            scores = self._evaluator.evaluate()
        row = {"step": steps, "seconds": round(start_seconds - self._evaluation_seconds, 3), **scores}
        self._evaluation_seconds += self._get_seconds() - start_seconds
        if (score := get_score(row).mean) >= (-math.inf if info.best_score is None else info.best_score):
            save_best_policy(self.run, session, score)
        self._logger.log_evaluation(row)
        self.history.append(row)
        self.run.write_history(self.history)
        self._console.print_evaluation(row)
        self._warn_of_problems(row)
        return row

    def _warn_of_problems(self, row: Evaluation) -> None:
        session = self.session
        if "cut_episodes" in row:
            self._warn_once(
                "cut episodes",
                "Evaluation episodes that have not ended are cut, so their returns are partial (cut_episodes "
                "in progress.csv). The evaluate command plays them to their end, or to --episode-limit "
                f"{session.config.episode_limit:,}.",
            )
        if session.learner.algorithm.value_normalizer.has_outliers:
            self._warn_once(
                "outliers",
                "A few rewards are far outside the usual range. Where the agents cannot predict them, they "
                "are treated as noise. If their expected value matters, set --outlier-threshold 1e30.",
            )
        if not is_monotone(session.learner.algorithm):
            self._warn_once(
                "monotonicity",
                "The mixer's value falls as a utility rises, so the agents' own best actions are not the "
                "team's. Make its weights positive, as examples/my_mixer.py does.",
            )

    def _warn_once(self, kind: str, message: str) -> str | None:
        """Returns `message` if it is the first of its kind."""
        if kind in self._warning_kinds:
            return None
        self._warning_kinds.add(kind)
        self._console.warn(message)
        return message

    def _save(self) -> None:
        if self._saved_steps != self.session.progress.steps:
            self._record_seconds()
            save_checkpoint(self.run, self.session)
            self._saved_time, self._saved_steps = time.perf_counter(), self.session.progress.steps

    def _stop(self, error: BaseException) -> None:
        """Record why the run ended, and save it unless a fit was interrupted or failed."""
        is_interrupt = isinstance(error, KeyboardInterrupt)
        cause = None if is_interrupt else f"{type(error).__name__}: {error}"
        # A full disk must not hide the first error.
        with contextlib.suppress(files.StorageError):
            if self.session.is_consistent:
                self._save()
        with contextlib.suppress(files.StorageError):
            self._write_status("interrupted" if is_interrupt else "failed", cause)
        if not self.quiet:
            print(console.format_stop_message(self.run), file=sys.stderr)

    def _write_status(self, status: Status, error: str | None = None) -> None:
        self.run.info.status, self.run.info.error = status, error
        self._record_seconds()
        self.run.write_info()

    def _record_seconds(self) -> None:
        info = self.run.info
        info.seconds, info.evaluation_seconds = self._get_seconds(), round(self._evaluation_seconds, 3)

    def _get_seconds(self) -> float:
        return round(time.perf_counter() - self._start_time, 3)
