"""TorchRL's QMIX on a batched game, scored against the exact optimum.

In an environment of its own, from this checkout: pip install . torchrl
"""

import gymnasium
import torch
import torchrl
import tyro
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper
from torchrl.modules import EGreedyModule, MultiAgentMLP, QMixer, QValueModule
from torchrl.objectives import QMixerLoss, SoftUpdate

import mafqi

SETTINGS = {
    "updates_per_batch": 32,
    "learning_rate": 3e-3,  # decays linearly to 0
    "tau": 0.05,
    "num_cells": [64, 64],
    "mixing_embed_dim": 32,
    "eps_end": 0.1,  # reached halfway
}


def make_networks(game):
    """The agents, from the flat state to their greedy actions, and the mixer."""
    sizes = {"n_agents": game.n_agents, "num_cells": SETTINGS["num_cells"], "activation_class": torch.nn.ReLU}
    mlp = MultiAgentMLP(game.obs_dim, game.n_actions, centralized=False, share_params=False, **sizes)
    mixer = QMixer((game.n_agents * game.state_dim,), SETTINGS["mixing_embed_dim"], game.n_agents, "cpu")
    agents = TensorDictSequential(
        TensorDictModule(lambda observation: 4 * observation - 2, ["observation"], ["state"]),  # centred
        TensorDictModule(torch.nn.Unflatten(-1, (game.n_agents, -1)), ["state"], ["local_states"]),
        TensorDictModule(mlp, ["local_states"], ["action_value"]),
        QValueModule("categorical", out_keys=["action", "action_value", "utilities"]),
    )
    return agents, TensorDictModule(mixer, ["utilities", "state"], ["chosen_action_value"])


def train(
    run_dir: str = "runs/torchrl-qmix",
    game: str = "decomp-v0",
    instance: int = 0,
    steps: int = 50_000,
    seed: int = 0,
):
    torch.manual_seed(seed)
    n_envs = max(50, steps // 4000)  # a long run takes larger batches, in 200 iterations
    frames, batch_size = 20 * n_envs, max(256, 2 * n_envs)
    vector_env = gymnasium.make_vec(game, n_envs, instance=instance, autoreset_mode="SameStep")
    env = GymWrapper(vector_env, categorical_action_encoding=True)
    env.set_seed(seed)
    agents, mixer = make_networks(vector_env.game)
    explore = EGreedyModule(env.action_spec, eps_end=SETTINGS["eps_end"], annealing_num_steps=steps // 2)
    policy = TensorDictSequential(agents, explore)
    collector = Collector(
        env, policy, frames_per_batch=frames, total_frames=steps, auto_register_policy_transforms=False
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(steps), batch_size=batch_size)
    loss = QMixerLoss(agents, mixer, action_space="categorical")
    loss.set_keys(local_value="utilities", action_value="action_value", action="action")
    loss.make_value_estimator(gamma=vector_env.game.gamma)
    target_updater = SoftUpdate(loss, tau=SETTINGS["tau"])
    optimizer = torch.optim.Adam(loss.parameters(), SETTINGS["learning_rate"])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps // frames)

    @torch.no_grad()
    def choose_actions(observations):  # (n, N, obs_dim) -> (n, N)
        return agents(TensorDict(observation=torch.as_tensor(observations).flatten(1)))["action"].numpy()

    settings = {"library": f"torchrl=={torchrl.__version__}"} | SETTINGS
    settings |= {"n_envs": n_envs, "frames_per_batch": frames, "batch_size": batch_size}
    with mafqi.ScoreWriter(run_dir, vector_env.game, "torchrl-qmix", seed, settings=settings) as writer:
        for iteration, batch in enumerate(collector, 1):
            buffer.extend(batch.select("observation", "action", "next").reshape(-1))
            for _ in range(SETTINGS["updates_per_batch"]):
                optimizer.zero_grad()
                loss(buffer.sample())["loss"].backward()
                optimizer.step()
                target_updater.step()
            schedule.step()
            explore.step(frames)
            if iteration % 5 == 0 or iteration * frames >= steps:
                score = writer.add_score(iteration * frames, choose_actions)
                print(f"step {iteration * frames:,}: normalized regret {score.normalized_regret:.3f}")


if __name__ == "__main__":
    tyro.cli(train)
