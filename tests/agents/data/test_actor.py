"""Exploration, the env probe, and the report of an env that hangs."""

import time

import numpy as np
import pytest
import tiny_envs as tiny
import torch
from learner_tools import make_agents, make_generator, make_inputs
from tiny_envs import ONE, make_variant

from mafqi.agents.data import watchdog
from mafqi.agents.data.actor import Actor
from mafqi.agents.data.statistics import measure_env
from mafqi.config.env_source import open_env_source


def make_env(env, num_envs=1):
    return open_env_source(env, {}).make_vector_env(num_envs)


@pytest.mark.parametrize("greedy_share", [0.0, 0.6])
def test_a_share_of_the_teams_steps_is_wholly_greedy(greedy_share):
    env = make_env("decomp-v0", 500)
    agents = make_agents(env.spec)
    rows = Actor(env, 100, greedy_share).run(agents, 20, 0.5, make_generator()).rows
    greedy_actions = agents(make_inputs(env.spec, rows.observations[:, :-1])).argmax(3)
    is_greedy = (rows.actions[:, 1:] == greedy_actions).all(2)[rows.episode_step[:, 1:] > 0]
    by_chance = (1 - 0.5 * (1 - 1 / env.spec.n_actions)) ** env.spec.n_agents
    assert is_greedy.float().mean() == pytest.approx(
        by_chance + 0.5 * greedy_share * (1 - by_chance), abs=0.02
    )


def test_a_temperature_draws_actions_from_the_softmax():
    env = make_env(tiny.ConstantReward, 20)
    agents = make_agents(env.spec)
    rows = Actor(env, 100).run(agents, 100, 0.0, make_generator(), temperature=0.2).rows
    expected = (agents(make_inputs(env.spec, rows.observations[:1, :1])) / 0.2).softmax(3)[0, 0, :, 1]
    assert (expected - 0.5).abs().max() > 0.15
    assert rows.actions[rows.episode_step > 0].float().mean(0) == pytest.approx(expected.detach(), abs=0.03)


@pytest.mark.parametrize(
    ("episode_limit", "bootstrap_truncation", "length", "is_terminal"),
    [(9, True, 5, False), (9, False, 5, True), (3, False, 3, False)],
)
def test_episodes_continue_across_rollouts_and_end_with_the_right_flag(
    episode_limit, bootstrap_truncation, length, is_terminal
):
    actor = Actor(make_env(tiny.ConstantReward), episode_limit, bootstrap_truncation=bootstrap_truncation)
    first, second = (actor.run(None, count, 1.0, make_generator()) for count in (2, length - 2))
    assert torch.cat([first.rows.episode_step[0], second.rows.episode_step[0]]).tolist() == [
        *range(length + 1),
        0,
    ]
    assert second.rows.terminated.sum() == is_terminal
    assert [(e.total_reward, e.length, e.is_cut) for e in second.episodes] == [(length, length, length < 5)]


def make_observer(observe):
    return make_variant(get_observation=lambda self, agent: ONE * observe(self))


@pytest.mark.parametrize(
    ("env", "episode_length", "terminates", "reward_density", "observes_time"),
    [
        (tiny.ConstantReward, 5, False, 1, False),
        (tiny.FinalReward, 3, True, 1 / 3, True),
        (make_observer(lambda env: 1 - env.step_count / 5), 5, False, 1, True),
        (make_observer(lambda env: env.bit), 5, False, 1, False),
        (make_observer(lambda env: env.step_count + env.bit), 5, False, 1, False),
        (make_variant(length=10**9), None, False, 1, False),
        (make_variant(terminates=True), 5, False, 1, False),
        (make_variant(tiny.FinalReward, get_observation=lambda self, agent: ONE), 3, True, 1 / 3, False),
    ],
    ids=[
        "constant",
        "final reward",
        "remaining time",
        "noise",
        "noisy drift",
        "endless",
        "timeout",
        "unseen end",
    ],
)
def test_the_probe_measures_an_env(env, episode_length, terminates, reward_density, observes_time):
    measured = measure_env(make_env(env))
    assert (measured.episode_length, measured.terminates) == (episode_length, terminates)
    assert (measured.reward_density, measured.observes_time) == (pytest.approx(reward_density), observes_time)


def test_a_feature_whose_rate_differs_between_envs_is_no_clock():
    class Drift(tiny.ConstantReward):
        def reset(self, seed=None, options=None):
            self.speed = getattr(self, "speed", None) or np.random.default_rng(seed).random()
            return super().reset(seed)

        def get_observation(self, agent):
            return ONE * self.speed * self.step_count

    assert not measure_env(make_env(Drift, 8)).observes_time


def test_an_episode_has_each_agents_own_return():
    env = make_env(make_variant(compute_reward=lambda self, agent, action: {"a": 1, "b": -3}[agent]))
    episodes = Actor(env, 100).run(None, 10, 1.0, make_generator()).episodes
    assert [(e.total_reward, e.agent_returns, e.is_truncated) for e in episodes] == [
        (-10, [5, -15], True)
    ] * 2


def test_an_env_that_hangs_is_reported_while_it_hangs(monkeypatch, capsys):
    messages = []

    class Hanging(tiny.ConstantReward):
        def step(self, actions):
            deadline = time.monotonic() + 30
            while not any(messages) and time.monotonic() < deadline:
                time.sleep(0.01)
                messages.append(capsys.readouterr().err)
            return super().step(actions)

    actor = Actor(make_env(tiny.ConstantReward), 100)
    actor.run(None, 20, 1.0, make_generator())
    assert not capsys.readouterr().err
    monkeypatch.setattr(watchdog, "TIMEOUT_SECONDS", 0.05)
    Actor(make_env(Hanging), 100).run(None, 1, 1.0, make_generator())
    assert "The env has not answered" in "".join(messages)
