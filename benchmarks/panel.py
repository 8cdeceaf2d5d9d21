"""Train the panel of tasks on default settings, and compare the final scores with their targets.

Each run gets its env, its algorithm and --steps, and nothing else. Run the command again to continue it.
"""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import tyro

import mafqi
from mafqi.runs import Run


class Task(NamedTuple):
    env: str
    steps: int
    target: float | None  # None: beat random play
    metric: str = "return_mean"


_LBF, _SMAX = "lbforaging:Foraging", "jaxmarl:smax"
QUICK = {
    "simple_spread": Task("mpe2:mpe/simple_spread-v4", 100_000, -36),
    "2s3z": Task(f"{_SMAX}/2s3z", 200_000, 0.95, "success_rate"),
    "decomp": Task("decomp-v0", 1_000_000, 0.01, "normalized_regret"),
}
FULL = QUICK | {
    "simple_reference": Task("mpe2:mpe/simple_reference-v3", 200_000, -33),
    "speaker_listener": Task("mpe2:mpe/simple_speaker_listener-v4", 200_000, -32),
    "intersection": Task("highway_env:intersection-multi-agent-v2", 20_000, None),
    "lbf_8x8": Task(f"{_LBF}-8x8-2p-2f-coop-v3", 1_000_000, 0.95),
    "lbf_10x10": Task(f"{_LBF}-10x10-3p-3f-v3", 2_000_000, 0.7),
    "lbf_15x15": Task(f"{_LBF}-15x15-4p-3f-v3", 2_000_000, 0.4),
    "3s_vs_5z": Task(f"{_SMAX}/3s_vs_5z", 500_000, 0.7, "success_rate"),
    "smacv2_5_units": Task(f"{_SMAX}/smacv2_5_units", 500_000, 0.6, "success_rate"),
    "5m_vs_6m": Task(f"{_SMAX}/5m_vs_6m", 2_000_000, 0.8, "success_rate"),
}
# No default is chosen with these in view.
HELD_OUT = {
    "navigation": Task("vmas:navigation", 200_000, None),
    "3s5z": Task(f"{_SMAX}/3s5z", 300_000, None, "success_rate"),
    "pursuit": Task("pettingzoo:sisl/pursuit-v6", 50_000, None),
}
TIERS = {"quick": QUICK, "full": FULL, "held-out": HELD_OUT}


@dataclass(frozen=True)
class Panel:
    """Train the panel of tasks on default settings."""

    tier: tyro.conf.Positional[Literal["quick", "full", "held-out"]] = "quick"
    tasks: tuple[str, ...] = ()
    """Names from any tier, in place of the tier's own."""
    algos: tuple[str, ...] = ("vdn", "qmix")
    seeds: int | None = None
    """1 in the quick tier, else 3."""
    first_seed: int = 0
    out: Path = Path("runs/panel")


def format_scores(scores: list[float], metric: str) -> str:
    """The median, with the worst seed beside it."""
    worst = max if metric == "normalized_regret" else min
    return f"{statistics.median(scores):.3g} ({worst(scores):.3g})" if scores else "no result"


def main(panel: Panel) -> None:
    tasks = {name: (FULL | HELD_OUT)[name] for name in panel.tasks} or TIERS[panel.tier]
    seeds = panel.seeds or (1 if panel.tier == "quick" else 3)
    print(f"| Task | Steps | {' | '.join(panel.algos)} | Target |\n|---|{'--:|' * (len(panel.algos) + 2)}")
    for name, task in tasks.items():
        options = {"steps": task.steps, "seeds": seeds, "first_seed": panel.first_seed}
        outcomes = mafqi.sweep(task.env, panel.algos, out=panel.out / name, quiet=True, **options)
        runs = [Run.open(outcome.path) for outcome in outcomes if outcome.status == "finished"]
        cells = [
            format_scores(
                [run.history()[-1][task.metric] for run in runs if run.config.algo == algo], task.metric
            )
            for algo in panel.algos
        ]
        target = task.target
        if target is None and runs:
            target = f"random play: {mafqi.evaluate(runs[0].path, trust_code=True)['random_return']:.3g}"
        print(f"| {name} | {task.steps:,} | {' | '.join(cells)} | {target} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Panel))
