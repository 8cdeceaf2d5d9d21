"""LogRecorder and write_log, and training from their logs with no env."""

import gc
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
from pytest import approx

import mafqi
from mafqi.agents.data.dataset import find_episode_starts, read_dataset
from mafqi.evaluation.recording import LogRecorder, write_log


def play_episodes(env, count, select_action):
    for episode in range(count):
        env.reset(seed=episode)
        while env.agents:
            env.step({agent: select_action(agent) for agent in env.agents})


def test_the_recorder_logs_what_the_env_did():
    env = LogRecorder(tiny.DynamicAgents(), "logs/log.npz")
    play_episodes(env, 2, lambda agent: 1)
    env.reset()
    env.step({"a": 1, "b": 2})  # an episode that is abandoned
    env.close()
    env.close()
    data = read_dataset("logs/log.npz")
    assert data["actions"].tolist() == [[1, 1, 0], [1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 0, 1]] * 2 + [
        [1, 2, 0]
    ]
    assert data["present"].tolist() == (data["actions"] > 0).tolist()
    assert data["observations"].max((1, 2)).tolist() == [0, 1, 2, 3, 4] * 2 + [0]
    assert data["rewards"].tolist() == [1, 1, 0, 0, 0] * 2 + [2]
    assert data["terminated"].tolist() == [0, 0, 0, 0, 1] * 2 + [0]
    assert not data["truncated"].any()


def test_the_recorder_changes_nothing_in_the_env():
    plain, recorded = mafqi.make_game("decomp-v0"), mafqi.make_game("decomp-v0")
    plain, recorded = mafqi.envs.GameEnv(plain), LogRecorder(mafqi.envs.GameEnv(recorded), "log.npz", "mean")
    for seed in (7, None):
        np.testing.assert_equal(recorded.reset(seed=seed), plain.reset(seed=seed))
    state, actions = plain.state(), dict.fromkeys(plain.agents, 1)
    result = plain.step(actions)
    np.testing.assert_equal(recorded.step(actions), result)
    recorded.close()
    data = read_dataset("log.npz")
    assert data["rewards"] == approx([result[1]["agent_0"]])
    np.testing.assert_equal([data["states"][0], data["next_states"][0]], [state, plain.state()])


def test_a_recorder_that_is_never_closed_still_writes():
    envs = [LogRecorder(tiny.ConstantReward(), "log.npz") for _ in range(2)]
    while envs:
        play_episodes(envs.pop(), 1, lambda agent: 0)
    gc.collect()
    logs = [read_dataset(path) for path in Path().glob("log*.npz")]
    assert [log["truncated"].tolist() for log in logs] == [[0, 0, 0, 0, 1]] * 2


def test_a_masked_action_that_the_env_accepts_leaves_the_log_readable():
    env = LogRecorder(tiny.make_variant(tiny.MaskedInInfo, compute_reward=lambda *_: 0)(), "log.npz")
    play_episodes(env, 1, lambda agent: 2)
    env.close()
    data = read_dataset("log.npz")
    assert data["masks"].tolist() == [[[0, 1, 1]] * 2] * 2
    assert find_episode_starts(data).tolist() == [1, 0]


def test_the_recorder_neither_overwrites_a_file_nor_loses_its_episodes():
    env = LogRecorder(tiny.FinalReward(), "log.npz")
    with pytest.raises(mafqi.InputError, match="Call reset"):
        env.step({"a": 0, "b": 0})
    env.reset(seed=0)
    with pytest.raises(mafqi.InputError, match="must give b an action in Discrete"):
        env.step({"a": 0, "b": 2})
    play_episodes(env, 1, lambda agent: 0)
    Path("log.npz").write_text("mine")
    for action in (env.close, lambda: LogRecorder(tiny.FinalReward(), "log.npz")):
        with pytest.raises(mafqi.InputError, match="never overwritten"):
            action()
    assert Path("log.npz").rename("mine.txt").read_text() == "mine"
    env.close()
    assert read_dataset("log.npz")["rewards"].tolist() == [0, 0, 1]


def make_arrays(step_count=4, **changes):
    """Two rows, whose observations count up from 10 and from 20."""
    observations = np.tile(np.add.outer([10, 20], np.arange(step_count))[..., None, None], (1, 1, 2, 1))
    arrays = {"observations": observations, "actions": np.ones((2, 4, 2)), "rewards": np.ones((2, 4))}
    return arrays | {"terminated": np.zeros((2, 4))} | changes


def list_transitions(**arguments):
    """Each transition's observation, next observation, terminated and truncated."""
    write_log("log.npz", **arguments)
    data = read_dataset("log.npz")
    columns = (data["observations"], data["next_observations"], data["terminated"], data["truncated"])
    return np.column_stack([column.reshape(len(column), -1)[:, 0] for column in columns]).tolist()


def test_padded_episodes_with_a_final_observation():
    arrays = make_arrays(5, terminated=[[0, 1, 1, 1], [0] * 4], truncated=[[0] * 4, [0, 0, 0, 1]])
    arrays["rewards"][0, 2:] = np.nan
    assert list_transitions(**arrays, lengths=[2, 4]) == [
        *([10, 11, 0, 0], [11, 12, 1, 0]),
        *([20, 21, 0, 0], [21, 22, 0, 0], [22, 23, 0, 0], [23, 24, 0, 1]),
    ]


