"""Batches, Q-values, copies and pickles of a policy."""

import copy
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
from run_tools import train_short
from squad_env import Squad, play_steps

import mafqi


def load_squad_policy(**settings):
    return mafqi.load(train_short(env=Squad, steps=80, workers=0, **settings), trust_code=True)


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_a_batch_acts_as_each_of_its_envs_would_alone(network):
    policy = load_squad_policy(network=network)
    trajectories = [
        list(play_steps(Squad(), policy, 25 + offset, seed=offset))[offset:] for offset in (0, 10)
    ]
    short_env = tiny.make_variant(Squad, length=4)()  # its episodes end at other steps
    trajectories.append(list(play_steps(short_env, policy, 25, seed=50)))
    policy.reset()
    for steps in zip(*trajectories, strict=True):
        is_first, observations, infos, expected = map(list, zip(*steps, strict=True))
        policy.reset(np.flatnonzero(is_first))
        q_values = policy.compute_q_values_batch(observations, infos)
        assert policy.act_batch(observations, infos) == expected
        assert [{a: q.argmax() - (a == "b") for a, q in step.items()} for step in q_values] == expected


def test_a_wrong_batch_is_named():
    policy, (observations, infos) = load_squad_policy(network="gru"), Squad().reset(seed=0)
    policy.act_batch([observations] * 2)
    for call, message in [
        (lambda: policy.act(observations), "remember 2 envs"),
        (lambda: policy.act_batch(observations), "one entry per env"),
        (lambda: policy.act_batch([observations] * 2, infos), "each of the 2 envs"),
        (lambda: policy.reset([2]), "does not index 2 envs"),
        (lambda: policy.batched()(np.zeros((2, 8))), r"shape \(n, 3, 8\)"),
    ]:
        with pytest.raises(mafqi.InputError, match=message):
            call()


def test_stacked_arrays_take_masks():
    policy = load_squad_policy()
    _, observations, infos, expected = zip(*play_steps(Squad(), policy, 30), strict=True)
    stacked, action_mask = np.zeros((30, 3, 8), np.float32), np.zeros((30, 3, 4), bool)
    for row, step in enumerate(observations):
        for agent, observation in step.items():
            mask, index = infos[row][agent]["action_mask"], "abc".index(agent)
            stacked[row, index], action_mask[row, index, : len(mask)] = observation.ravel(), mask
    indices = policy.batched()(stacked, action_mask) - [0, 1, 0]
    assert [{a: row["abc".index(a)] for a in step} for row, step in zip(indices, expected, strict=True)] == [
        *expected
    ]


@pytest.mark.parametrize(("algo", "combine"), [("vdn", np.sum), ("iql", np.mean)])
def test_q_values_are_in_the_units_of_the_teams_value(algo, combine):
    policy, (observations, infos) = load_squad_policy(algo=algo), Squad().reset(seed=1)
    q_values = policy.compute_q_values(observations, infos)
    for agent, values in q_values.items():
        assert np.isfinite(values).tolist() == infos[agent]["action_mask"].astype(bool).tolist()
    best_values = [values.max() for values in q_values.values()]
    assert combine(best_values) == pytest.approx(policy.value(observations, infos), abs=1e-4)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_memory_and_needs_no_directory(duplicate):
    policy, (observations, _) = load_squad_policy(network="gru", algo="qmix"), Squad().reset(seed=0)
    shutil.rmtree("run")
    policy.act(observations)
    other, expected = duplicate(policy), policy.value(observations)
    policy.act(observations)
    assert other.value(observations) == expected != policy.value(observations)


def test_a_pickle_finds_a_network_that_was_loaded_from_a_file():
    shutil.copy(tiny.EXAMPLES / "my_network.py", "network.py")
    policy = load_squad_policy(network="network.py:MyNetwork", hidden_sizes=None)
    payload, (observations, _) = pickle.dumps(policy), Squad().reset(seed=0)
    del sys.modules[type(policy.agents.networks[0]).__module__]  # as in a new process
    assert pickle.loads(payload).value(observations) == policy.value(observations)
    Path("network.py").unlink()
    assert copy.deepcopy(policy).value(observations) == policy.value(observations)


def test_a_copy_of_the_learning_policy_stops_changing():
    def record_copies(info):
        copies = [copy.deepcopy(info.policy), pickle.loads(pickle.dumps(info.policy))]
        records.append((info.policy.q_total(states, actions).tolist(), copies))

    records, states, actions = [], np.full((1, 2, 2), 0.5), np.ones((1, 2), int)
    train_short(algo="qmix", steps=120, callback=record_copies)
    assert records[0][0] != records[-1][0]
    for expected, copies in records:
        assert [policy.q_total(states, actions).tolist() for policy in copies] == [expected] * 2
