"""What Algorithm 1 learns with default settings, on seeds and instances that were not used for tuning.

python benchmarks/algorithm_1.py
"""

from itertools import islice
from statistics import median

import numpy as np

import mafqi
from mafqi import theory
from mafqi.agents.policy import Policy
from mafqi.envs.render import list_cells
from mafqi.training.session import Session

SEEDS = range(100, 105)


def compute_table_error(policy: Policy) -> float:
    cells = list_cells(policy.game)
    exact = next(
        islice(theory.projected_iteration(policy.game), 2, None)
    )  # converged: episodes have two steps
    return float(np.abs(policy.q_total(*cells) - exact(*cells)).max())


METRICS = {
    "largest error against the additive table": compute_table_error,
    "return": lambda policy: mafqi.score(policy.game, policy.batched()).return_mean,
    "normalized regret": lambda policy: mafqi.score(policy.game, policy.batched()).normalized_regret,
}


def print_row(metric: str, env: str, **settings: object) -> None:
    values = []
    for seed in SEEDS:
        session = Session(
            mafqi.Config(env, data="uniform", seed=seed, env_args={"instance": seed}, **settings)
        )
        for _ in session:
            pass
        values.append(METRICS[metric](session.policy))
    flags = " ".join(f"--{name} {value}" for name, value in {"env": env, **settings}.items())
    print(
        f"| `{flags}` | {metric} | {median(values):.2g} | {min(values):.2g} to {max(values):.2g} |",
        flush=True,
    )


if __name__ == "__main__":
    for env in ("two-step-v0", "matrix-v0"):
        print_row("largest error against the additive table", env)
    print_row("return", "two-step-v0", algo="qmix")
    for network in ("sparse", "two-layer"):
        print_row("normalized regret", "decomp-v0", network=network)
        print_row("normalized regret", "nondecomp-v0", network=network, gamma=0.1)
