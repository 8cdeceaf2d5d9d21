"""The .npz layout: what evaluate writes, what train reads, and what is rejected."""

from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
import torch
from gymnasium.spaces import Box
from pytest import approx
from tiny_envs import EXAMPLES, ONE, SHORT_RUN_CONFIG, make_variant, play_episode, train, train_policy

import mafqi
from mafqi.agents.data.conversion import convert_to_dataset, convert_to_rollout
from mafqi.agents.data.dataset import find_episode_starts, read_dataset
from mafqi.evaluation.loading import get_spec
from mafqi.training.session import Session


def record_log(env, episodes, **settings):
    run = train(env, **SHORT_RUN_CONFIG | settings)
    mafqi.evaluate(run.path, episodes=episodes, save_data="log.npz", epsilon=1, trust_code=True)
    return run, read_dataset("log.npz")


def write_log(**changes):
    """Two episodes of FinalReward, written without mafqi."""
    t = np.arange(6) % 3
    observations = np.tile(t[:, None, None], (1, 2, 1))
    arrays = {"format_version": 1, "observations": observations, "next_observations": observations + 1.0}
    arrays |= {
        "actions": [[0, 0]] * 3 + [[1, 1]] * 3,
        "rewards": t == 2,
        "terminated": t // 2,
        "truncated": 0 * t,
    }
    np.savez("hand.npz", **{name: array for name, array in (arrays | changes).items() if array is not None})
    return "hand.npz"


def test_the_file_holds_what_the_env_did():
    _, data = record_log(tiny.DynamicAgents, 3)
    assert data["present"].tolist() == [[1, 1, 0], [1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 0, 1]] * 3
    assert data["observations"].max((1, 2)).tolist() == [0, 1, 2, 3, 4] * 3
    assert data["next_observations"].max((1, 2)).tolist() == [1, 2, 3, 4, 0] * 3
    assert data["rewards"].tolist() == ((data["actions"] == [1, 2, 0]) & data["present"]).sum(1).tolist()
    assert data["terminated"].tolist() == [0, 0, 0, 0, 1] * 3
    assert not data["truncated"].any()


def test_a_games_log_agrees_with_the_game():
    _, data = record_log("decomp-v0", 3, env_args={"max_cycles": 4})
    game = mafqi.make_game("decomp-v0")
    states = data["states"].reshape(12, game.n_agents, -1)
    assert data["rewards"] == approx(game.reward(states, data["actions"]), abs=1e-4)
    assert data["truncated"].tolist() == [0, 0, 0, 1] * 3
    assert find_episode_starts(data).tolist() == [1, 0, 0, 0] * 3


@pytest.mark.parametrize(
    "env",
    [tiny.DynamicAgents, tiny.MaskedInInfo, tiny.UnequalSpaces, tiny.ReusedArrays, tiny.NestedObservations],
)
def test_nothing_is_lost_between_the_file_and_the_buffer(env):
    run, data = record_log(env, 5)
    rollout = convert_to_rollout(data, get_spec(run), "states" in data)
    np.testing.assert_equal(convert_to_dataset([rollout], get_spec(run)), data)


def test_the_best_policy_is_learned_from_random_play():
    record_log(tiny.DynamicAgents, 100)
    policy = train_policy(tiny.DynamicAgents, data="log.npz")
    assert play_episode(tiny.DynamicAgents(), policy) == [2, 2, 2, 2, 1]
    assert policy.value({"b": 3 * ONE, "c": 3 * ONE}) == approx(2.9, abs=0.2)


def test_a_logged_game_is_solved_with_its_states():
    record_log("two-step-v0", 200, gamma=None)
    run = train("two-step-v0", "qmix", data="log.npz", gamma=None, steps=9600, hidden_sizes=(32, 32))
    assert run.history()[-1]["regret"] == approx(0, abs=1e-6)
    assert run.history()[-1]["q_rmse"] < 0.05


def test_a_gru_learns_from_a_log():
    env, args = f"{EXAMPLES}/cue_recall.py:make_env", {"delay": 1}
    record_log(env, 150, env_args=args)
    run = train(env, data="log.npz", network="gru", env_args=args, eval_episodes=50)
    assert run.history()[-1]["return_mean"] == 1


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_file_written_without_mafqi(shuffled):
    order = [4, 0, 2, 1, 5, 3] if shuffled else slice(None)
    with np.load(write_log()) as file:
        path = write_log(
            **{name: file[name][order].astype(">f8") for name in file if name != "format_version"}
        )
    policy = train_policy(tiny.ReusedArrays, "qmix", data=path)  # the env has a state and the file has none
    values = [policy.value({"a": ONE * t, "b": ONE * t}, actions={"a": 1, "b": 1}) for t in range(3)]
    assert values == approx([0.81, 0.9, 1], abs=0.05)


