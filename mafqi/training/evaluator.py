"""The evaluations during a run."""

import math
from functools import cached_property

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.statistics import MAX_STEPS_PER_ENV
from mafqi.evaluation.episodes import play_episodes, score_policy, summarize_episodes
from mafqi.runs.directory import Evaluation
from mafqi.training.held_out import HeldOutEvaluator
from mafqi.training.session import Session

_CUT_FACTOR = 4  # an episode this many times longer than any seen so far may never end


class RunEvaluator:
    """Keeps its envs from one evaluation to the next, and never uses those of training."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._env: VectorEnv | None = None
        log = None if session.source.has_env else session.log
        self._held_out_evaluator = HeldOutEvaluator(session, log) if log else None

    def evaluate(self) -> Evaluation:
        """The last evaluation plays new episodes, and more of them. The others repeat one set."""
        if self._held_out_evaluator:
            return self._held_out_evaluator.evaluate()
        session, config = self.session, self.session.config
        count = (config.final_eval_episodes if session.is_finished else config.eval_episodes) or 1
        seed = session.evaluation_seed + session.is_finished
        if session.source.game:
            return score_policy(session.policy, count, seed)
        if self._env is None:
            # A batched env of another size would have to compile again.
            max_count = math.inf if session.source.is_batched else config.eval_episodes or 1
            self._env = session.make_env(int(min(config.n_envs or 1, max_count)), with_state=False)
        episodes = play_episodes(self._env, session.policy.agents, count, self._get_limit(), seed)
        return summarize_episodes(episodes) | self._random_scores

    def close(self) -> None:
        if self._env:
            self._env.close()

    @cached_property
    def _random_scores(self) -> Evaluation:
        """Random play, once: as many episodes as an evaluation has, or as fit in 0.5% of the run's steps."""
        assert self._env is not None
        session, limit = self.session, self._get_limit()
        length = session.get_statistics().episode_length or limit
        count = max(session.config.eval_episodes or 1, min(session.total_steps // (200 * length), 1000))
        scores = summarize_episodes(play_episodes(self._env, None, count, limit, session.evaluation_seed))
        return {"random_return": scores["return_mean"], "random_return_ci95": scores["return_ci95"]}

    def _get_limit(self) -> int:
        """The step at which episodes are cut, so that an endless env cannot take most of the run's time."""
        session = self.session
        longest = max(session.get_statistics().episode_length or 0, session.progress.max_episode_length)
        budget = session.total_steps // 50  # for every evaluation, so that their returns can be compared
        limit = max(_CUT_FACTOR * longest, MAX_STEPS_PER_ENV) if longest else max(budget, 100)
        return min(limit, session.config.episode_limit)
