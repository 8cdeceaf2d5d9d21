"""A learner built from a config, with its schedules and its complete state. It writes no files."""

import contextlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial

import numpy as np
import torch

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.algorithms import Algorithm
from mafqi.agents.data.collectors import Collector, Sigma
from mafqi.agents.data.coverage import measure_coverage
from mafqi.agents.data.log import Log
from mafqi.agents.data.replay import count_row_bytes, get_row_layout
from mafqi.agents.data.statistics import EnvStatistics
from mafqi.agents.learner import Guard, Iteration, Learner, LearnerConfig, Schedule
from mafqi.agents.networks.cnn import CNN
from mafqi.agents.policy import Policy
from mafqi.agents.runtime import configure_torch, use_float32
from mafqi.config import Config, usercode
from mafqi.config.defaults import resolve, select_network
from mafqi.config.env_source import Env
from mafqi.config.log_defaults import apply_log_defaults, describe_log, open_log_source
from mafqi.config.models import find_algorithm, find_network, make_agents, make_algorithm, select_device
from mafqi.config.presets import apply_preset
from mafqi.envs.errors import InputError
from mafqi.evaluation.loading import open_run_env
from mafqi.training.buffers import make_collector, make_log_buffer

# Stable-Baselines3 imports the legacy gym where VMAS has installed it, and gym prints a notice.
with contextlib.redirect_stderr(io.StringIO()):
    from stable_baselines3.common.utils import LinearSchedule

_RECENT_EPISODES = 100  # as in Stable-Baselines3
_DIVERGENCE_FACTOR = 10


@dataclass
class Progress:
    steps: int = 0
    iterations: int = 0
    max_reward: float = 0.0
    max_episode_length: int = 0  # of those that the env ended
    diverged_at: int | None = None  # the step since which the values have been out of bounds
    recent: list[list[float]] = field(default_factory=list)  # return and length of the last episodes