def test_an_absent_agents_action_is_ignored():
    present = np.tile([1, 0], (6, 1))
    data = read_dataset(write_log(actions=[[1, -1]] * 6, present=present, next_present=present))
    assert data["actions"].tolist() == [[1, 0]] * 6


def make_zeros_with(shape, index, value):
    array = np.zeros(shape)
    array[index] = value
    return array


MASKS, WIDE = np.tile([1, 0], (6, 2, 1)), np.zeros((6, 2, 3))
INVALID_ARRAYS = [
    ({"rewards": None}, "array rewards is missing"),
    ({"format_version": None}, "format_version is missing"),
    ({"format_version": 2}, "format_version is 2.*Upgrade"),
    ({"format_version": "one"}, "format_version is 'one'"),
    ({"reward": np.zeros(6), "rewards": None}, "reward is unknown, and rewards is missing"),
    ({"action_mask": MASKS}, "action_mask is unknown, and masks is missing"),
    ({"avail_actions": MASKS}, "avail_actions is unknown, and masks is missing"),
    ({"Rewards": np.zeros(6)}, "rewards and Rewards have the same name"),
    ({"states": np.zeros((6, 1))}, "array next_states is missing"),
    ({"rewards": np.zeros(5)}, "rewards has 5 along its transition axis, but observations has 6"),
    ({"rewards": np.zeros((6, 2))}, r"rewards is float64 of shape \(6, 2\)"),
    ({"observations": np.zeros((0, 2, 1))}, "observations is float64 of shape"),
    ({"rewards": ["1"] * 6}, "rewards is <U1"),
    ({"rewards": np.array([{}] * 6)}, "rewards is not a plain array"),
    ({"rewards": make_zeros_with(6, 4, np.nan)}, r"rewards\[4\] is NaN"),
    (
        {"next_observations": make_zeros_with((6, 2, 1), (2, 1), 1e300)},
        r"next_observations\[2, 1, 0\] is NaN or inf",
    ),
    ({"terminated": make_zeros_with(6, 1, 2)}, r"terminated\[1\] is neither 0 nor 1"),
    *[
        ({"actions": make_zeros_with((6, 2), (3, 1), bad)}, r"actions\[3, 1\] is out of range")
        for bad in (-1, 2, 0.5, 1e30)
    ],
    ({"masks": MASKS, "next_masks": MASKS}, r"actions\[3, 0\] is one that masks forbids"),
    ({"observations": WIDE, "next_observations": WIDE}, r"observations have shape \(2, 3\).*\(2, 1\)"),
]


@pytest.mark.parametrize(
    ("changes", "message"), INVALID_ARRAYS, ids=[message for _, message in INVALID_ARRAYS]
)
def test_bad_arrays_are_rejected_by_name(changes, message):
    with pytest.raises(mafqi.InputError, match=message):
        train(tiny.FinalReward, data=write_log(**changes))
    assert not Path("runs").exists()


