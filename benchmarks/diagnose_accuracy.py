"""How often `mafqi diagnose` is right, on games that it sees only through the PettingZoo API.

    python benchmarks/diagnose_accuracy.py [--instances 200 201 202] [--games decomp-v0 ...]

Each case runs in a process of its own, with its imports. Memory is that process's peak.
"""

import os

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # read when NumPy loads

import argparse
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from pettingzoo import ParallelEnv

import mafqi
from mafqi.diagnosis.text import VERDICTS, format_percent
from mafqi.envs import LADDER, GameEnv

EXPECTED_MIXER = {
    "additive": "vdn",
    "monotone": "qmix",
    "IGM only": "hysteretic-qplex",
    "no local IGM": "none",
}
COUPLINGS = (0, 0.25, 0.5, 1, 2)


class OpaqueEnv(ParallelEnv):
    """A game's PettingZoo view, with no attribute that leads to the game."""

    def __init__(self, name: str, **params: Any) -> None:
        env = GameEnv(name, **params)
        self.possible_agents, self._agents = env.possible_agents, lambda: env.agents
        for method in ("reset", "step", "state", "observation_space", "action_space"):
            setattr(self, method, getattr(env, method))

    @property
    def agents(self) -> list[str]:
        return self._agents()


def run_case(name: str, instance: int) -> tuple[dict[str, Any], float]:
    gamma = mafqi.make_game(name).gamma
    result = mafqi.diagnose(
        lambda: OpaqueEnv(name, instance=instance), gamma=gamma, seed=instance, quiet=True
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return result, peak


def print_accuracy(games: list[str], instances: list[int]) -> None:
    print(
        "| game | instance | reward | kernel | shortfalls: vdn, qmix, hysteretic, pooled | advice | s | MB |"
    )
    print("|---|--:|---|---|---|---|--:|--:|")
    wrong_count = inconclusive_count = correct_count = 0
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, instance in ((name, instance) for name in games for instance in instances):
            start = time.perf_counter()
            result, megabytes = pool.submit(run_case, name, instance).result()
            seconds = time.perf_counter() - start
            structure, cells = (
                mafqi.make_game(name, instance=instance).structure,
                [f"`{name}`", str(instance)],
            )
            for key in ("reward", "transition"):
                verdict = result[f"{key}_additive"]
                is_wrong = verdict not in (None, getattr(structure, f"{key}_additive"))
                wrong_count, inconclusive_count = (
                    wrong_count + is_wrong,
                    inconclusive_count + (verdict is None),
                )
                cells.append(
                    f"{VERDICTS[verdict]}, {format_percent(result[key]['share'])}{' **wrong**' * is_wrong}"
                )
            cells.append(", ".join(format_percent(trial["shortfall"]) for trial in result["pilots"][1:]))
            # Advice that is given with a doubt does not count as right.
            is_inconclusive = bool(result["recommendation_doubt"])
            is_wrong = result["recommended"] != EXPECTED_MIXER[structure.q_class]
            correct_count += not (is_wrong or is_inconclusive)
            cells.append(
                result["recommended"] + " (inconclusive)" * is_inconclusive + " **wrong**" * is_wrong
            )
            print("|", " | ".join(cells), f"| {seconds:.0f} | {megabytes:.0f} |", flush=True)
    case_count = len(games) * len(instances)
    print(f"\nVerdicts: {wrong_count} wrong and {inconclusive_count} inconclusive of {2 * case_count}.")
    print(f"Recommendations: {correct_count} right of {case_count}.")


def print_share_by_coupling(instance: int) -> None:
    """Without the trial runs, which take most of the time and do not affect the share."""
    from mafqi.config.env_source import open_env_source
    from mafqi.diagnosis.fits import FitComparison
    from mafqi.diagnosis.interchange import run_interchange_test
    from mafqi.diagnosis.options import DEFAULT_STEPS
    from mafqi.diagnosis.transitions import collect_transitions

    print("\n| interaction in the reward, at `coupling` |", " | ".join(map(str, COUPLINGS)), "|")
    print("|---|" + "--:|" * len(COUPLINGS))
    for name in ("nondecomp-v0", "entangled-v0"):
        rows: dict[str, list[Any]] = {"fits to first steps": [], "interchange test": []}
        for coupling in COUPLINGS:
            params, rng = {"instance": instance, "coupling": coupling}, np.random.default_rng(instance)
            source = open_env_source(OpaqueEnv, {"name": name, **params})
            dataset = collect_transitions(
                source, mafqi.Config(), None, DEFAULT_STEPS, rng, lambda fraction: None
            )
            rows["fits to first steps"].append(FitComparison(dataset, rng).measure_reward().parts[1])
            rows["interchange test"].append(
                run_interchange_test(mafqi.make_game(name, **params), DEFAULT_STEPS, rng)[0].parts[0]
            )
        for method, parts in rows.items():
            print(
                f"| `{name}`, {method} |", " | ".join(format_percent(p.share) for p in parts), "|", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--instances", type=int, nargs="+", default=[200, 201, 202])
    parser.add_argument("--games", nargs="+", choices=LADDER, default=list(LADDER))
    parser.add_argument("--only", choices=("accuracy", "coupling"), help="print one of the two tables")
    args = parser.parse_args()
    if args.only != "coupling":
        print_accuracy(args.games, args.instances)
    if args.only != "accuracy":
        print_share_by_coupling(args.instances[0])


if __name__ == "__main__":
    main()
