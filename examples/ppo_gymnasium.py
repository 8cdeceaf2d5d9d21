"""Stable-Baselines3's PPO as one controller of the whole team, scored against the exact optimum."""

import gymnasium
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize
from torch.nn import ReLU

from mafqi.sb3 import ScoreCallback

SETTINGS = {
    "learning_rate": LinearSchedule(5e-3, 0, 1),
    "n_steps": 64,
    "batch_size": 256,
    "gae_lambda": 0.3,
    "ent_coef": 0.02,
    "policy_kwargs": {"activation_fn": ReLU},
}


def train(
    run_dir: str = "runs/ppo", game: str = "decomp-v0", instance: int = 0, steps: int = 50_000, seed: int = 0
):
    env = make_vec_env(lambda: gymnasium.make(game, instance=instance), n_envs=16, seed=seed)
    env = VecNormalize(env, gamma=0.9)
    model = PPO("MlpPolicy", env, gamma=0.9, seed=seed, device="cpu", **SETTINGS)
    callback = ScoreCallback(run_dir, game, env_args={"instance": instance})
    model.learn(steps, callback)
    print(f"normalized regret {callback.writer.history[-1]['normalized_regret']:.3f}")  # 1 is random play
    return model


if __name__ == "__main__":
    tyro.cli(train)
