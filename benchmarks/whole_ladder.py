"""Whether one algorithm, on default settings, solves every game that local observations can solve.

    python benchmarks/whole_ladder.py [ladder] [tables] [cues] [--algo NAME] [--count N] [--games ID ...]

Each run has its own seed and instance, from --first-seed.
"""

import argparse
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import mafqi
from mafqi.agents.policy import Policy
from mafqi.training.session import Session

CONFIG = tomllib.loads((Path(__file__).parent / "configs/whole_ladder.toml").read_text())
MAX_REGRET = 0.02
SHORT_RUN_STEPS = 20_000
RISKY_PAYOFF = [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]]
TWO_OPTIMA_PAYOFF = [[8, -12, -12], [-12, 6, 0], [-12, 0, 6]]


class PrivateCues(ParallelEnv):
    """Each of three agents counts its actions from a cue that only it observes. The optimal return is 90.

    For ten steps, the first agent earns 1 for action 0, and the other two play RISKY_PAYOFF.
    """

    def __init__(self) -> None:
        self.possible_agents, self.space = ["solo", "row", "column"], Discrete(3)
        self.rng = np.random.default_rng()

    def observation_space(self, agent: str) -> Discrete:
        return self.space

    action_space = observation_space

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.step_count = self.possible_agents[:], 0
        return self._draw_cues(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> Any:
        agents = self.agents
        solo, row, column = ((actions[agent] - self.cues[agent]) % 3 for agent in agents)
        rewards = {"solo": float(solo == 0), "row": float(RISKY_PAYOFF[row][column]), "column": 0.0}
        self.step_count += 1
        self.agents = agents if self.step_count < 10 else []
        terminations, truncations = dict.fromkeys(agents, False), dict.fromkeys(agents, not self.agents)
        return self._draw_cues(), rewards, terminations, truncations, {agent: {} for agent in agents}

    def _draw_cues(self) -> dict[str, int]:
        self.cues = {agent: int(self.rng.integers(3)) for agent in self.possible_agents}
        return self.cues


def train_policy(env: Any, algo: str, seed: int, **settings: Any) -> Policy:
    session = Session(mafqi.Config(algo=algo, seed=seed, workers=0, **settings), env)
    for _ in session:
        pass
    return session.policy


def score_run(game: mafqi.Game, algo: str, seed: int, **settings: Any) -> mafqi.Score:
    policy = train_policy(game, algo, seed, **settings)
    return mafqi.score(game, policy.batched(), policy.q_total)


def make_random_payoff(seed: int) -> list[list[float]]:
    """3 x 3 or 4 x 4. The optimum is 8, its row and column are from -20 to -6, and the rest from 0 to 7."""
    rng, size = np.random.default_rng(seed), 3 + seed % 2
    payoff, (row, column) = rng.uniform(0, 7, (size, size)), rng.integers(size, size=2)
    payoff[row], payoff[:, column] = -rng.uniform(6, 20, (2, size))
    payoff[row, column] = 8
    return payoff.tolist()


def measure_game(name: str, algo: str, seeds: range) -> None:
    solved_count = 0
    for seed in seeds:
        game = mafqi.make_game(name, instance=seed)
        score = score_run(game, algo, seed)
        solved_count += score.normalized_regret <= MAX_REGRET
        line = f"{name} {seed}: normalized regret {score.normalized_regret:.4f}"
        if game.structure.q_class == "additive":
            line += f", Q error {score.q_rmse / score_run(game, 'vdn', seed).q_rmse:.2f} times VDN's"
        print(line, flush=True)
    print(f"{name}: {solved_count} of {len(seeds)} at most {MAX_REGRET}", flush=True)


def measure_tables(algo: str, seeds: range) -> None:
    game = mafqi.make_game("matrix-v0", payoff=TWO_OPTIMA_PAYOFF)
    print(f"Two local optima, default steps: return {score_run(game, algo, seeds[0]).return_mean:g} of 8")
    solved_count = 0
    for seed in seeds:
        game = mafqi.make_game("matrix-v0", payoff=make_random_payoff(seed))
        total_reward = score_run(game, algo, seed, steps=SHORT_RUN_STEPS).return_mean
        solved_count += total_reward == 8
        print(f"Random table {seed}: return {total_reward:.3g} of 8", flush=True)
    print(f"Random tables: {solved_count} of {len(seeds)} optimal", flush=True)


def measure_cues(algo: str, seeds: range) -> None:
    for seed in seeds:
        policy = train_policy(PrivateCues, algo, seed, steps=SHORT_RUN_STEPS)
        env, total_reward = PrivateCues(), 0.0
        for episode in range(50):
            observations, _ = env.reset(seed=episode)
            while env.agents:
                observations, rewards, *_ = env.step(policy.act(observations))
                total_reward += sum(rewards.values())
        print(f"Private cues {seed}: return {total_reward / 50:.3g} of 90", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=("ladder", "tables", "cues"))
    parser.add_argument("--algo", default=CONFIG["algo"])
    parser.add_argument("--games", nargs="+", default=CONFIG["envs"])
    parser.add_argument("--first-seed", type=int, default=CONFIG["first_seed"])
    parser.add_argument("--count", type=int, help="default: 100 tables; 20 instances, or 5 if Q* is additive")
    args = parser.parse_args()
    parts = args.parts or ("ladder", "tables", "cues")

    def list_seeds(default_count: int) -> range:
        return range(args.first_seed, args.first_seed + (args.count or default_count))

    for name in args.games if "ladder" in parts else ():
        is_additive = mafqi.make_game(name).structure.q_class == "additive"
        measure_game(name, args.algo, list_seeds(5 if is_additive else 20))
    if "tables" in parts:
        measure_tables(args.algo, list_seeds(100))
    if "cues" in parts:
        measure_cues(args.algo, list_seeds(5))


if __name__ == "__main__":
    main()
