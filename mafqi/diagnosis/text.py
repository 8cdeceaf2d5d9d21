"""A diagnosis as text."""

import textwrap
from typing import Any

QUANTITIES = {"reward": "reward", "transition": "kernel"}  # from the result's key to the displayed name
VERDICTS = {True: "yes", False: "no", None: "inconclusive"}
_LINE_WIDTH = 100
_MAX_PAIRS = 6


def format_diagnosis(result: dict[str, Any]) -> str:
    heading = (
        "Next:"
        if result["env"]
        else "Next, with ENV as the env that produced the log, or that the factory makes:"
    )
    paragraphs = [
        _format_verdict(result),
        _format_additivity(result),
        _format_trials(result),
        [heading, f"  {result['command']}"],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _format_verdict(result: dict[str, Any]) -> list[str]:
    predicates = {True: "is additive", False: "is not additive", None: "could not be determined"}
    reasons = " and ".join(
        f"the {quantity} {predicates[result[f'{key}_additive']]}" for key, quantity in QUANTITIES.items()
    )
    mixer, doubt = result["recommended"], result["recommendation_doubt"]
    if doubt:
        advice = f"inconclusive, because {doubt}. Start with {mixer}, or try more --steps or data."
    elif mixer == "none":
        advice = (
            "none. Local observations are not enough: agents with all observations beat every mixer. "
            "Extend each agent's observation if you can; the command below trains on the current ones."
        )
    elif result["pilots"]:
        advice = f"{mixer}, the simplest mixer within {result['margin']:.0%} of the best."
    else:
        advice = f"{mixer}."
    return _wrap_paragraphs(
        f"Decomposable: {VERDICTS[result['decomposable']]}; {reasons}.", f"Recommended: {advice}"
    )


def _format_additivity(result: dict[str, Any]) -> list[str]:
    rows, notes = [["", "additive", "data", "interaction", "95% interval", "unexplained"]], []
    for key, quantity in QUANTITIES.items():
        label = [quantity, VERDICTS[result[f"{key}_additive"]]]
        for part in result[key]["parts"]:
            interval = "" if part["share"] is None else f"{part['low']:.1%} to {part['high']:.1%}"
            rows.append(
                [
                    *label,
                    part["data"],
                    format_percent(part["share"]),
                    interval,
                    format_percent(part["unexplained"]),
                ]
            )
            if part["note"]:
                notes.append(f"The {quantity}, on {part['data']}: {part['note']}.")
            label = ["", ""]
        if pairs := [pair for pair in result[key]["pairs"] if pair["share"] >= 0.02][:_MAX_PAIRS]:
            pair_labels = (
                f"{' & '.join(result['agents'][i] for i in p['agents'])} {p['share']:.0%}" for p in pairs
            )
            notes.append(f"Pairs in the {quantity}'s interaction: {', '.join(pair_labels)}.")
    if all(row[-1] == "-" for row in rows[1:]):
        rows = [row[:-1] for row in rows]
    if None in (result["reward_additive"], result["transition_additive"]):
        notes.append("More data may resolve it, or play around a trained policy: --steps N, --policy DIR.")
    legend = (
        "Interaction is the share of the explainable variance that no sum over the agents explains; "
        f"up to {result['tolerance']:.0%} counts as additive."
    )
    return [*_format_table(rows), *_wrap_paragraphs(f"{legend} {result['covers']}", *notes)]


def _format_trials(result: dict[str, Any]) -> list[str]:
    rows = [["trial run", "discounted return", "shortfall", ""]]
    for trial in result["pilots"]:
        shortfall = format_percent(trial["shortfall"])
        if trial["shortfall_ci95"] and trial["name"] != "random":
            shortfall += f" +- {trial['shortfall_ci95']:.1%}"
        value = trial["discounted_return"]
        rows.append([trial["name"], f"{value:.4g}", shortfall, "diverged" * trial["diverged"]])
    legend = "The shortfall is 0% for the best trial run and 100% for random play."
    return (
        [*_format_table(rows), *_wrap_paragraphs(f"{legend} {result['pilot_basis']}")]
        if result["pilots"]
        else []
    )


def format_percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _format_table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _wrap_paragraphs(*paragraphs: str) -> list[str]:
    return [
        textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
        for text in paragraphs
    ]
