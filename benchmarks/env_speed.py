"""Steps per second of every game, beside mpe2's simple_spread, on one core.

    python benchmarks/env_speed.py

A step is one step of the whole team. Resets are timed; choosing the actions is not.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read when NumPy loads

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import mpe2  # noqa: F401 (registers simple_spread)
import pettingzoo

from mafqi.envs import GAMES

BASELINE = "mpe/simple_spread-v4"
NUM_ENVS = 1024
ROUND_COUNT = 7
SECONDS_PER_ROUND = 0.15  # of CPU time, per env and round
PARALLEL_TARGET, VECTOR_TARGET = 5, 500

Run = Callable[[], int]  # steps an env, and returns the number of steps


def make_parallel_run(env_id: str) -> Run:
    env = pettingzoo.make("parallel", env_id)
    env.reset(seed=0)
    action_sequence = [{agent: env.action_space(agent).sample() for agent in env.agents} for _ in range(100)]

    def run() -> int:
        for actions in action_sequence:
            env.step(actions)
            if not env.agents:
                env.reset()
        return len(action_sequence)

    return run


def make_vector_run(env_id: str) -> Run:
    # In same-step mode every step is a real transition, and none is spent on a reset.
    env: Any = gymnasium.make_vec(env_id, num_envs=NUM_ENVS, autoreset_mode="SameStep")
    env.reset(seed=0)
    action_sequence = [env.action_space.sample() for _ in range(50)]

    def run() -> int:
        for actions in action_sequence:
            env.step(actions)
        return len(action_sequence) * NUM_ENVS

    return run


def measure_rate(run: Run) -> float:
    steps, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < SECONDS_PER_ROUND:
        steps += run()
    return steps / elapsed


def measure_import_seconds() -> float:
    code = "import time; t = time.perf_counter(); import mafqi; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main() -> None:
    runs = {(env_id, "parallel"): make_parallel_run(env_id) for env_id in (BASELINE, *GAMES)}
    runs |= {(env_id, "vector"): make_vector_run(env_id) for env_id in GAMES}
    # Each round visits every env, so that a change in the machine's speed affects them equally.
    rounds = [{key: measure_rate(run) for key, run in runs.items()} for _ in range(ROUND_COUNT)]
    speed = {key: statistics.median(rates[key] for rates in rounds) for key in runs}
    baseline = speed[BASELINE, "parallel"]

    print(f"| env | PettingZoo steps/s | vs mpe2 | vector steps/s, {NUM_ENVS:,} envs | vs mpe2 |")
    print("|---|--:|--:|--:|--:|")
    print(f"| mpe2 `simple_spread` | {baseline:,.0f} | 1x | | |")
    for env_id in GAMES:
        single, batched = speed[env_id, "parallel"], speed[env_id, "vector"]
        print(
            f"| `{env_id}` | {single:,.0f} | {single / baseline:.1f}x "
            f"| {batched:,.0f} | {batched / baseline:,.0f}x |"
        )
    print(f"| target | | {PARALLEL_TARGET}x | | {VECTOR_TARGET}x |")
    print(f"\n`import mafqi` takes {measure_import_seconds():.2f} s.")


if __name__ == "__main__":
    main()
