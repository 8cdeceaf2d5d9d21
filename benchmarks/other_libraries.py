"""VDN and a user's mixer beside other libraries' learners on decomp-v0, at equal steps and in CPU time.

Each seed plays its own instance. Run the command again to continue it. It ends by writing a report.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # read when torch loads

import math
import runpy
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import tyro

import mafqi
from mafqi.runs.directory import Evaluation, RunDirectory

GAME = "decomp-v0"
ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
ALGOS = {"vdn": "vdn", "MyMixer": f"{EXAMPLES / 'my_mixer.py'}:MyMixer"}
SCRIPTS = {
    "ppo": "ppo_gymnasium.py",
    "dqn": "dqn_gymnasium.py",
    "torchrl-qmix": "qmix_torchrl.py",
    "rllib-ppo": "ppo_rllib.py",
}


@dataclass(frozen=True)
class Comparison:
    """Train and score each learner on decomp-v0."""

    steps: int = 50_000
    seeds: int = 5
    first_seed: int = 300
    learners: tuple[str, ...] = ("vdn", "MyMixer", "ppo", "dqn")
    """Those that run in this environment."""
    torchrl: Path | None = None
    """The Python of an environment with TorchRL, which adds its QMIX."""
    rllib: Path | None = None
    """The Python of an environment with RLlib, which adds its multi-agent PPO."""
    out: Path = Path("runs/other-libraries")


def train_own_learner(algo: str, run_directory: Path, steps: int, seed: int) -> None:
    """Train on default settings, and add the column `cpu_seconds`, which a ScoreWriter records by itself."""
    start, cpu_seconds = time.process_time(), {}
    run = mafqi.train(
        GAME,
        algo,
        steps=steps,
        seed=seed,
        env_args={"instance": seed},
        run_dir=run_directory,
        quiet=True,
        callback=lambda session: cpu_seconds.update({session.progress.steps: time.process_time() - start}),
    )
    run.write_history([row | {"cpu_seconds": round(cpu_seconds[row["step"]], 3)} for row in run.history()])


def train_learner(name: str, python: Path | None, run_directory: Path, steps: int, seed: int) -> None:
    if name in ALGOS:
        train_own_learner(ALGOS[name], run_directory, steps, seed)
    elif python:
        flags = [f"--run-dir={run_directory}", f"--instance={seed}", f"--steps={steps}", f"--seed={seed}"]
        subprocess.run([python, EXAMPLES / SCRIPTS[name], *flags], check=True, stdout=subprocess.DEVNULL)
    else:
        runpy.run_path(str(EXAMPLES / SCRIPTS[name]))["train"](str(run_directory), GAME, seed, steps, seed)


def compute_speedup(history: list[Evaluation], other_history: list[Evaluation]) -> float:
    """How many times sooner `history` reaches the other's final regret than the other first did, or 0."""
    target = other_history[-1]["normalized_regret"]
    seconds, other_seconds = (
        next((row["cpu_seconds"] for row in rows if row["normalized_regret"] <= target), math.inf)
        for rows in (history, other_history)
    )
    return other_seconds / seconds


def format_median(values: list[float]) -> str:
    return f"{median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main(options: Comparison) -> None:
    outside = {"torchrl-qmix": options.torchrl, "rllib-ppo": options.rllib}
    interpreters = dict.fromkeys(options.learners) | {name: path for name, path in outside.items() if path}
    if unknown := interpreters.keys() - {*ALGOS, *SCRIPTS}:
        sys.exit(f"Unknown --learners {sorted(unknown)}. Choose from: {', '.join([*ALGOS, *SCRIPTS])}.")
    with tempfile.TemporaryDirectory() as directory:  # no learner's time includes imports
        mafqi.train(GAME, steps=20, run_dir=directory, quiet=True)
    histories = defaultdict(list)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        for name, python in interpreters.items():
            path = options.out / str(options.steps) / name / f"seed{seed}"
            if not path.exists():
                train_learner(name, python, path, options.steps, seed)
            history = RunDirectory(path).history()
            if not history or history[-1]["step"] < options.steps or "cpu_seconds" not in history[-1]:
                sys.exit(f"{path} was interrupted. Delete it, and run this command again.")
            histories[name].append(history)
    print("| Learner | Normalized regret | CPU seconds | VDN sooner by (0: never) |\n|---|--:|--:|--:|")
    for name, runs in histories.items():
        columns = [[run[-1][column] for run in runs] for column in ("normalized_regret", "cpu_seconds")]
        speedups = list(map(compute_speedup, histories.get("vdn", []), runs)) if name != "vdn" else []
        print(f"| {name} | {' | '.join(format_median(x) if x else '' for x in [*columns, speedups])} |")
    mafqi.report(options.out / str(options.steps), quiet=False)


if __name__ == "__main__":
    main(tyro.cli(Comparison))
