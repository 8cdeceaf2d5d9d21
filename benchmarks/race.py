"""Wall time from launch to a score, on default settings, with an empty JAX compilation cache.

The time is the whole process's, and the score is that of 1,000 fresh episodes after it. The first evaluation
during a run to reach the score would be an earlier, but a lucky, one.
"""

import os
import tempfile
from dataclasses import dataclass
from typing import Literal

import tyro
from commands import measure_run, print_row
from panel import Task

_SMAX = "jaxmarl:smax"
RACES = {
    "cpu": {
        "simple_spread": Task("mpe2:mpe/simple_spread-v4", 55_000, -43),
        "2s3z": Task(f"{_SMAX}/2s3z", 120_000, 0.95, "success_rate"),
        "3s_vs_5z": Task(f"{_SMAX}/3s_vs_5z", 250_000, 0.5, "success_rate"),
        "smacv2_5_units": Task(f"{_SMAX}/smacv2_5_units", 1_000_000, 0.6, "success_rate"),
    },
    "cuda": {
        "5m_vs_6m": Task(f"{_SMAX}/5m_vs_6m", 2_000_000, 0.9, "success_rate"),
        "3s_vs_5z": Task(f"{_SMAX}/3s_vs_5z", 1_000_000, 0.9, "success_rate"),
        "smacv2_5_units": Task(f"{_SMAX}/smacv2_5_units", 3_000_000, 0.7, "success_rate"),
    },
}


@dataclass(frozen=True)
class Race:
    """Time VDN from launch to a score."""

    device: tyro.conf.Positional[Literal["cpu", "cuda"]] = "cpu"
    tasks: tuple[str, ...] = ()
    """By default, all of the device's."""
    seeds: tuple[int, ...] = (300, 301, 302)


def main(race: Race) -> None:
    for name in race.tasks or RACES[race.device]:
        task, runs = RACES[race.device][name], []
        for seed in race.seeds:
            with tempfile.TemporaryDirectory() as cache_directory:
                os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
                runs.append(
                    measure_run(
                        "--env", task.env, "--steps", task.steps, "--seed", seed, "--device", race.device
                    )
                )
        print_row(
            f"{name} to {task.target}, {task.steps:,} steps", runs, task.metric, "seconds", "training_seconds"
        )


if __name__ == "__main__":
    main(tyro.cli(Race))