class Session:
    """`for iteration in session:` trains. `env`, `algo` and `network` objects override the config."""

    @use_float32()
    def __init__(
        self,
        config: Config,
        env: Env | None = None,
        algo: type | None = None,
        network: type | None = None,
        sigma: Sigma | None = None,
    ) -> None:
        if sigma and config.data != "uniform":
            raise InputError('sigma replaces the uniform distribution, so it needs data="uniform".')
        objects = {"env": env, "algo": algo, "network": network}
        references = {
            name: usercode.get_reference(value) for name, value in objects.items() if value is not None
        }
        config = Config.of(config.to_dict() | references)
        algorithm_class = find_algorithm(algo or config.algo)
        self.sigma, self.progress = sigma, Progress()
        self.log = log = None if config.data in ("replay", "uniform") else Log(config.data)
        if config.conservatism and not log:
            raise InputError("--conservatism applies to a logged --data FILE.npz. Give one, or drop it.")
        self.source = open_log_source(config, log) if log and not config.env else open_run_env(config, env)
        config = apply_preset(config, algorithm_class, self.source)
        config = replace(config, network=config.network or select_network(self.source.spec))
        network_class = find_network(network or config.network or "")
        if config.downscale_images is None:
            is_logged_whole = log and log.sample["observations"].shape[2] == self.source.spec.observation_size
            config = replace(config, downscale_images=issubclass(network_class, CNN) and not is_logged_whole)
            self.source = self.source.downscale_images() if config.downscale_images else self.source
        self.spec, game = self.source.spec, self.source.game
        if log:
            self.spec = self.spec if "states" in log.sample else replace(self.spec, state_space=None)
            log.check_shapes(self.spec)
            self._get_coverage = cache(partial(measure_coverage, log.sample, self.spec))
            config = apply_log_defaults(config, log, self.source, network_class, self._get_coverage)
        self.with_state = algorithm_class.uses_state and self.spec.state_size > 0
        # Sized as if the state were stored, so that every algorithm gets the same defaults.
        row_bytes = count_row_bytes(get_row_layout(self.spec, with_state=True))
        self._measure_env = cache(self.source.measure_statistics)
        self.config = config = resolve(config, self.source, network_class, row_bytes, self._measure_env)
        self.total_steps = config.steps or 0
        self.q_max = game.reward_bound / (1 - game.gamma) if game else math.inf
        network_seed, mixer_seed, self.evaluation_seed = (
            np.random.SeedSequence(config.seed).generate_state(3).tolist()
        )

        agents = make_agents(config, self.spec, network_class, self.q_max, network_seed)
        self.device = select_device(config, agents)
        algorithm = make_algorithm(config, agents, algorithm_class, mixer_seed).to(self.device)
        self.policy = Policy(agents, lambda: algorithm, lambda: game)
        self.learner = self._make_learner(algorithm)
        # Saved between iterations, so that an interrupted collection leaves no trace in a checkpoint.
        self.collector_state: dict[str, torch.Tensor] = {}
        self.is_consistent = True  # false from the end of a collection to the end of its iteration

    @property
    def is_finished(self) -> bool:
        return self.progress.steps >= self.total_steps

    @property
    def notes(self) -> list[str]:
        """What the start-up text says of the log and the env."""
        if not self.log:
            return self.source.notes
        lines = describe_log(self.log, self._get_coverage(), self.spec, self.config.conservatism or 0.0)
        return lines + self.source.notes

    @property
    def schedule(self) -> Schedule:
        """The next iteration's. Its seed depends on its number alone, so checkpoints need no generator."""
        config, fraction = self.config, self.progress.steps / self.total_steps
        step_count = min(config.collect_steps or 0, self.total_steps - self.progress.steps)
        epsilons = config.exploration_initial_eps or 0.0, config.exploration_final_eps or 0.0
        rate_factor = LinearSchedule(1.0, config.final_learning_rate_fraction or 0.0, 1.0)(1 - fraction)
        if config.warmup_fraction:  # a warm start's first fits have little data
            rate_factor *= min(1.0, (fraction + 0.01) / config.warmup_fraction)
        return Schedule(
            seed=int(np.random.SeedSequence([config.seed, 1, self.progress.iterations]).generate_state(1)[0]),
            steps_per_env=math.ceil(step_count / self.learner.buffer.num_envs),
            epsilon=LinearSchedule(*epsilons, config.exploration_fraction or 1.0)(1 - fraction),
            learning_rate_factor=rate_factor,
            progress=fraction,
            iteration_index=self.progress.iterations,
        )

    @property
    def value_bound(self) -> float:
        """No return is larger, if no reward is larger than those seen."""
        gamma = self.learner.buffer.gamma
        return self.progress.max_reward * (1 / (1 - gamma) if gamma < 1 else self.config.episode_limit)

    def __iter__(self) -> Iterator[Iteration]:
        with self.activate():
            while not self.is_finished:
                yield self.iterate()

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """The context in which to call `iterate`. It closes the envs at its end."""
        with configure_torch(self.config.threads), contextlib.closing(self.learner.collector):
            yield

    def iterate(self, while_collecting: Guard = contextlib.nullcontext) -> Iteration:
        @contextlib.contextmanager
        def guard_collection() -> Iterator[None]:
            with while_collecting():
                yield
            self.is_consistent = False

        iteration, progress = self.learner.iterate(self.schedule, guard_collection), self.progress
        self.collector_state = self.learner.collector.state_dict()
        progress.steps += iteration.steps
        progress.iterations += 1
        progress.max_reward = max(progress.max_reward, iteration.max_reward)
        lengths = [episode.length for episode in iteration.episodes if not episode.is_cut]
        progress.max_episode_length = max([progress.max_episode_length, *lengths])
        recent = [
            [episode.total_reward, episode.length] for episode in iteration.episodes[-_RECENT_EPISODES:]
        ]
        progress.recent = (progress.recent + recent)[-_RECENT_EPISODES:]
        has_diverged = iteration.max_target > _DIVERGENCE_FACTOR * self.value_bound > 0
        progress.diverged_at = (progress.diverged_at or progress.steps) if has_diverged else None
        self.is_consistent = True
        return iteration

    def get_statistics(self) -> EnvStatistics:
        return self._measure_env(self.config.n_envs or 1)

    def make_env(self, num_envs: int, with_state: bool) -> VectorEnv:
        options = {
            "team_reward": self.config.team_reward,
            "workers": self.config.workers,
            "device": self.device,
        }
        return self.source.make_vector_env(num_envs, with_state=with_state, **options)  # type: ignore[arg-type]

    def _make_learner(self, algorithm: Algorithm) -> Learner:
        config, with_state, device = self.config, self.with_state, self.device
        settings = LearnerConfig(**{f.name: getattr(config, f.name) for f in fields(LearnerConfig)})
        if config.data == "uniform":  # Algorithm 1 fits each of its samples, and no others
            settings = replace(settings, sample_size=config.collect_steps or 0, early_share=0.0)
        if self.log:
            holds_out = not self.source.has_env
            buffer = make_log_buffer(config, self.log, self.policy.agents, with_state, device, holds_out)
            return Learner(algorithm, Collector(), buffer, settings)
        collector, buffer = make_collector(config, self.source, self.make_env, self.sigma, with_state, device)
        return Learner(algorithm, collector, buffer, settings)
