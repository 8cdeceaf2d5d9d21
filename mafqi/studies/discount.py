"""Convergence against gamma where the game is not decomposable: the proven range and the true thresholds."""

import numpy as np
from matplotlib.axes import Axes

from mafqi import make_game
from mafqi.envs.games.unstable import Unstable
from mafqi.studies.table import LABELS, Report, Row, Table, format_interval, make_log_axes
from mafqi.studies.trials import exact_errors, learner, q_errors

SEED_COUNT = 5
_GAMES = ("unstable-v0", "nondecomp-v0", "two-state-v0")
_METHODS = {"exact": "exact projection", "uniform": "networks, uniform data", "replay": "networks, replay"}
_MIN_CHANGE = 1e-6  # a smaller change is dominated by rounding, and gives no rate
_RATE_STEPS = 4


def list_trials(quick: bool) -> list[Row]:
    gammas = (0.3, 0.9) if quick else (0.15, 0.35, 0.55, 0.65, 0.75, 0.85, 0.95)
    sizes = (
        {"iterations": 20, "n": 100, "updates": 1} if quick else {"iterations": 80, "n": 2000, "updates": 30}
    )
    return [{"env": env, "gamma": gamma, **sizes} for env in _GAMES for gamma in gammas]


def run_trial(seed: int, env: str, gamma: float, iterations: int, n: int, updates: int) -> list[Row]:
    game, keys = make_game(env, gamma=gamma, instance=seed), {"game": env, "gamma": gamma, "seed": seed}
    steps = exact_errors(game, iterations, seed)
    changes = [step["move"] for step in steps if step["move"] > _MIN_CHANGE]
    rate = (changes[-1] / changes[-1 - _RATE_STEPS]) ** (1 / _RATE_STEPS)
    rows: list[Row] = [keys | {"method": "exact", "rate": rate} | steps[-1]]
    for data in ("uniform", "replay"):
        session = learner(env, seed, gamma, iterations, n, updates, data=data, td_lambda=0, double_q=False)
        for _ in session:
            pass
        rows.append(keys | {"method": data, "k": iterations} | q_errors(game, session.policy.q_total))
    return rows


def make_report(table: Table) -> Report:
    figure, axes = make_log_axes(2, 3)
    findings = []
    for (env, game_rows), error_ax, rate_ax in zip(table.group_by("game"), axes[:3], axes[3:], strict=True):
        game, exact = make_game(env), game_rows.select_rows(method="exact")
        factor = game.rho if isinstance(game, Unstable) else 1.25 if env == "two-state-v0" else None
        proven_limit = 1 / (2 * game.n_agents - 1)
        exact.plot(rate_ax, "gamma", "rate", marker="o", label="measured")
        _draw_thresholds(error_ax, rate_ax, np.unique(game_rows.get_column("gamma")), proven_limit, factor)
        error_ax.set(title=env)
        ratios = [
            np.mean(rows.get_column("rate") / rows.get_column("gamma")) for _, rows in exact.group_by("seed")
        ]
        findings.append(
            f"{env}: 1/(2N-1) = {proven_limit:.2f}. "
            f"Exact iteration has rate {format_interval(ratios, '.3f')} x gamma."
        )
        if factor:
            deviation = np.abs(exact.get_column("rate") / (factor * exact.get_column("gamma")) - 1).max()
            findings.append(f"  The formula is {factor:.3f}, and the largest deviation is {deviation:.1%}.")
        for method, rows in game_rows.group_by("method"):
            rows.plot(error_ax, "gamma", "q_rmse", marker="o", label=_METHODS[method])
            summary = ", ".join(
                f"{gamma}: {gamma_rows.compute_geomean('q_rmse'):.2g}"
                for gamma, gamma_rows in rows.group_by("gamma")
            )
            findings.append(f"  q_rmse by gamma, {_METHODS[method]}: {summary}")
        error_ax.set_ylim(1e-4, 1e5)
    axes[0].set_ylabel(LABELS["q_rmse"])
    axes[3].set_ylabel("factor per step of exact iteration")
    axes[1].legend(fontsize=9)
    axes[3].legend(fontsize=9)
    return figure, findings


def _draw_thresholds(
    error_ax: Axes, rate_ax: Axes, gammas: np.ndarray, proven_limit: float, factor: float | None
) -> None:
    rate_ax.axhline(1, color="black", lw=0.8)
    rate_ax.set(yscale="linear", xlabel=r"$\gamma$", ylim=(0, 1.7))
    if factor:
        rate_ax.plot(gammas, factor * gammas, "--", color="black", lw=1, label="formula")
    for ax in (error_ax, rate_ax):
        ax.axvspan(0, proven_limit, color="0.9", zorder=0, label=r"$\gamma < 1/(2N-1)$")
        ax.set_xlim(0, 1)
        if factor:
            ax.axvline(1 / factor, color="C3", linestyle=":", label="true threshold")
