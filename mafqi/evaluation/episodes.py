"""Whole episodes of a policy, and their summary."""

import math
from dataclasses import asdict

import numpy as np
import torch

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Actor, Episode, Rollout
from mafqi.agents.networks.agents import Agents
from mafqi.agents.policy import Policy
from mafqi.envs import compute_ci95, score
from mafqi.runs.directory import Evaluation


def play_episodes(
    env: VectorEnv,
    agents: Agents | None,
    episode_count: int,
    episode_limit: int,
    seed: int,
    epsilon: float = 0.0,
    rollouts: list[Rollout] | None = None,
) -> list[Episode]:
    """Play with `agents`, or at random. If a list of `rollouts` is given, the episodes' rows are added to it.

    Each env plays a fixed number of episodes. Taking the first ones to end would favour short episodes.
    """
    actor, generator = Actor(env, episode_limit), torch.Generator(env.device).manual_seed(seed)
    remaining = np.bincount(np.arange(episode_count) % env.num_envs, minlength=env.num_envs)
    episodes = []
    while remaining.any():
        rollout = actor.run(agents, 1, epsilon, generator)
        if rollouts is not None:
            is_counted = torch.as_tensor(remaining[:, None] > 0, device=env.device)
            rollouts.append(rollout._replace(row_mask=rollout.row_mask & is_counted))
        for episode in rollout.episodes:
            if remaining[episode.env_index]:
                remaining[episode.env_index] -= 1
                episodes.append(episode)
    return episodes


def summarize_episodes(episodes: list[Episode]) -> Evaluation:
    """The return with its interval, the length, and the mean of each numeric info of the last steps."""
    returns = np.array([episode.total_reward for episode in episodes])
    summary = {
        "return_mean": float(returns.mean()),
        "return_ci95": compute_ci95(returns),
        "episodes": len(episodes),
    }
    summary["length_mean"] = float(np.mean([episode.length for episode in episodes]))
    if cut_count := sum(episode.is_cut for episode in episodes):
        summary["cut_episodes"] = cut_count
    for key in sorted({key for episode in episodes for key in episode.info}):
        values = [value for episode in episodes if math.isfinite(value := episode.info.get(key, math.nan))]
        if values and key == "success":  # some envs report it only when it is true
            summary["success_rate"] = sum(values) / len(episodes)
        elif values:
            summary[f"info/{key}"] = sum(values) / len(values)
    return summary


def score_policy(policy: Policy, episode_count: int, seed: int) -> Evaluation:
    """In a game: the return, the regret and the error against Q*."""
    return asdict(score(policy.game, policy.batched(), policy.q_total, episodes=episode_count, seed=seed))
