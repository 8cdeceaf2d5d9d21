"""`from_sb3` on real Stable-Baselines3 models, and the examples that use it."""

import csv
import runpy
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from mafqi.envs import from_sb3, make_game, score
from mafqi.envs.errors import InputError

sb3 = pytest.importorskip("stable_baselines3")
DummyVecEnv, VecNormalize = sb3.common.vec_env.DummyVecEnv, sb3.common.vec_env.VecNormalize

GAME = "independent-v0"
EXAMPLES = Path(__file__).parents[2] / "examples"


def make_env(game_id=GAME, num_envs=1, **params):
    return DummyVecEnv([lambda: gymnasium.make(game_id, **params)] * num_envs)


def train_model(algorithm, env, steps=128):
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
    if algorithm is sb3.DQN:
        settings = {"buffer_size": 2000, "learning_rate": 1e-2}
    return algorithm("MlpPolicy", env, seed=0, device="cpu", **settings).learn(steps)


def save_and_load(model, **load_args):
    model.save("model.zip")
    return type(model).load("model.zip", device="cpu", **load_args)


def assert_same_actions(policy, model, normalizer=None):
    """Compare `policy` with the model's predictions on inputs that this function standardizes itself."""
    s = make_game(GAME).sample_states(200, np.random.default_rng(0))
    inputs = s.reshape(200, 6)
    if normalizer:
        inputs = (inputs - normalizer.obs_rms.mean) / np.sqrt(normalizer.obs_rms.var + 1e-8)
    expected = model.predict(inputs.astype(np.float32), deterministic=True)[0]
    if expected.ndim == 1:
        expected = np.stack([expected // 25, expected // 5 % 5, expected % 5], axis=1)
    np.testing.assert_array_equal(policy(s), expected)


@pytest.mark.parametrize("algorithm", [sb3.PPO, sb3.DQN])
def test_a_model_trained_under_vec_normalize_gets_normalized_observations(algorithm, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    params = {"joint_actions": algorithm is sb3.DQN}
    env = VecNormalize(make_env(**params))
    model = train_model(algorithm, env)
    sample_count = env.obs_rms.count
    env.save("normalizer.pkl")
    assert score(GAME, from_sb3(model), episodes=8) != score(GAME, from_sb3(model, False), episodes=8)
    for policy in (
        from_sb3(model),
        from_sb3(model.policy, env),
        from_sb3(save_and_load(model), env),
        from_sb3(save_and_load(model), "~/normalizer.pkl"),
        from_sb3(save_and_load(model, env=VecNormalize.load("normalizer.pkl", make_env(**params)))),
    ):
        assert_same_actions(policy, model, env)
    assert env.obs_rms.count == sample_count

    for model_without_statistics in (
        model.policy,
        save_and_load(model),
        save_and_load(model, env=make_env(**params)),
        save_and_load(model, env=VecNormalize(make_env(**params))),
    ):
        with pytest.raises(InputError, match="Pass normalizer="):
            from_sb3(model_without_statistics)


def test_a_model_trained_on_raw_observations_needs_no_normalizer():
    for model in (
        train_model(sb3.PPO, make_env()),
        train_model(sb3.PPO, VecNormalize(make_env(num_envs=4), norm_obs=False)),
        train_model(sb3.DQN, make_env(num_envs=4, joint_actions=True)),
    ):
        assert_same_actions(from_sb3(model), model)
        assert_same_actions(from_sb3(save_and_load(model)), model)


def test_dqn_learns_the_best_joint_action_of_agents_with_unequal_action_counts():
    payoff = np.zeros((4, 9))  # 36 joint actions, which could also be 6 by 6
    payoff[2, 7] = 1
    model = train_model(sb3.DQN, make_env("matrix-v0", payoff=payoff, joint_actions=True), 1500)
    for scored_model in (model, save_and_load(model)):
        assert score(make_game("matrix-v0", payoff=payoff), from_sb3(scored_model)).return_mean == 1


@pytest.mark.parametrize("observe", ["local", "global"])
def test_a_team_controller_receives_the_whole_state(observe, monkeypatch):
    model = sb3.PPO("MlpPolicy", make_env("unstable-v0", observe=observe), device="cpu")
    monkeypatch.setattr(model, "predict", lambda states, deterministic: ((states < 0.5).astype(int), None))
    assert score(make_game("unstable-v0", observe=observe), from_sb3(model), episodes=8).regret == 0


def test_invalid_input():
    model = sb3.PPO("MlpPolicy", make_env(), device="cpu")
    Path("text.pkl").write_text("")
    for normalizer, message in [("missing.pkl", "No such"), ("text.pkl", "not a saved"), (True, "must be")]:
        with pytest.raises(InputError, match=message):
            from_sb3(model, normalizer)
    with pytest.raises(InputError, match="same parameters"):
        score(make_game(GAME, n_agents=4), from_sb3(model))
    wrapped_env = gymnasium.wrappers.NormalizeObservation(gymnasium.make(GAME))
    with pytest.raises(InputError, match="observation wrappers"):
        from_sb3(sb3.PPO("MlpPolicy", wrapped_env, device="cpu"))


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
def test_the_supersuit_example_outperforms_the_random_policy():
    script = runpy.run_path(str(EXAMPLES / "ppo_supersuit.py"))
    model = script["train"](24_000)
    result = score(script["GAME"], from_sb3(model))
    assert result.normalized_regret < 0.6
    assert score(script["GAME"], from_sb3(save_and_load(model))) == result


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_the_gymnasium_examples_outperform_the_random_policy(name):
    model = runpy.run_path(str(EXAMPLES / f"{name}_gymnasium.py"))["train"](game=GAME, steps=12_000)
    *_, row = csv.DictReader(Path("runs", name, "progress.csv").read_text().splitlines())
    assert float(row["normalized_regret"]) == score(GAME, from_sb3(model)).normalized_regret < 0.6
