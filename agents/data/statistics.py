"""What a few episodes of random play show about an env. Defaults follow these, and never a name."""

import contextlib
from dataclasses import dataclass

import torch

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Actor, Episode, Rollout

MAX_STEPS_PER_ENV = 1000
_EPISODE_COUNT, _SUFFICIENT_STEPS = 16, 500  # either ends the probe, once two episodes have ended


@dataclass(frozen=True)
class EnvStatistics:
    episode_length: int | None  # of the longest episode; None if none ended in MAX_STEPS_PER_ENV steps
    terminates: bool  # whether over a fifth of the episodes ended with an outcome, and not a timeout
    reward_density: float  # the fraction of steps whose reward is not 0
    observes_time: bool  # whether an observed feature is a clock of the episode


def measure_env(env: VectorEnv) -> EnvStatistics:
    """Play and then close `env`. The seed is fixed, so that all the seeds of a sweep get equal defaults."""
    actor = Actor(env, MAX_STEPS_PER_ENV + 1)
    generator, clocks = torch.Generator(env.device).manual_seed(0), _ClockFinder()
    episodes: list[Episode] = []
    rewards, final_rewards = [], []  # of every step, and of those that terminated an episode
    with contextlib.closing(env):
        for step in range(1, MAX_STEPS_PER_ENV + 1):
            rollout = actor.run(None, 1, 1.0, generator)
            clocks.update(rollout)
            episodes += rollout.episodes
            rewards.append(rollout.rows.reward.sum(1).abs())
            final_rewards.append(rollout.rows.reward[rollout.rows.terminated].abs())
            is_enough = len(episodes) >= max(_EPISODE_COUNT, 2 * env.num_envs)
            if is_enough or (len(episodes) >= 2 * env.num_envs and step >= _SUFFICIENT_STEPS):
                break
    length = max((episode.length for episode in episodes), default=None)
    observes_time = len(episodes) > 1 and clocks.has_clock()
    # Many envs report their time limit as a termination. It counts if the agents observe the time,
    # or if terminating steps hold over a quarter of the reward.
    limit_is_outcome = observes_time or 4 * torch.cat(final_rewards).sum() > torch.cat(rewards).sum()
    outcome_count = sum(not e.is_truncated and bool(e.length != length or limit_is_outcome) for e in episodes)
    reward_density = float((torch.cat(rewards) != 0).float().mean())
    return EnvStatistics(length, 5 * outcome_count > len(episodes), reward_density, observes_time)


class _ClockFinder:
    """A clock is a feature that starts at one constant, and changes by another at every step."""

    def __init__(self) -> None:
        self._previous = torch.empty(0)
        self._references: dict[bool, torch.Tensor] = {}  # the first start, and the first change
        self._is_clock = torch.tensor(True)

    def update(self, rollout: Rollout) -> None:
        rows = rollout.rows
        for time, mask in enumerate((rollout.row_mask & ~rows.terminated).unbind(1)):
            observations = rows.observations[:, time].double()
            is_change = bool(rows.episode_step[:, time].any())
            values = (observations - self._previous if is_change else observations)[mask]
            if len(values):
                reference = self._references.setdefault(is_change, values[0])
                self._is_clock = self._is_clock & values.isclose(reference, rtol=0.01, atol=0).all(0)
            self._previous = observations

    def has_clock(self) -> bool:
        return True in self._references and bool((self._is_clock & (self._references[True] != 0)).any())
