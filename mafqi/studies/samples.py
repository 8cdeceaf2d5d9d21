"""Error against the sample size n, for d = 1, 2 and 4: the rate of Theorem 4.3, with sparse networks."""

from mafqi.studies.table import LABELS, Report, Row, Table, make_log_axes
from mafqi.studies.trials import final_errors, learner

SEED_COUNT = 4
_GAMMA = 0.8


def list_trials(quick: bool) -> list[Row]:
    if quick:
        return [{"d": 1, "n": n, "iterations": 3, "updates": 80} for n in (16, 2048)]
    return [{"d": d, "n": 2**p, "iterations": 40, "updates": 100} for d in (1, 2, 4) for p in (7, 9, 11, 13)]


def run_trial(seed: int, d: int, **sizes: int) -> list[Row]:
    session = learner("decomp-v0", seed, _GAMMA, network="sparse", env_args={"state_dim": d}, **sizes)
    return [{"d": d, **sizes, "seed": seed, **final_errors(session)}]


def make_report(table: Table) -> Report:
    figure, axes = make_log_axes(1, 3)
    findings = []
    for i, (d, rows) in enumerate(table.group_by("d")):
        exponent = -1 / (d + 2)  # -(1 - alpha) / 2, with alpha = d / (d + 2) for Lipschitz targets
        slopes = []
        for ax, error in zip(axes, ("policy_mean_loss", "q_rmse", "one_step_error"), strict=True):
            rows.plot(ax, "n", error, color=f"C{i}", marker="o", label=f"d = {d}")
            rows.plot_power_law(ax, "n", error, exponent, color=f"C{i}")
            ax.set(xlabel="n", title=LABELS[error])
            slopes.append(f"{error} {rows.fit_exponent('n', error)}")
        findings.append(f"d = {d}: Theorem 4.3 allows a slope of {exponent:.2f}; {', '.join(slopes)}.")
    axes[2].legend(title="dashed: $n^{-1/(d+2)}$", fontsize=9)
    return figure, findings
