"""A Stable-Baselines3 callback that records a model's exact scores, for `mafqi report` and TensorBoard."""

import inspect
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np
import stable_baselines3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import Schedule

from mafqi.envs import Game, from_sb3
from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.policy_adapters import is_shared_policy
from mafqi.runs.files import PathLike
from mafqi.runs.score_writer import ScoreWriter, open_game

# These arguments of a model do not affect what it learns, or are recorded separately.
_IGNORED_ARGUMENTS = ("policy", "env", "seed", "device", "verbose", "tensorboard_log")
_NORMALIZER_SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma")


class ScoreCallback(BaseCallback):
    """Scores the model's greedy policy every `eval_freq` steps of the whole team, and at the end.

    `eval_freq` counts the steps of all envs together, and is by default a tenth of the run. `algo` and `seed`
    are by default the model's. `settings` are added to the model's. Other arguments are `ScoreWriter`'s.
    """

    def __init__(
        self,
        run_dir: PathLike,
        game: Game | str,
        eval_freq: int | None = None,
        *,
        algo: str | None = None,
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
        episodes: int = 256,
    ) -> None:
        super().__init__()
        self.game = open_game(game, env_args)[0]
        self.eval_freq = None if eval_freq is None else validate_integer("eval_freq", eval_freq, 1)
        self.writer: ScoreWriter | None = None  # created when training starts
        self._algo, self._seed, self._settings = algo, seed, dict(settings or {})
        self._writer_arguments: dict[str, Any] = {"run_dir": run_dir, "game": game, "env_args": env_args}
        self._writer_arguments["episodes"] = episodes
        self._steps = self._scored_steps = self._step_offset = 0

    def _on_training_start(self) -> None:
        model = self.model
        self._check_training_game()
        self._policy = from_sb3(model)
        self._policy(
            self.game.observations(self.game.start_states(1, np.random.default_rng(0)))
        )  # fails early
        # SuperSuit presents each agent as an env, so the model counts each step of the team N times.
        self._timesteps_per_step = self.game.n_agents if is_shared_policy(model) else 1
        remaining_steps = (self.locals["total_timesteps"] - model.num_timesteps) // self._timesteps_per_step
        self._interval = self.eval_freq or max(1, remaining_steps // 10)
        if self.writer:  # a further call of learn(), which may have reset num_timesteps
            self._step_offset = self._steps - model.num_timesteps // self._timesteps_per_step
            self.writer.reopen()
            return
        # A report counts runs with equal seeds once, so each unseeded model gets a random one.
        seed = next(s for s in (self._seed, model.seed, secrets.randbelow(2**31)) if s is not None)
        algo, settings = self._algo or type(model).__name__.lower(), _get_settings(model) | self._settings
        self.writer = ScoreWriter(algo=algo, seed=seed, settings=settings, **self._writer_arguments)

    def _on_step(self) -> bool:
        # The score of a step is taken in the next call, after the update that the step's rollout may cause.
        if self._steps // self._interval > self._scored_steps // self._interval:
            self._add_score()
        self._steps = self._step_offset + self.num_timesteps // self._timesteps_per_step
        return True

    def _on_training_end(self) -> None:
        self._add_score().close()

    def _add_score(self) -> ScoreWriter:
        assert self.writer is not None
        self.writer.add_score(self._steps, self._policy)
        self._scored_steps = self._steps
        return self.writer

    def _check_training_game(self) -> None:
        """A score on another instance of the game would look like a failure to learn."""
        if is_shared_policy(self.model) or not self.training_env.has_attr("game"):
            return  # SuperSuit's vector env gives no access to its envs' attributes
        trained, rng = self.training_env.get_attr("game", 0)[0], np.random.default_rng(0)
        if not isinstance(trained, Game):
            return
        s, a = self.game.sample_states(64, rng), self.game.sample_actions(64, rng)
        sizes = [(game.action_counts, game.state_dim) for game in (trained, self.game)]
        if sizes[0] != sizes[1] or not np.allclose(trained.reward(s, a), self.game.reward(s, a)):
            raise InputError(
                "ScoreCallback's game differs from the one in the model's env. Pass the same parameters "
                "in env_args, or pass env.unwrapped.game."
            )


def _get_settings(model: BaseAlgorithm) -> dict[str, Any]:
    """The arguments of the model's constructor, and the settings of its VecNormalize."""
    settings = {"library": f"stable-baselines3=={stable_baselines3.__version__}", "n_envs": model.n_envs}
    bases = [base for base in type(model).__mro__ if issubclass(base, BaseAlgorithm)]
    library_class = next(base for base in bases if base.__module__.startswith("stable_baselines3."))
    for name in {**inspect.signature(library_class).parameters, **inspect.signature(bases[0]).parameters}:
        if name not in _IGNORED_ARGUMENTS and (value := getattr(model, name, None)) not in (None, {}):
            settings[name] = (
                _describe_schedule(value) if callable(value) and not inspect.isclass(value) else value
            )
    if normalizer := model.get_vec_normalize_env():
        settings |= {f"VecNormalize.{name}": getattr(normalizer, name) for name in _NORMALIZER_SETTINGS}
    return settings


def _describe_schedule(schedule: Schedule) -> float | list[float]:
    """Its values at the start, the middle and the end of the run, or one value if they are equal."""
    values = [float(schedule(remaining_fraction)) for remaining_fraction in (1.0, 0.5, 0.0)]
    return values if len(set(values)) > 1 else values[0]
