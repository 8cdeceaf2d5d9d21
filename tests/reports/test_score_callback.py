"""ScoreCallback on real Stable-Baselines3 models."""

import json
from pathlib import Path

import gymnasium
import pettingzoo
import pytest
import supersuit
import torch
from report_support import list_cells
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import mafqi
from mafqi.sb3 import ScoreCallback

GAME = "decomp-v0"
PPO_SETTINGS = {"n_steps": 16, "batch_size": 32, "n_epochs": 1, "learning_rate": 0.01, "device": "cpu"}


def make_model(algorithm=PPO, seed=5, **parameters):
    env = DummyVecEnv([lambda: gymnasium.make(GAME, joint_actions=algorithm is DQN, **parameters)] * 2)
    dqn_settings = {"buffer_size": 200, "learning_starts": 8, "learning_rate": LinearSchedule(0.5, 0, 1)}
    settings = PPO_SETTINGS if algorithm is PPO else dqn_settings | {"device": "cpu"}
    return algorithm("MlpPolicy", VecNormalize(env), seed=seed, **settings)


def list_steps(callback):
    return [row["step"] for row in callback.writer.history]


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_the_callback_scores_the_normalized_policy_and_leaves_training_unchanged(algorithm):
    callback = ScoreCallback("runs/a", GAME, eval_freq=32, episodes=8)
    model, control = make_model(algorithm).learn(96, callback), make_model(algorithm).learn(96)
    torch.testing.assert_close(model.policy.state_dict(), control.policy.state_dict(), rtol=0, atol=0)
    assert list_steps(callback) == [32, 64, 96]
    normalized, raw = (
        mafqi.score(GAME, mafqi.from_sb3(control, normalizer), episodes=8, seed=5).regret
        for normalizer in (control.env, False)
    )
    assert callback.writer.history[-1]["regret"] == normalized != raw
    info = json.loads(Path("runs/a/run.json").read_text())
    assert (info["algo"], info["seed"], info["status"]) == (algorithm.__name__.lower(), 5, "finished")
    assert info["settings"]["learning_rate"] == (0.01 if algorithm is PPO else [0.5, 0.25, 0])
    assert info["settings"]["VecNormalize.norm_obs"] is True


@pytest.mark.filterwarnings("ignore:The `render_mode` attribute")
def test_steps_under_supersuit_are_steps_of_the_team():
    env = supersuit.pettingzoo_env_to_vec_env_v1(pettingzoo.make("parallel", GAME))
    env = supersuit.concat_vec_envs_v1(env, 2, base_class="stable_baselines3")
    callback = ScoreCallback("run", GAME, eval_freq=32, episodes=2)
    PPO("MlpPolicy", env, **PPO_SETTINGS).learn(3 * 64, callback)
    assert list_steps(callback) == [32, 64]


def test_further_calls_of_learn_continue_the_run():
    model, callback = make_model(), ScoreCallback("run", GAME, eval_freq=32, episodes=2)
    for resets_steps in (True, False, True):
        model.learn(32, callback, reset_num_timesteps=resets_steps)
    assert list_steps(callback) == [32, 64, 96]


def test_unseeded_models_count_as_separate_runs_of_one_cell():
    for name in "ab":
        make_model(seed=None).learn(32, ScoreCallback(f"runs/{name}", GAME, episodes=2))
    assert list_cells() == [(GAME, "ppo", 2)]


@pytest.mark.parametrize("parameters", [{"instance": 1}, {"n_agents": 4}, {"gamma": 0.5}])
def test_a_game_other_than_the_models_is_an_error_before_training(parameters):
    with pytest.raises(mafqi.InputError, match="differs from the one in the model's env"):
        make_model(**parameters).learn(32, ScoreCallback("run", GAME))
    assert not Path("run").exists()