def test_consecutive_episodes_in_one_row_with_flags_and_rewards_per_agent():
    terminated, truncated = np.zeros((2, 2, 4, 2))
    terminated[0, 0, 0] = terminated[0, 1] = terminated[1, 1, 0] = truncated[1, 1, 1] = 1
    arrays = make_arrays(terminated=terminated, truncated=truncated, rewards=np.full((2, 4, 2), [1, 5]))
    assert list_transitions(**arrays, team_reward="mean") == [
        *([10, 11, 0, 0], [11, 11, 1, 0], [12, 13, 0, 0]),
        *([20, 21, 0, 0], [21, 21, 0, 1], [22, 23, 0, 0]),
    ]
    assert read_dataset("log.npz")["rewards"].tolist() == [3] * 6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.ones((2, 4))}, r"actions is float64 of shape \(2, 4\)"),
        (
            {"observations": np.ones((2, 2, 4, 1))},
            r"observations is .* to match actions of shape \(2, 4, 2\)",
        ),
        ({"rewards": [[1, 1], [1]]}, "episodes of rewards differ in shape"),
        ({"rewards": [[0, 0, 0, 0], [0, 0, np.inf, 0]]}, r"rewards\[1, 2\] is NaN or infinite"),
        ({"actions": np.full((2, 4, 2), 0.5)}, r"actions\[0, 0, 0\] is out of range"),
        ({"n_actions": 1}, "indices from 0 to 0"),
        ({"masks": np.tile([1, 0], (2, 4, 2, 1))}, "masks forbids"),
        ({"lengths": [4, 5]}, r"lengths\[1\] is out of range"),
        ({"terminated": [[0, 0, 0, 1], [0, 1, 1, 1]]}, "Episode 1 seems to be padded"),
        ({"team_reward": "average"}, "team_reward"),
    ],
)
def test_bad_arrays_are_named_and_write_nothing(changes, message):
    with pytest.raises(mafqi.InputError, match=message):
        write_log("log.npz", **make_arrays(**changes))
    assert not list(Path().iterdir())


def test_a_recorded_log_trains_without_its_env_and_the_policy_plays_in_it():
    env, rng = LogRecorder(tiny.DynamicAgents(), "log.npz"), np.random.default_rng(100)
    play_episodes(env, 100, lambda agent: rng.integers(3))
    env.close()
    run = tiny.train(None, data="log.npz", steps=800)
    assert "500 transitions in 100 episodes" in "".join(run.info.notes)
    assert run.config.conservatism == 0
    assert tiny.play_episode(tiny.DynamicAgents(), mafqi.load(run.path)) == [2, 2, 2, 2, 1]
    scores = mafqi.evaluate(run.path)
    assert scores["estimated_value"] == approx(np.dot([2, 2, 2, 2, 1], 0.9 ** np.arange(5)), abs=0.3)
    assert scores["td_error"] < 0.2
    assert scores["action_agreement"] == approx(1 / 3, abs=0.15)
    assert mafqi.evaluate(run.path, env=tiny.DynamicAgents, episodes=2)["return_mean"] == 9


@pytest.mark.parametrize("algo", ["vdn", "qmix", "iql"])
def test_the_default_never_prefers_an_action_that_the_log_lacks(algo):
    # Every reward is negative, so the logged actions look worse than those that are never fitted.
    rng = np.random.default_rng(100)
    observations = rng.integers(4, size=(300, 1, 2))
    rewards = -observations.sum(2) - 1.0
    one_hot = np.eye(4)[observations]
    write_log("log.npz", one_hot, observations, rewards, np.ones((300, 1)), n_actions=6)
    env = tiny.make_variant(
        tiny.CopyBit,
        agent_observation_space=tiny.Box(0, 1, (4,)),
        agent_action_space=tiny.Discrete(6),
        get_observation=lambda self, agent: np.eye(4, dtype=np.float32)[0],
    )

    def list_actions(**settings):
        policy = tiny.train_policy(env, algo, data="log.npz", steps=240, learning_rate=0.02, **settings)
        return [policy.act(np.eye(4)[[index, index]]) for index in range(4)]

    logged_actions = [(index, index) for index in range(4)]
    assert list_actions() == logged_actions != list_actions(conservatism=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": "log.npz", "env_args": {"n": 1}}, "describe an env"),
        ({"data": "log.npz", "team": "a*"}, "describe an env"),
        ({"env": "matrix-v0", "conservatism": 1}, "applies to a logged"),
    ],
)
def test_settings_that_need_an_env_or_a_log_say_so(settings, message):
    write_log("log.npz", **make_arrays())
    with pytest.raises(mafqi.InputError, match=message):
        mafqi.train(**settings)


def test_a_shuffled_log_gets_no_estimate_of_the_return():
    rng = np.random.default_rng(100)
    terminated = np.tile(np.arange(10) == 9, (30, 1))
    write_log(
        "log.npz",
        rng.random((30, 10, 2, 1)),
        rng.integers(2, size=(30, 10, 2)),
        np.ones((30, 10)),
        terminated,
    )
    order = rng.permutation(300)
    with np.load("log.npz") as log:
        np.savez(
            "shuffled.npz", **{name: x[order] if x.shape[:1] == (300,) else x for name, x in log.items()}
        )
    scores = mafqi.evaluate(mafqi.train(data="shuffled.npz", steps=40, gradient_steps=1))
    assert scores["estimated_value"] is None and scores["td_error"] > 0
