"""Training a part of an env's agents, and the message for opposed rewards."""

import warnings

import numpy as np
import pytest
import tiny_envs as tiny
from env_rollouts import get_ending, record_episode, record_random_play
from gymnasium.spaces import Box, Discrete
from tiny_envs import make_variant

from mafqi import InputError
from mafqi.config.env_source import open_env_source


class ZeroSum(tiny.ConstantReward):
    """Agent a earns what b's action is, and b loses it."""

    agent_action_space = Discrete(4)

    def step(self, actions):
        observations, _, *rest = super().step(actions)
        return observations, {"a": float(actions["b"]), "b": -float(actions["b"])}, *rest


def make_counting_policy():
    """Plays 1, 2, 3, 0, ... within an episode."""
    history = []

    def act(observations, infos):
        history.append(observations)
        return dict.fromkeys(observations, len(history) % 4)

    return act


def test_only_the_teams_rewards_and_infos_count():
    env = make_variant(ZeroSum, get_info=lambda self, agent: {"won": agent == "a"})
    rows = record_episode(env, team="a", others=make_counting_policy)
    assert rows["reward"].tolist() == [1, 2, 3, 0, 1]
    assert (rows["agent_mask"].shape, rows["info"]["success"]) == ((5, 1), 1)


def test_the_others_start_each_episode_anew_in_workers_too():
    source = open_env_source(ZeroSum, {}, team="a", others=make_counting_policy)
    steps = record_random_play(source, 2, 10, workers=2)
    assert [tensors[4][1] for tensors, _ in steps] == [0, 1, 2, 3, 0, 1] * 2 + [0]


def test_random_others_are_seeded_and_obey_their_masks():
    source = open_env_source(
        make_variant(ZeroSum, get_info=lambda *_: {"action_mask": [0, 1, 0, 1]}), {}, team="a"
    )
    steps = record_random_play(source, 8, 4)
    assert {reward for tensors, _ in steps[1:] for reward in tensors[4]} == {1, 3}
    assert steps == record_random_play(source, 8, 4) != record_random_play(source, 8, 4, seed=1)


def test_the_others_may_have_continuous_actions():
    env = make_variant(action_space=lambda _, agent: Discrete(2) if agent == "a" else Box(0, 1))
    assert record_episode(env, team="a")["reward"].tolist() == [0.5] * 5


def test_the_episode_ends_with_the_teams_last_agent():
    assert get_ending(record_episode(tiny.DynamicAgents, team="a")) == (2, "terminated")


def test_the_others_act_in_a_batched_env():
    def make_policy():
        def act(observations, infos):
            assert [(name, value.shape) for name, value in observations.items()] == [("agent_0", (14,))]
            return {"agent_0": 6}

        return act

    rows = record_episode("vmas:simple_tag", team="adversary_*", others=make_policy, max_steps=2)
    # An adversary's last two features are the velocity of agent_0, which action 6 accelerates along x.
    assert rows["observations"].shape == (2, 3, 16)
    assert (rows["observations"][:, 0, -2] > 0.1).all()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (ZeroSum, {"team": "c*"}, r"matches none of the agents: \['a', 'b'\]"),
        (ZeroSum, {"others": make_counting_policy}, "Give --team too"),
        (ZeroSum, {"team": "*", "others": make_counting_policy}, "none to play"),
        (ZeroSum, {"team": "a", "others": lambda: lambda *_: {}}, r"expected a dict with keys \['b'\]"),
        ("decomp-v0", {"team": "agent_0"}, "Remove --team"),
    ],
)
def test_invalid_teams(env, options, message):
    with pytest.raises(InputError, match=message):
        record_episode(env, **options)


@pytest.mark.parametrize(
    ("env", "step_count", "pattern"),
    [
        (ZeroSum, 2, "a"),
        ("mpe2:mpe/simple_tag", 150, r"adversary_\*"),
        ("vmas:simple_tag", 150, r"adversary_\*"),
    ],
)
def test_opposed_rewards_are_reported_once(env, step_count, pattern):
    with pytest.warns(UserWarning, match=f"are opposed.*--team '{pattern}'") as caught:
        source = open_env_source(env, {})
        for seed in range(2):
            record_random_play(source, 16, step_count // 2, seed)
    assert sum("opposed" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    "compute_reward",
    [
        lambda self, agent, action: -1 if agent == "a" else action,  # a constant cost
        lambda self, agent, action: (agent == "a") == self.bit,  # one of the two collects each reward
        lambda self, agent, action: self.bit * (-1 if agent == "a" else 3),  # a cost with a larger benefit
        lambda self, agent, action: np.sign(action - 0.5),  # independent
    ],
)
def test_cooperative_rewards_are_not_reported(compute_reward):
    with warnings.catch_warnings(action="error"):
        for seed in range(20):
            record_random_play(open_env_source(make_variant(compute_reward=compute_reward), {}), 4, 20, seed)


def test_an_explicit_team_is_not_reported():
    with warnings.catch_warnings(action="error"):
        record_random_play(open_env_source(ZeroSum, {}, team="*"), 16)
