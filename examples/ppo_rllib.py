"""RLlib's multi-agent PPO, with one policy per agent, scored against the exact optimum.

RLlib pins Gymnasium, so use an environment of its own. From this checkout: pip install . "ray[rllib]"
"""

import os

# Ray reads these when it is imported. The first keeps it on loopback, on any system.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

import numpy as np
import pettingzoo
import ray
import torch
import tyro
from gymnasium.spaces import Box
from pettingzoo.utils import BaseParallelWrapper
from ray._private.node import Node
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
from ray.tune.registry import register_env

import mafqi

SETTINGS = {
    "train_batch_size_per_learner": 1000,
    "minibatch_size": 250,
    "num_epochs": 8,
    "lambda_": 0.3,
    "entropy_coeff": 0.02,
    "clip_param": 0.2,
    "use_kl_loss": False,
    "vf_clip_param": 1000.0,
}
MODEL = {"fcnet_hiddens": [64, 64], "fcnet_activation": "relu", "vf_share_layers": False}
LEARNING_RATE, NUM_ENVS = 5e-3, 20


def centre_observations(observations):
    return 4 * observations - 2


class CentredEnv(BaseParallelWrapper):
    def observation_space(self, agent):
        return Box(-2, 2, self.env.observation_space(agent).shape)

    def reset(self, seed=None, options=None):
        observations, infos = self.env.reset(seed, options)
        return {agent: centre_observations(x) for agent, x in observations.items()}, infos

    def step(self, actions):
        observations, *rest = self.env.step(actions)
        return {agent: centre_observations(x) for agent, x in observations.items()}, *rest


def start_ray():
    # Even with the dashboard and usage reporting off, Ray's API server would query cloud metadata
    # addresses. So would its search for TPUs.
    assert callable(Node.start_api_server)
    Node.start_api_server = lambda *args, **kwargs: None
    ray.init("local", num_cpus=1, resources={"TPU": 0}, include_dashboard=False)


def train(
    run_dir: str = "runs/rllib-ppo",
    game: str = "decomp-v0",
    instance: int = 0,
    steps: int = 50_000,
    seed: int = 0,
):
    start_ray()
    env = pettingzoo.make("parallel", game, instance=instance)
    register_env(game, lambda _: ParallelPettingZooEnv(CentredEnv(mafqi.envs.GameEnv(env.game))))
    settings = SETTINGS | {"gamma": env.game.gamma, "lr": [[0, LEARNING_RATE], [steps, 0.0]]}
    config = PPOConfig().environment(game).training(**settings).rl_module(model_config=MODEL)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=NUM_ENVS).debugging(seed=seed)
    config.multi_agent(policies=set(env.possible_agents), policy_mapping_fn=lambda agent, *_, **__: agent)
    algorithm = config.build_algo()

    @torch.no_grad()
    def choose_actions(observations):  # (n, N, obs_dim) -> (n, N)
        inputs = torch.as_tensor(centre_observations(observations))
        outputs = [
            algorithm.get_module(agent).forward_inference({"obs": inputs[:, index]})
            for index, agent in enumerate(env.possible_agents)
        ]
        return np.stack([output["action_dist_inputs"].argmax(1) for output in outputs], axis=1)

    settings = {"library": f"ray=={ray.__version__}", "num_envs_per_env_runner": NUM_ENVS} | settings | MODEL
    with mafqi.ScoreWriter(run_dir, env.game, "rllib-ppo", seed, settings=settings) as writer:
        step = 0
        while step < steps:
            step = int(algorithm.train()["num_env_steps_sampled_lifetime"])
            if algorithm.iteration % 5 == 0 or step >= steps:
                score = writer.add_score(step, choose_actions)
                print(f"step {step:,}: normalized regret {score.normalized_regret:.3f}")
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    tyro.cli(train)
