"""Error against the number of iterations K: Theorem 4.1 and Lemmas 5.1 and 5.2, each with its bound."""

import numpy as np
from matplotlib.axes import Axes

from mafqi import make_game, theory
from mafqi.studies.table import LABELS, Report, Row, Table, format_interval, make_log_axes
from mafqi.studies.trials import exact_errors, iterates, learner, policy_losses, q_errors, reward_max

SEED_COUNT = 4
_ROLLOUT_KS = (1, 2, 3, 5, 8, 12, 20, 30)  # Q^pi needs rollouts, so it is measured at these K and the last
_SMALL_GAMMA = 0.19  # below 1 / (2N - 1), so that Lemma 5.2 applies with either eta


def list_trials(quick: bool) -> list[Row]:
    sizes = (
        {"iterations": 4, "n": 512, "updates": 20} if quick else {"iterations": 40, "n": 8192, "updates": 150}
    )
    decomposable = [{"gamma": gamma, **sizes} for gamma in ((0.5,) if quick else (0.5, 0.7, 0.9))]
    return [*decomposable, {"gamma": _SMALL_GAMMA, "env": "unstable-v0", "iterations": 14}]


def run_trial(
    seed: int, gamma: float, iterations: int, env: str = "decomp-v0", n: int = 0, updates: int = 0
) -> list[Row]:
    game = make_game(env, gamma=gamma, instance=seed)
    keys: Row = {"game": env, "gamma": gamma, "seed": seed}
    rows: list[Row] = [keys | {"method": "exact"} | row for row in exact_errors(game, iterations, seed)]
    if not n:
        for row in rows:  # epsilon is 0, and `reward_bound` is at least R_max: this overestimates the bound
            row["lemma_5_2_bound"] = 4 * gamma ** row["k"] / (1 - gamma) ** 2 * game.reward_bound
        return rows
    # A constant learning rate, so that the fitting error is the same at every K.
    session = learner(
        env, seed, gamma, iterations, n, updates, learning_rate=1e-3, final_learning_rate_fraction=1
    )
    max_error, r_max = 0.0, reward_max(game)
    for k, (before, after) in enumerate(iterates(session), 1):
        error = theory.one_step_error(game, before, after, seed=k)
        max_error = max(max_error, error)
        row = {**keys, "method": "networks", "k": k, "one_step_error": error, **q_errors(game, after.q_total)}
        if k in _ROLLOUT_KS or k == iterations:
            row |= policy_losses(game, after)
            # The concentration coefficient phi is at least 1, so this underestimates the bound.
            row["theorem_4_1_bound"] = (2 * gamma * max_error + 4 * gamma ** (k + 1) * r_max) / (
                1 - gamma
            ) ** 2
            row["lemma_5_1_bound"] = 2 * gamma / (1 - gamma) * row["q_max_error"]
        rows.append(row)
    return rows


def make_report(table: Table) -> Report:
    figure, (decay_ax, theorem_ax, lemma_ax, contraction_ax) = make_log_axes(2, 2)
    findings = []
    for i, (gamma, rows) in enumerate(table.select_rows(game="decomp-v0").group_by("gamma")):
        learned, exact, colour = (
            rows.select_rows(method="networks"),
            rows.select_rows(method="exact"),
            f"C{i}",
        )
        learned.plot(decay_ax, "k", "q_rmse", color=colour, label=rf"$\gamma$ = {gamma}")
        exact.plot(decay_ax, "k", "q_rmse", color=colour, linestyle=":")
        k, last = np.unique(exact.get_column("k")), learned.group_by("k")[-1][1]
        decay_ax.plot(
            k, exact.select_rows(k=1).compute_geomean("q_rmse") * gamma ** (k - 1.0), "--", color=colour, lw=1
        )
        findings.append(
            f"gamma {gamma}: exact iteration shrinks the error by {_format_rate(exact, 5, 15)} per step; "
            f"at K = {k[-1]} networks have error {last.compute_geomean('q_rmse'):.3f} "
            f"and epsilon {last.compute_geomean('one_step_error'):.3f}."
        )
        for ax, name, loss, bound in (
            (theorem_ax, "Theorem 4.1", "policy_mean_loss", "theorem_4_1_bound"),
            (lemma_ax, "Lemma 5.1", "policy_max_loss", "lemma_5_1_bound"),
        ):
            learned.plot(ax, "k", loss, color=colour)
            learned.plot(ax, "k", bound, color=colour, linestyle="--")
            ratios = np.exp(learned.get_log_column(bound) - learned.get_log_column(loss))
            findings.append(
                f"  {name}: the bound is {ratios.min():,.0f} to {ratios.max():,.0f} times the loss."
            )
            ax.set(title=f"{name}: loss, and its bound (dashed)", xlabel="K", ylabel=LABELS[loss])
    decay_ax.set(title=r"Networks, exact (dotted), $\gamma^K$ (dashed)", xlabel="K", ylabel=LABELS["q_rmse"])
    decay_ax.set_ylim(1e-2, 5)
    decay_ax.legend()
    return figure, [*findings, _report_lemma_5_2(contraction_ax, table.select_rows(game="unstable-v0"))]


def _report_lemma_5_2(ax: Axes, table: Table) -> str:
    table.plot(ax, "k", "q_max_error", color="C3", label="exact iteration")
    table.plot(ax, "k", "lemma_5_2_bound", color="black", linestyle="--", label="the bound as printed")
    ax.set(
        title=rf"Lemma 5.2 on unstable-v0, $\gamma$ = {_SMALL_GAMMA}",
        xlabel="K",
        ylabel=LABELS["q_max_error"],
    )
    ax.legend()
    violations = [
        k
        for k, rows in table.group_by("k")
        if (rows.get_log_column("q_max_error") > rows.get_log_column("lemma_5_2_bound")).all()
    ]
    verdict = (
        f"exceeds the printed bound in every seed from K = {violations[0]}"
        if violations
        else "satisfies the bound"
    )
    rate = _format_rate(table, 8, 12)
    return f"Lemma 5.2 at gamma {_SMALL_GAMMA}: the error shrinks by {rate} per step, and {verdict}."


def _format_rate(table: Table, start: int, stop: int) -> str:
    """Format the error's factor per iteration from K = `start` to `stop`, clipped to the run's length."""
    stop = min(stop, table.get_column("k").max())
    start = min(start, stop - 1)
    change = table.select_rows(k=stop).get_log_column("q_rmse") - table.select_rows(k=start).get_log_column(
        "q_rmse"
    )
    return format_interval(np.exp(change / (stop - start)), ".3f")
