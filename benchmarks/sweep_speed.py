"""How much a second core speeds up a sweep, and how long a report over 1,000 runs takes.

    python benchmarks/sweep_speed.py

Times are those of whole commands, with their start-up. It needs Linux and two idle cores.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from mafqi.runs import Run

REPORT_RUNS, SEEDS = 1000, 2
GAMES = ["decomp-v0", "independent-v0", "nondecomp-v0", "monotonic-v0"]
ALGOS = ["iql", "vdn", "qmix", "qplex"]


def time_command(cores: list[int], *args: object) -> float:
    """Seconds that `mafqi ARGS` takes on these cores."""
    command, start = [sys.executable, "-m", "mafqi", *map(str, args)], time.perf_counter()
    subprocess.run(
        command, check=True, stdout=subprocess.DEVNULL, preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )
    return time.perf_counter() - start


def replicate_runs(sweep: Path, directory: Path) -> None:
    """Copy the sweep's runs under new seeds, without their weights, which a report does not read."""
    originals = [Run.open(path.parent) for path in sorted(sweep.rglob("run.json"))]
    for seed in range(REPORT_RUNS):
        run, path = originals[seed % len(originals)], directory / f"run{seed}"
        shutil.copytree(run.path, path, ignore=shutil.ignore_patterns("*.safetensors", "events.*"))
        replace(run, path=path, config=replace(run.config, seed=seed)).write_config()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000, help="steps of each run")
    steps = parser.parse_args().steps
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("this needs two cores")
    sweep = ["sweep", "--envs", *GAMES, "--algos", *ALGOS, "--seeds", SEEDS, "--steps", steps, "--out"]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        time_command(
            cores, "train", "--env", GAMES[0], "--steps", 20, "--run-dir", directory / "warm"
        )  # disk cache
        one_core_seconds = time_command(cores[:1], *sweep, directory / "one")
        two_core_seconds = time_command(cores, *sweep, directory / "two")
        replicate_runs(directory / "two", directory / "many")
        report_seconds = time_command(cores[:1], "report", directory / "many")
    runs = f"{len(GAMES) * len(ALGOS) * SEEDS} runs of {steps:,} steps"
    print("| Measure | Result | Target |\n|---|--:|--:|")
    print(f"| {runs}, one after another on one core | {one_core_seconds:.1f} s | |")
    print(f"| The same sweep on two cores | {two_core_seconds:.1f} s | |")
    print(f"| Speed-up | {one_core_seconds / two_core_seconds:.2f}x | at least 1.8x |")
    print(f"| Report over {REPORT_RUNS:,} runs, on one core | {report_seconds:.1f} s | at most 30 s |")


if __name__ == "__main__":
    main()
