"""The Q tables that the published architectures learn in the two-step game and the matrix game.

    python benchmarks/published_tables.py [--seed N]

As in the papers, play is uniformly random, and there is one update per episode, on 32 episodes.
"""

import argparse

import numpy as np

import mafqi
from mafqi.envs.render import list_cells
from mafqi.training.session import Session

EPISODES_PER_ITERATION = 100  # also the target network's interval
# For each game: its episodes' length, the number of episodes, and the algorithms.
EXPERIMENTS = {
    "two-step-v0": (2, 5000, ("vdn", "qmix")),
    "matrix-v0": (1, 3000, ("vdn", "qmix", "ow-qmix", "qtran", "qplex", "qfix")),
}


def print_row(env: str, algo: str, length: int, episode_count: int, seed: int) -> None:
    config = mafqi.Config(
        env,
        algo,
        preset="reference",
        seed=seed,
        steps=length * episode_count,
        exploration_final_eps=1.0,
        n_envs=EPISODES_PER_ITERATION,
        collect_steps=length * EPISODES_PER_ITERATION,
        gradient_steps=EPISODES_PER_ITERATION,
        batch_size=length * 32,
        target_update_interval=1,
        # The states are observed, and a cell's value must not depend on the steps before it.
        network="mlp",
        hidden_sizes=(64,),
        network_args={"standardize": False},
    )
    session = Session(config)
    for _ in session:
        pass
    policy = session.policy
    tables = policy.q_total(*list_cells(policy.game)).reshape(-1, *policy.game.action_counts)
    cells = "; ".join(f"`{(np.round(table.astype(float), 1) + 0).tolist()}`" for table in tables)
    total_reward = mafqi.score(policy.game, policy.batched(), episodes=2).return_mean
    print(f"| `{env}` | `{algo}` | {cells} | {total_reward:g} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=300)
    seed = parser.parse_args().seed
    for env, (length, episode_count, algos) in EXPERIMENTS.items():
        for algo in algos:
            print_row(env, algo, length, episode_count, seed)
