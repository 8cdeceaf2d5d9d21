"""A diagnosis as one figure. It needs no display."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mafqi.diagnosis.text import QUANTITIES, VERDICTS

_COLORS = {"reward": "#0072b2", "transition": "#d55e00"}
_MAX_PAIRS = 8


def draw_diagnosis(result: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for ax, draw_panel in zip(figure.subplots(1, 3), (_draw_shares, _draw_pairs, _draw_trials), strict=True):
        draw_panel(ax, result)
        ax.invert_yaxis()
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.spines[["top", "right"]].set_visible(False)
    doubt = " (inconclusive)" if result["recommendation_doubt"] else ""
    verdict = (
        f"Decomposable: {VERDICTS[result['decomposable']]}. Recommended: {result['recommended']}{doubt}."
    )
    figure.suptitle(f"{result['env']}    {verdict}" if result["env"] else verdict, parse_math=False)
    return figure


def _draw_shares(ax: Axes, result: dict[str, Any]) -> None:
    parts = [(key, part) for key in QUANTITIES for part in result[key]["parts"]]
    for row, (key, part) in enumerate(parts):
        if part["share"] is None:
            ax.text(0.5, row, "inconclusive", transform=ax.get_yaxis_transform(), ha="center", va="center")
        else:
            ax.plot([part["low"], part["high"]], [row, row], color=_COLORS[key])
            ax.plot(part["share"], row, "o", color=_COLORS[key], clip_on=False)
    ax.set_yticks(range(len(parts)), [f"{QUANTITIES[key]}, {part['data']}" for key, part in parts])
    ax.axvline(result["tolerance"], color="grey", linestyle="--")
    ax.set(xlim=(0, max(ax.get_xlim()[1], 0.05)), ylim=(-0.5, len(parts) - 0.5))
    ax.set(title="Interaction", xlabel="of explainable variance (dashed: tolerance)")


def _draw_pairs(ax: Axes, result: dict[str, Any]) -> None:
    pair_shares = {
        key: {tuple(pair["agents"]): pair["share"] for pair in result[key]["pairs"]} for key in QUANTITIES
    }
    all_pairs = sorted({pair for shares in pair_shares.values() for pair in shares})
    top_pairs = sorted(
        all_pairs, key=lambda pair: -max(shares.get(pair, 0) for shares in pair_shares.values())
    )[:_MAX_PAIRS]
    rows = np.arange(len(top_pairs))
    for offset, (key, quantity) in zip((-0.2, 0.2), QUANTITIES.items(), strict=True):
        if pair_shares[key]:
            widths = [pair_shares[key].get(pair, 0) for pair in top_pairs]
            ax.barh(
                rows + offset * all(pair_shares.values()), widths, 0.4, color=_COLORS[key], label=quantity
            )
    ax.set_yticks(
        rows, [" & ".join(result["agents"][i] for i in pair) for pair in top_pairs], parse_math=False
    )
    ax.set(title="Pairs that interact", xlabel="of the interaction between pairs", xlim=(0, 1))
    if top_pairs:
        ax.legend(loc="lower right")
    else:
        ax.text(0.5, 0.5, "none found", transform=ax.transAxes, ha="center")


def _draw_trials(ax: Axes, result: dict[str, Any]) -> None:
    trials = [trial for trial in result["pilots"][1:] if trial["shortfall"] is not None]  # 0 is random play
    for row, trial in enumerate(trials):
        ax.errorbar(trial["shortfall"], row, xerr=trial["shortfall_ci95"], fmt="o", color="black")
    ax.set_yticks(range(len(trials)), [p["name"] + " (diverged)" * p["diverged"] for p in trials])
    ax.set(title="Trial runs", xlabel="shortfall (dashed: margin)")
    if trials:
        ax.axvline(result["margin"], color="grey", linestyle="--")
    else:
        ax.text(0.5, 0.5, "none beat random play", transform=ax.transAxes, ha="center")
