"""Stable-Baselines3's DQN on the joint actions, a centralized baseline, scored against the exact optimum."""

import gymnasium
import tyro
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from mafqi.sb3 import ScoreCallback

SETTINGS = {
    "learning_rate": LinearSchedule(3e-3, 0, 1),
    "batch_size": 256,
    "train_freq": 2,
    "n_steps": 3,
    "target_update_interval": 2000,  # in env steps
    "exploration_fraction": 0.5,
    "exploration_final_eps": 0.1,
}


def train(
    run_dir: str = "runs/dqn", game: str = "decomp-v0", instance: int = 0, steps: int = 50_000, seed: int = 0
):
    env = make_vec_env(lambda: gymnasium.make(game, instance=instance, joint_actions=True), 16, seed=seed)
    env = VecNormalize(env, gamma=0.9)
    model = DQN("MlpPolicy", env, gamma=0.9, buffer_size=steps, seed=seed, device="cpu", **SETTINGS)
    callback = ScoreCallback(run_dir, game, env_args={"instance": instance})
    model.learn(steps, callback)
    print(f"normalized regret {callback.writer.history[-1]['normalized_regret']:.3f}")  # 1 is random play
    return model


if __name__ == "__main__":
    tyro.cli(train)