def test_corrupt_files_are_rejected():
    content = Path(write_log()).read_bytes()
    for corrupt in (
        b"",
        b"a,b\n1,2\n",
        content[: len(content) // 2],
        content[:200] + b"\xff" * 50 + content[250:],
    ):
        Path("bad.npz").write_bytes(corrupt)
        with pytest.raises(mafqi.InputError, match=r"bad\.npz"):
            read_dataset("bad.npz")
    with pytest.raises(mafqi.InputError, match=r"Cannot read missing\.npz"):
        read_dataset("missing.npz")


def read_buffer(env, path, **settings):
    config = mafqi.Config(algo="qmix", data=path, **{"bootstrap_truncation": True, "td_lambda": 0} | settings)
    return Session(config, env=env).learner.buffer.state_dict()


def test_key_case_extra_arrays_and_a_trailing_axis_change_nothing():
    expected = read_dataset(write_log())
    extras = {"episode_id": np.arange(6) // 3, "next_actions": expected["actions"], "notes": np.array([{}])}
    renamed = {"Rewards": expected["rewards"][:, None], "ACTIONS": expected["actions"][..., None]}
    np.testing.assert_equal(
        read_dataset(write_log(rewards=None, actions=None, **renamed, **extras)), expected
    )


DTYPES = ["?", "i1", "u1", "i2", "u2", ">i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8", "g"]


def draw_log(rng, count=12):
    """A valid float32 log for DynamicAgents with a state. Some pairs of arrays continue each other."""
    present = rng.random((count + 1, 3)) < 0.8
    masks = rng.random((count + 1, 3, 3)) < 0.7
    arrays = {"present": present, "masks": masks}
    for name, shape in (("observations", (3, 1)), ("states", (1,))):
        arrays[name] = rng.choice([1, -1, 0.5, 100]) * rng.integers(
            rng.choice([2, 4]), size=(count + 1, *shape)
        )
    log = {name: array[:-1] for name, array in arrays.items()}
    log |= {f"next_{name}": array[1:] * (rng.random() < 0.8) for name, array in arrays.items()}
    log |= {
        "actions": (masks * rng.random(masks.shape))[:-1].argmax(2),
        "rewards": rng.integers(-2, 2, count) / 2,
    }
    log |= {name: rng.random(count) < 0.2 for name in ("terminated", "truncated")}
    return {name: array.astype(np.float32) for name, array in log.items()} | {"format_version": np.float32(1)}


def cast_to_random_dtype(array, rng):
    with np.errstate(invalid="ignore"):
        candidates = [cast for dtype in DTYPES if np.array_equal(cast := array.astype(dtype), array)]
    return candidates[rng.integers(len(candidates))]


@pytest.mark.parametrize("seed", range(25))
def test_any_dtypes_give_the_buffer_of_the_float32_log(seed):
    rng, env = np.random.default_rng(seed), make_variant(tiny.DynamicAgents, state=lambda self: ONE)
    log = draw_log(rng)
    np.savez("float32.npz", **log)
    np.savez("mixed.npz", **{name: cast_to_random_dtype(array, rng) for name, array in log.items()})
    torch.testing.assert_close(read_buffer(env, "mixed.npz"), read_buffer(env, "float32.npz"), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int8])
@pytest.mark.parametrize("offset", [-0.25, 1e9])
def test_a_narrow_dtype_of_next_observations_does_not_round_the_observations(dtype, offset):
    env = make_variant(tiny.CopyBit, agent_observation_space=Box(-np.inf, np.inf, (1,), np.float64))
    values = offset + np.arange(12).reshape(6, 2, 1)
    path = write_log(observations=values, next_observations=np.zeros((6, 2, 1), dtype), terminated=[1] * 6)
    assert read_buffer(env, path)["observations"][::2].tolist() == values.tolist()


def test_an_absent_agents_observation_does_not_split_an_episode():
    present, log = np.tile([1, 0], (6, 1)), read_dataset(write_log())
    log["observations"][:, 1] = -1
    log = read_dataset(write_log(observations=log["observations"], present=present, next_present=present))
    assert find_episode_starts(log).tolist() == [1, 0, 0] * 2


@pytest.mark.parametrize("settings", [{"network": "gru"}, {"td_lambda": 0.5}], ids=str)
def test_a_shuffled_log_is_rejected_where_sequences_are_needed(settings):
    _, log = record_log(tiny.FinalReward, 20)
    order = np.random.default_rng(0).permutation(60)
    np.savez("shuffled.npz", format_version=1, **{name: array[order] for name, array in log.items()})
    assert read_buffer(tiny.FinalReward, "log.npz", **settings)["has_next"].sum() == 60
    assert read_buffer(tiny.FinalReward, "shuffled.npz")["has_next"].sum() == 60
    with pytest.raises(mafqi.InputError, match="not in order"):
        read_buffer(tiny.FinalReward, "shuffled.npz", **settings)


@pytest.mark.parametrize("bootstrap_truncation", [False, True])
def test_a_logged_truncation_follows_the_setting(bootstrap_truncation):
    path = write_log(terminated=[0] * 6, truncated=[0, 0, 1] * 2)
    buffer = read_buffer(tiny.FinalReward, path, bootstrap_truncation=bootstrap_truncation)
    assert buffer["terminated"].tolist() == [0, 0, 0, not bootstrap_truncation] * 2
