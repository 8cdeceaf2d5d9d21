"""Transitions for the fits."""

import contextlib
from collections.abc import Callable

import torch
from numpy.random import Generator

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Actor
from mafqi.agents.data.conversion import convert_to_dataset
from mafqi.agents.data.dataset import Dataset
from mafqi.agents.networks.agents import Agents
from mafqi.config import Config
from mafqi.config.env_source import EnvSource

NUM_ENVS = 20
POLICY_EPSILON = 0.3
_MAX_ARRAY_SIZE = 10_000_000  # of a collected dataset
_ROLLOUT_LENGTH = 50


def open_vector_env(
    source: EnvSource, config: Config, num_envs: int, with_state: bool = False
) -> contextlib.closing[VectorEnv]:
    env = source.make_vector_env(
        num_envs, with_state=with_state, team_reward=config.team_reward or "sum", workers=config.workers
    )
    return contextlib.closing(env)


def compute_max_steps(spec: TeamSpec) -> int:
    """The most transitions that `collect_transitions` returns."""
    return _MAX_ARRAY_SIZE // max(spec.n_agents * (spec.observation_size + spec.n_actions), spec.state_size)


def collect_transitions(
    source: EnvSource,
    config: Config,
    agents: Agents | None,
    steps: int,
    rng: Generator,
    report_progress: Callable[[float], object],
) -> Dataset:
    """Half are first steps, since longer episodes may soon settle in states where a game looks additive."""
    spec, generator = source.spec, torch.Generator().manual_seed(int(rng.integers(2**31)))
    steps_per_env = max(min(steps, compute_max_steps(spec)) // (2 * NUM_ENVS), 1)
    rollouts = []
    with open_vector_env(source, config, NUM_ENVS, with_state=spec.state_size > 0) as env:
        actor = Actor(env, episode_limit=1)
        for episode_limit in (1, config.episode_limit):
            actor.episode_limit = episode_limit
            for start in range(0, steps_per_env, _ROLLOUT_LENGTH):
                length = min(_ROLLOUT_LENGTH, steps_per_env - start)
                rollouts.append(actor.run(agents, length, POLICY_EPSILON, generator))
                report_progress(length / (2 * steps_per_env))
    return convert_to_dataset(rollouts, spec)
