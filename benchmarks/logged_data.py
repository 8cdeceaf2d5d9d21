"""Learning from logs, on default settings: the games, two outside envs, and a large log's memory.

python benchmarks/logged_data.py games|envs|memory [--seeds 300 301] [--tasks NAME ...]
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from scipy.stats import spearmanr

import mafqi
from mafqi.agents.data.log import Log
from mafqi.agents.runtime import configure_torch
from mafqi.evaluation.fitted_q import FittedQEvaluator
from mafqi.runs import Run
from mafqi.studies.coverage import score_exploring_policy

EPISODES = 1000
ALGOS = ("vdn", "qmix")
GAMES, GAME_EPSILONS = ("decomp-v0", "independent-v0", "unstable-v0"), (0.0, 0.1, 0.5, 1.0)
# The steps after which VDN scores about halfway between random play and its final score.
ENVS = {"jaxmarl:MPE_simple_spread_v3": 15_000, "jaxmarl:smax/2s3z": 40_000}
ENV_EPSILON = 0.2
QUIET_SETTINGS = {"quiet": True, "eval_every": 10**9, "final_eval_episodes": 500}


@dataclass(frozen=True)
class Options:
    """Print one Markdown table."""

    part: tyro.conf.Positional[Literal["games", "envs", "memory"]]
    seeds: tuple[int, ...] = (300,)
    """Each also sets a game's instance."""
    tasks: tuple[str, ...] = ()
    """The games or envs; by default all."""
    transitions: int = 10_000_000
    """The size of the log whose memory is measured."""


class BehaviorCloning(mafqi.Algorithm):
    """The utilities are the logits of the logged actions."""

    uses_state = False

    def compute_targets(self, batch):
        return {"value": batch.reward}

    def compute_loss(self, batch, targets):
        logits = self.agents(batch.inputs).masked_fill(~batch.inputs.action_mask, -1e9)
        log_likelihood = logits.log_softmax(-1).gather(-1, batch.actions[..., None]).sum((2, 3))
        return -(log_likelihood * batch.valid_mask).sum() / batch.valid_mask.sum(), {}


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{x:.3f}" if isinstance(x, float) else str(x) for x in cells), "|", flush=True)


def train(directory: Path, env: str, algo: object = "vdn", **settings: object) -> Run:
    return mafqi.train(env, algo, run_dir=tempfile.mkdtemp(dir=directory), **QUIET_SETTINGS | settings)


def measure_game(directory: Path, game: str, seed: int) -> None:
    settings = {"seed": seed, "env_args": {"instance": seed}}
    online = train(directory, game, **settings)
    for epsilon in GAME_EPSILONS:
        path = directory / f"log-{epsilon}.npz"
        mafqi.evaluate(online.path, episodes=EPISODES, seed=seed, epsilon=epsilon, save_data=path)
        runs = [train(directory, game, algo, data=str(path), **settings) for algo in ALGOS]
        logging_regret = score_exploring_policy(mafqi.load(online.path), epsilon, EPISODES, seed)
        regrets = [run.history()[-1]["normalized_regret"] for run in runs]
        print_row(game, seed, f"{epsilon:g}", runs[0].config.conservatism, logging_regret, *regrets)


def measure_env(directory: Path, env: str, seed: int) -> None:
    """The estimates use the log alone, as those of a run with no env do."""
    path, runs = directory / "log.npz", {}
    policies = {
        "half-trained": {"steps": ENVS[env]},
        **{algo: {"algo": algo, "data": str(path)} for algo in ALGOS},
        "cloning": {"algo": BehaviorCloning, "data": str(path), "conservatism": 0},
        "vdn, conservatism 0": {"data": str(path), "conservatism": 0},
    }
    for name, settings in policies.items():
        runs[name] = run = train(directory, env, seed=seed, **settings)
        scores = run.history()[-1]
        print_row(
            env, seed, name, scores["return_mean"], scores["return_ci95"], scores.get("success_rate", "")
        )
        if not path.exists():
            mafqi.evaluate(run.path, episodes=EPISODES, seed=seed, epsilon=ENV_EPSILON, save_data=path)
    log = Log(path)
    evaluator = FittedQEvaluator(log.infer_spec(), log.sample, runs["vdn"].config.gamma, seed=0)
    with configure_torch(1):
        estimates = [float(evaluator(mafqi.load(run.path).agents).mean()) for run in runs.values()]
    correlation = spearmanr([run.history()[-1]["return_mean"] for run in runs.values()], estimates).statistic
    print_row(
        env, seed, f"estimates {np.round(estimates, 3).tolist()}, Spearman {correlation:.2f}", "", "", ""
    )


def write_large_log(path: Path, count: int) -> None:
    """Random episodes of 50 steps, in the narrowest usual dtypes: 3 agents with 4 features each."""
    rng = np.random.default_rng(0)
    observations = rng.random((count // 50, 51, 3, 4), np.float32)
    np.savez(
        path,
        format_version=1,
        observations=observations[:, :-1].reshape(-1, 3, 4),
        next_observations=observations[:, 1:].reshape(-1, 3, 4),
        actions=rng.integers(5, size=(count, 3), dtype=np.int8),
        rewards=rng.random(count, np.float32),
        terminated=np.zeros(count, bool),
        truncated=np.arange(count) % 50 == 49,
    )


def measure_memory(directory: Path, count: int) -> None:
    """The peak of a whole `mafqi train --data` process, with no env."""
    path = directory / "log.npz"
    # A child's peak includes that of its parent, so another process writes the log.
    code = f"import logged_data; logged_data.write_large_log({str(path)!r}, {count})"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)
    command = ["-m", "mafqi", "train", "--data", str(path), "--run-dir", str(directory / "run"), "--quiet"]
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command]).pid, 0)
    if status:
        sys.exit("Training failed.")
    size, peak = path.stat().st_size, usage.ru_maxrss * 1024
    print_row(f"{count:,}", size / 1e9, peak / 1e9, peak / size)


def main(options: Options) -> None:
    columns = {
        "games": ("Game", "Seed", "Epsilon", "Conservatism", "Logging policy's regret", "VDN's", "QMIX's"),
        "envs": ("Env", "Seed", "Policy", "Return", "95% interval", "Success rate"),
        "memory": ("Transitions", "Log, GB", "Peak memory, GB", "Ratio"),
    }[options.part]
    print_row(*columns)
    print_row(*["---"] * len(columns))
    if options.part == "memory":
        with tempfile.TemporaryDirectory() as directory:
            measure_memory(Path(directory), options.transitions)
        return
    measure, all_tasks = (measure_game, GAMES) if options.part == "games" else (measure_env, ENVS)
    for seed in options.seeds:
        for task in options.tasks or all_tasks:
            with tempfile.TemporaryDirectory() as directory:
                measure(Path(directory), task, seed)


if __name__ == "__main__":
    main(tyro.cli(Options))
