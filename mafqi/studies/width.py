"""Error against the width M and the sample size n of two-layer networks on nondecomp-v0: Theorem 5.1."""

from mafqi import make_game
from mafqi.studies.table import LABELS, Report, Row, Table, make_log_axes
from mafqi.studies.trials import final_errors, learner

SEED_COUNT = 4
_GAME = "nondecomp-v0"
_GAMMA = 0.02  # the theorem's B is positive only below 1 / (4 N^2) = 0.028
_EXPONENTS = {"width": -1 / 4, "n": -1 / 8}  # of (1/M + 1/sqrt n)^(1/(d+2)), with d = 2


def list_trials(quick: bool) -> list[Row]:
    widths, sizes = ((2, 64), (16, 1024)) if quick else ((4, 16, 64, 256), (16, 64, 256, 1024, 4096))
    schedule = {"iterations": 3, "updates": 40} if quick else {"iterations": 10, "updates": 600}
    return [{"width": width, "n": sizes[-1], **schedule} for width in widths[:-1]] + [
        {"width": widths[-1], "n": n, **schedule} for n in sizes
    ]


def run_trial(seed: int, width: int, **sizes: int) -> list[Row]:
    game = make_game(_GAME, gamma=_GAMMA, instance=seed)
    limit = 8 * game.n_agents * game.reward_bound / (1 - 4 * game.n_agents**2 * _GAMMA)  # B, with c_2 = 1
    session = learner(
        _GAME, seed, _GAMMA, network="two-layer", hidden_sizes=(width,), path_norm=limit, **sizes
    )
    return [{"width": width, **sizes, "seed": seed, "path_norm_limit": limit, **final_errors(session)}]


def make_report(table: Table) -> Report:
    figure, axes = make_log_axes(1, 2)
    findings = []
    for ax, (varied, fixed) in zip(axes, (("width", "n"), ("n", "width")), strict=True):
        largest, exponent = table.get_column(fixed).max(), _EXPONENTS[varied]
        rows, slopes = table.select_rows(**{fixed: largest}), []
        for i, error in enumerate(("q_max_error", "policy_max_loss")):
            rows.plot(ax, varied, error, color=f"C{i}", marker="o", label=LABELS[error])
            rows.plot_power_law(ax, varied, error, exponent, color=f"C{i}")
            slopes.append(f"{error} {rows.fit_exponent(varied, error)}")
        ax.set(xlabel=varied, title=f"{fixed} = {largest}; dashed: the slope of Theorem 5.1")
        findings.append(f"Against {varied}: Theorem 5.1 allows a slope of {exponent}; {', '.join(slopes)}.")
    axes[0].legend()
    norm_ratio = (table.get_column("path_norm") / table.get_column("path_norm_limit")).max()
    return figure, [*findings, f"The path norm reached at most {norm_ratio:.0%} of the theorem's B."]
