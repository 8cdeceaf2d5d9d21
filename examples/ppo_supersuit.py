"""One PPO policy shared by all the agents, through SuperSuit, scored against the exact optimum."""

import pettingzoo
import supersuit
from stable_baselines3 import PPO
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecNormalize

from mafqi.envs import from_sb3, score

GAME = "decomp-v0"


def train(steps=80_000, seed=0):
    """SuperSuit presents each agent as an env of its own, so `steps` counts the agents' steps."""
    env = supersuit.pettingzoo_env_to_vec_env_v1(pettingzoo.make("parallel", GAME))
    env = supersuit.concat_vec_envs_v1(env, 8, base_class="stable_baselines3")
    # PPO(seed=...) calls a method that SuperSuit's vector env lacks, so seed both explicitly.
    set_random_seed(seed)
    env.venv.reset(seed=seed)
    env = VecNormalize(env, norm_obs=False, gamma=0.9)  # the observations are already in [0, 1]
    settings = {"n_steps": 64, "batch_size": 384, "learning_rate": 3e-3, "gamma": 0.9, "gae_lambda": 0.5}
    return PPO("MlpPolicy", env, device="cpu", **settings).learn(steps)


if __name__ == "__main__":
    result = score(GAME, from_sb3(train()))
    print(f"normalized regret {result.normalized_regret:.3f} (0 is optimal, 1 is random)")
