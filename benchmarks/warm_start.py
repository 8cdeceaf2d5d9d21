"""simple_spread with local_ratio 0.2: from scratch, and with --init-from a run that had local_ratio 0.5.

python benchmarks/warm_start.py --steps 40000 --seeds 300 301 302
"""

import tempfile
from pathlib import Path

import numpy as np
import tyro

import mafqi

ENV = "mpe2:mpe/simple_spread-v4"


def compare_starts(steps: int, seed: int, directory: Path) -> str:
    """The target is the return from scratch at 70% to 90% of the run. Both runs play the same episodes."""
    settings = {"steps": steps, "workers": 0, "quiet": True}
    source = mafqi.train(
        ENV, seed=seed + 1000, env_args={"local_ratio": 0.5}, run_dir=directory / "source", **settings
    )
    settings |= {"seed": seed, "env_args": {"local_ratio": 0.2}}
    histories = [
        mafqi.train(ENV, init_from=init_from, run_dir=directory / name, **settings).history()
        for name, init_from in (("cold", None), ("warm", source))
    ]
    target = np.mean([row["return_mean"] for row in histories[0][-4:-1]])
    cells = [str(seed), f"{target:.1f}"]
    for *repeated, last in histories:
        first_step = next((f"{row['step']:,}" for row in repeated if row["return_mean"] >= target), "never")
        cells += [
            first_step,
            f"{min(row['return_mean'] for row in repeated):.1f}",
            f"{last['return_mean']:.1f}",
        ]
    return f"| {' | '.join(cells)} |"


def main(steps: int = 40_000, seeds: tuple[int, ...] = (300, 301, 302)) -> None:
    print(
        "| Seed | Target | From scratch: step reached | worst | final | Warm: step reached | worst | final |"
    )
    print("|--:" * 8 + "|")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as directory:
            print(compare_starts(steps, seed, Path(directory)), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
