"""Epsilon-greedy play in a vector env."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mafqi.agents.adapters.vector_env import TimeStep, VectorEnv
from mafqi.agents.data.batch import Inputs
from mafqi.agents.data.replay import Rows
from mafqi.agents.data.watchdog import Watchdog
from mafqi.agents.graphs import GraphedFunction
from mafqi.agents.networks.agents import Agents
from mafqi.agents.targets import compute_masked_argmax
from mafqi.envs.errors import InputError


class NonFiniteError(InputError):
    """A NaN or an infinity, with its source."""


class Episode(NamedTuple):
    env_index: int
    total_reward: float
    length: int
    is_cut: bool  # by the actor's episode_limit, and not by the env
    info: dict[str, float]  # the numeric infos of the last step
    is_truncated: bool  # it ended without a termination
    agent_returns: list[float]  # the sum of each agent's own rewards


class Rollout(NamedTuple):
    rows: Rows  # (env, time, ...)
    row_mask: Tensor  # (env, time): an env that did not reset when another did has no row there
    episodes: list[Episode]  # those that ended


class Actor:
    """Continues its episodes from one rollout to the next.

    With a probability of `greedy_share` times epsilon, no agent of an env explores in a step.
    Without `bootstrap_truncation`, the env's truncations are stored as terminations.
    """

    def __init__(
        self,
        env: VectorEnv,
        episode_limit: int,
        greedy_share: float = 0.0,
        bootstrap_truncation: bool = True,
    ) -> None:
        self.env, self.episode_limit, self.greedy_share = env, episode_limit, greedy_share
        self.bootstrap_truncation = bootstrap_truncation
        self.time_step: TimeStep | None = None  # None before the first episodes
        self.hidden_state: Tensor | None = None
        self._get_unroll = cache(lambda agents: GraphedFunction(agents.unroll, agents, "acting"))
        self.episode_step = self.total_reward = self.agent_returns = torch.empty(0)

    @torch.no_grad()
    def run(
        self,
        agents: Agents | None,
        steps_per_env: int,
        epsilon: float,
        generator: torch.Generator,
        temperature: float = 0.0,
    ) -> Rollout:
        """Step every env `steps_per_env` times. Without `agents`, all actions are random.

        An agent that takes no random action draws from the softmax of its utilities at `temperature`.
        """
        parts: list[tuple[Rows, Tensor]] = []
        episodes: list[Episode] = []
        # An error loses this rollout's rows, so the next rollout must start new episodes.
        step, self.time_step = self.time_step, None
        with Watchdog() as watchdog:
            if step is None:
                step = self._reset(generator)
                parts.append((make_first_rows(step), ~step.terminated))
            all_envs = torch.ones_like(step.terminated)
            for _ in range(steps_per_env):
                actions = self._select_actions(agents, step, epsilon, temperature, generator)
                step = self.env.step(actions)
                watchdog.feed()
                terminated = (
                    step.terminated if self.bootstrap_truncation else step.terminated | step.truncated
                )
                self.agent_returns = self.agent_returns + step.agent_rewards
                self.episode_step, self.total_reward = self.episode_step + 1, self.total_reward + step.reward
                parts.append((Rows(*step[:4], actions, step.reward, terminated, self.episode_step), all_envs))
                done = step.terminated | step.truncated | (self.episode_step >= self.episode_limit)
                if done.any():
                    episodes += self._summarize_episodes(step, done)
                    step = self._reset_envs(done)
                    parts.append((make_first_rows(step), done))
        rows = Rows(*(torch.stack(column, 1) for column in zip(*(rows for rows, _ in parts), strict=True)))
        check_finite(rows, self.env.spec.names)
        self.time_step = step
        return Rollout(rows, torch.stack([mask for _, mask in parts], 1), episodes)

    def _select_actions(
        self,
        agents: Agents | None,
        step: TimeStep,
        epsilon: float,
        temperature: float,
        generator: torch.Generator,
    ) -> Tensor:
        def draw_uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=generator, device=step.action_mask.device)

        if agents is None:
            return compute_masked_argmax(draw_uniform(*step.action_mask.shape), step.action_mask)
        inputs = Inputs(*(tensor[:, None] for tensor in step[:4]), self.hidden_state)  # type: ignore[call-arg]
        utilities, self.hidden_state = self._get_unroll(agents)(inputs)
        scores = utilities[:, 0]
        if temperature:  # the argmax after Gumbel noise is a draw from the softmax
            scores = scores - temperature * (-draw_uniform(*scores.shape).clamp(min=1e-20).log()).log()
        if epsilon:
            explores = draw_uniform(*step.agent_mask.shape, 1) < epsilon
            if self.greedy_share:
                explores &= draw_uniform(self.env.num_envs, 1, 1) >= self.greedy_share * epsilon
            scores = torch.where(explores, draw_uniform(*scores.shape), scores)
        actions = compute_masked_argmax(scores, step.action_mask)
        self.hidden_state = agents.record_actions(self.hidden_state, actions)
        return actions

    def _reset(self, generator: torch.Generator) -> TimeStep:
        step = self.env.reset(draw_seed(generator))
        self.episode_step = torch.zeros_like(step.reward, dtype=torch.int64)
        self.total_reward, self.hidden_state = torch.zeros_like(step.reward), None
        self.agent_returns = torch.zeros_like(step.agent_rewards)
        return step

    def _reset_envs(self, done: Tensor) -> TimeStep:
        self.episode_step = self.episode_step.masked_fill(done, 0)
        self.total_reward = self.total_reward.masked_fill(done, 0)
        self.agent_returns = self.agent_returns.masked_fill(done[:, None], 0)
        if self.hidden_state is not None:
            self.hidden_state = self.hidden_state.masked_fill(done[:, None, None], 0)
        return self.env.reset_envs(done)

    def _summarize_episodes(self, step: TimeStep, done: Tensor) -> list[Episode]:
        indices = done.nonzero()[:, 0]
        columns = [
            self.total_reward,
            self.episode_step,
            ~(step.terminated | step.truncated),
            ~step.terminated,
            self.agent_returns,
            *step.info.values(),
        ]
        return [
            Episode(
                index,
                total_reward,
                length,
                is_cut,
                dict(zip(step.info, values, strict=True)),
                is_truncated,
                returns,
            )
            for index, total_reward, length, is_cut, is_truncated, returns, *values in zip(
                indices.tolist(), *(column[indices].tolist() for column in columns), strict=True
            )
        ]


def draw_seed(generator: torch.Generator) -> int:
    return int(torch.randint(2**31, (), generator=generator, device=generator.device))


def make_first_rows(step: TimeStep) -> Rows:
    no_actions = torch.zeros_like(step.agent_mask, dtype=torch.int64)
    return Rows(*step[:4], no_actions, step.reward, step.terminated, no_actions[:, 0])


def check_finite(rows: Rows, agent_names: list[str]) -> None:
    for label, values in (("observation", rows.observations), ("state", rows.state), ("reward", rows.reward)):
        # A sum is non-finite if any term is, and takes a fraction of the time of `isfinite`.
        if values.is_floating_point() and not values.sum().isfinite():
            for env_index, time, *position in (~values.isfinite()).nonzero()[:1].tolist():
                owner = f" for {agent_names[position[0]]}" if label == "observation" else ""
                raise NonFiniteError(
                    f"The env returned a non-finite {label}{owner}, in env {env_index} at step "
                    f"{rows.episode_step[env_index, time]} of an episode. Fix the env, then use --resume."
                )
