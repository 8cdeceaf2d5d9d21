"""Whole commands, start-up included: the main job, and launching.

python benchmarks/commands.py [main] [launch]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parent.parent
SEEDS = range(100, 105)


def time_command(*args: object) -> tuple[float, float]:
    """The seconds that `python ARGS` takes, and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, args)], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{args} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


def measure_run(*args: object) -> dict[str, float]:
    """One run's time and memory, with its score on 1,000 fresh episodes, which is not timed."""
    with tempfile.TemporaryDirectory() as run_directory:
        seconds, megabytes = time_command("train.py", *args, "--run-dir", run_directory)
        command = [sys.executable, "evaluate.py", run_directory, "--json", "--episodes", "1000"]
        scores = json.loads(subprocess.check_output(command, cwd=ROOT))
        training_seconds = json.loads(Path(run_directory, "run.json").read_text())["seconds"]
        return scores | {"seconds": seconds, "training_seconds": training_seconds, "MB": megabytes}


def print_row(label: str, runs: list[dict[str, float]], *names: str) -> None:
    columns = {name: sorted(run[name] for run in runs) for name in names}
    cells = [f"{name} {median(x):.3g} ({x[0]:.3g} to {x[-1]:.3g})" for name, x in columns.items()]
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def measure_main_job() -> None:
    for algo in ("vdn", "qmix"):
        options = ["--env", "decomp-v0", "--algo", algo]
        runs = [measure_run(*options, "--seed", seed, "--env-arg", f"instance={seed}") for seed in SEEDS]
        runs = [run | {"q_error": run["q_rmse"] / run["q_std"]} for run in runs]
        print_row(f"decomp-v0, {algo}", runs, "normalized_regret", "q_error", "seconds", "MB")


def measure_launch() -> None:
    commands = {
        "import mafqi": ["-c", "import mafqi"],
        "train.py --help": ["train.py", "--help"],
        "mafqi list": ["-m", "mafqi", "list"],
    }
    for label, args in commands.items():
        print_row(label, [{"seconds": time_command(*args)[0]} for _ in SEEDS], "seconds")


if __name__ == "__main__":
    parts = {"main": measure_main_job, "launch": measure_launch}
    for name in sys.argv[1:] or parts:
        parts[name]()
