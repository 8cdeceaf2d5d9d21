"""Error against the number of agents N, which Theorem 4.3 says grows at most about linearly."""

from mafqi.studies.table import LABELS, Report, Row, Table, make_log_axes
from mafqi.studies.trials import final_errors, learner

SEED_COUNT = 4
_GAMMA = 0.8
_ERRORS = ("policy_mean_loss", "q_rmse", "one_step_error")


def list_trials(quick: bool) -> list[Row]:
    sizes = (
        {"iterations": 4, "n": 512, "updates": 20} if quick else {"iterations": 40, "n": 8192, "updates": 100}
    )
    return [{"n_agents": count, **sizes} for count in ((2, 4) if quick else (2, 4, 8, 16))]


def run_trial(seed: int, n_agents: int, **sizes: int) -> list[Row]:
    session = learner("decomp-v0", seed, _GAMMA, network="sparse", env_args={"n_agents": n_agents}, **sizes)
    errors = final_errors(session)
    # The team's reward is a sum over agents, so it grows with N, but the theorem treats R_max as a constant.
    relative = {f"{name}_over_r_max": errors[name] / errors["r_max"] for name in _ERRORS}
    return [{"n_agents": n_agents, **sizes, "seed": seed, **errors, **relative}]


def make_report(table: Table) -> Report:
    figure, axes = make_log_axes(1, 3)
    findings = [
        f"R_max grows with slope {table.fit_exponent('n_agents', 'r_max')} in N. Linear growth is slope 1."
    ]
    for ax, error in zip(axes, _ERRORS, strict=True):
        relative = f"{error}_over_r_max"
        for colour, name, label in (("C0", error, "as measured"), ("C1", relative, r"divided by $R_{max}$")):
            table.plot(ax, "n_agents", name, color=colour, marker="o", label=label)
            table.plot_power_law(ax, "n_agents", name, 1, color=colour)
        ax.set(xlabel="N", title=LABELS[error])
        findings.append(
            f"{error}: slope {table.fit_exponent('n_agents', error)}, "
            f"or {table.fit_exponent('n_agents', relative)} when divided by R_max."
        )
    axes[2].legend(title="dashed: linear in N", loc="center right", fontsize=9)
    return figure, findings
