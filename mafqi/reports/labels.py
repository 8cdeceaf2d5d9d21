"""Row and column labels. Two runs get the same pair only if they differ in nothing but the seed."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from mafqi.config import usercode
from mafqi.config.parsing import compute_digest, parse_value
from mafqi.config.settings import REFERENCE_FIELDS
from mafqi.envs import GAMES, get_parameters
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.reports.results import ENV_ARGS, LEARNER, Result
from mafqi.sweeps.jobs import INSTANCE

ALGORITHM_ORDER = ("iql", "vdn", "qmix", "qplex", "ow-qmix", "qtran", "qfix", "pqn", "hysteretic-qplex")
# These change what a score means, so runs that differ in one never share a row. In a game, only gamma does.
_TASK_SETTINGS = ("team_reward", "episode_limit", "team", "others")
_SHARED_SETTINGS = ("steps", "gamma")  # other libraries' learners have only these of mafqi's
_MAX_VALUE_LENGTH = 60


def group_results[K: Hashable](
    results: Iterable[Result], key: Callable[[Result], K]
) -> dict[K, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def assign_labels(results: list[Result]) -> None:
    """Set `row` and `column` of the results of one scorecard, and sort them into its default order."""
    _format_settings(results)
    for env_results in group_results(results, lambda result: result.texts["env"]).values():
        _assign_rows(env_results)
    candidates = list(dict.fromkeys(name for result in results for name in result.texts))
    rows = list(group_results(results, lambda result: result.row).values())
    in_column = [name for name in candidates if any(_is_set_differently(name, row) for row in rows)]
    # A derived setting follows from the others. It differs between their runs only if a default has changed.
    groups = group_results(results, lambda r: (r.row, _build_label(r, "algo", in_column))).values()
    cells = [group for group in groups if not _derives_per_instance(group)]
    in_column += [
        name for name in candidates if name not in in_column and any(_differs(name, c) for c in cells)
    ]
    in_row = [name for name in candidates if name not in in_column and _is_set_differently(name, results)]
    in_row = [name for name in in_row if not name.startswith(LEARNER)]  # the page has a table of these
    for row in rows:
        given = [name for name in in_row if any(_is_given(name, result) for result in row)]
        suffix = format_pairs(
            max(row, key=lambda result: (result.has_all_settings, not result.is_external)), given
        )
        for result in row:
            result.row, result.column = result.row + suffix, _build_label(result, "algo", in_column)
    results.sort(key=lambda r: (_get_sort_key(r, "env", r.row, GAMES), get_column_key(r), r.seed))


def list_differing_defaults(results: list[Result]) -> list[str]:
    """The derived settings that differ between the results of one row, and that the labels omit."""
    names = dict.fromkeys(name for result in results for name in result.texts if name != "algo")
    return [
        n
        for n in names
        if _differs(n, results) and not any(f" {_shorten_name(n)}=" in r.column for r in results)
    ]


def format_learner_settings(result: Result) -> str:
    """Every setting of another library's learner, in full."""
    pairs = {name.removeprefix(LEARNER): v for name, v in result.settings.items() if name.startswith(LEARNER)}
    return " ".join(f"{name}={_format_value(value, sys.maxsize)}" for name, value in pairs.items())


def check_user_labels(results: list[Result], labels: Mapping[str, str], order: Sequence[str]) -> None:
    for generated in ({result.row for result in results}, {result.column for result in results}):
        if len({labels.get(label, label) for label in generated}) < len(generated):
            raise InputError("--label gives two rows or two columns the same name. Choose distinct names.")
    known = sorted({label for result in results for label in (result.row, result.column)})
    for label in [*labels, *(label for label in order if label not in labels.values())]:
        if label not in known:
            raise make_unknown_error("row or column", label, known)


def get_column_key(result: Result) -> tuple[Any, ...]:
    return result.is_external, *_get_sort_key(result, "algo", result.column, ALGORITHM_ORDER)


def get_rank(name: str, order: Iterable[str]) -> int:
    return [*order, name].index(name)


def _get_sort_key(result: Result, head: str, label: str, order: Iterable[str]) -> tuple[Any, ...]:
    """Known names come first, and numbers sort by value."""
    values = [
        (name, value, "") if isinstance(value, int | float) else (name, 0, str(value))
        for name, value in result.settings.items()
        if f" {_shorten_name(name)}=" in label
    ]
    return get_rank(result.settings[head], order), result.settings[head], values, label


def _format_settings(results: list[Result]) -> None:
    for result in results:
        result.texts = {name: _format_value(v) for name, v in result.settings.items() if name != "seed"}
    for name in {*REFERENCE_FIELDS, *(name for result in results for name in result.digests)}:
        _disambiguate_references(name, [r for r in results if name in r.texts])
    own_names = {result.texts["algo"] for result in results if not result.is_external}
    for result in results:
        if result.is_external and result.texts["algo"] in own_names:
            result.texts["algo"] += " (external)"


def _unify_game_parameters(results: list[Result]) -> None:
    """In the results of one suite game, give equal parameters one text. An omitted one has its default."""
    game_class = GAMES.get(results[0].settings["env"])
    defaults = get_parameters(game_class) if game_class else {}
    for parameter in defaults.keys() - {"gamma"}:  # gamma is a setting
        name = ENV_ARGS + parameter
        groups = group_results(results, partial(_get_comparable_value, name, defaults[parameter]))
        for equal in groups.values():
            if source := next((result for result in equal if name in result.texts), None):
                for result in equal:
                    result.settings[name], result.texts[name] = source.settings[name], source.texts[name]


def _get_comparable_value(name: str, default: Any, result: Result) -> str:
    """JSON in which 2.0 is written as 2, at any depth."""
    return re.sub(r"\.0\b", "", json.dumps(result.settings.get(name, default)))


def _disambiguate_references(name: str, results: list[Result]) -> None:
    """Shorten the texts of the setting `name` where that is unambiguous, and add a digest to each version."""
    for short_name, group in group_results(results, lambda result: _shorten_reference(name, result)).items():
        references = group_results(group, lambda result: result.texts[name])
        for reference, same_reference in references.items():
            digests = {r.digests.get(name) for r in same_reference if name in r.digests or r.history}
            for result in same_reference:
                suffix = (
                    f" @{result.digests[name][:6]}" if len(digests) > 1 and name in result.digests else ""
                )
                result.texts[name] = (short_name if len(references) == 1 else reference) + suffix


def _shorten_reference(name: str, result: Result) -> str:
    reference = result.settings[name] if name in REFERENCE_FIELDS else ""
    keeps_module = name == "env" and usercode.is_user_code(reference)  # most factories are called make_env
    short_name = usercode.get_short_name(reference) if ":" in reference and not keeps_module else ""
    return short_name or result.texts[name]


def _format_value(value: Any, max_length: int = _MAX_VALUE_LENGTH) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, str) and parse_value(value) == value:  # a string such as "1" keeps its quotes
        text = value
    elif isinstance(value, dict) and list(value) == ["python"]:  # how a config stores None and tuples
        text = str(value["python"])
    return text if len(text) <= max_length else f"{text[:20]}…@{compute_digest(value)[:6]}"


def _assign_rows(results: list[Result]) -> None:
    """Label the results of one env, and remove the settings that the label covers from `texts`."""
    _unify_game_parameters(results)
    is_paired = len({result.seed for result in results}) > 1 and all(r.instance == r.seed for r in results)
    per_seed = [is_paired or (r.instance_per_seed and r.settings.get(INSTANCE) == r.seed) for r in results]
    task_settings = ("gamma",) if results[0].is_game else _TASK_SETTINGS
    differing = [name for name in task_settings if _differs(name, results)]
    for result, has_own_instance in zip(results, per_seed, strict=True):
        if has_own_instance:
            result.texts[INSTANCE] = "seed"
        env_args = sorted(name for name in result.texts if name.startswith(ENV_ARGS))
        names = [name for name in env_args if name != INSTANCE or not all(per_seed)] + differing
        result.row = _build_label(result, "env", names)
        for name in ["env", *env_args, *differing]:
            result.texts.pop(name, None)


def _differs(name: str, results: list[Result]) -> bool:
    """A run that has not started has no derived settings yet, and any value matches those."""
    known = [result for result in results if result.has_all_settings or name in result.texts]
    # Any other setting is compared only among mafqi's runs, or among those of one external learner.
    is_shared = name in _SHARED_SETTINGS
    groups = group_results(known, lambda r: r.settings["algo"] if r.is_external and not is_shared else None)
    return any(len({result.texts.get(name) for result in group}) > 1 for group in groups.values())


def _derives_per_instance(results: list[Result]) -> bool:
    """Whether one version measured the defaults on a different instance of an outside env for each run."""
    instances = {repr(result.settings[INSTANCE]) for result in results if INSTANCE in result.settings}
    versions = {result.version for result in results} - {None}
    return not results[0].is_game and len(instances) == len(results) and len(versions) == 1


def _is_given(name: str, result: Result) -> bool:
    return name in result.texts and name not in result.derived_settings


def _is_set_differently(name: str, results: list[Result]) -> bool:
    return name != "algo" and any(_is_given(name, result) for result in results) and _differs(name, results)


def _build_label(result: Result, head: str, names: list[str]) -> str:
    return result.texts[head] + format_pairs(result, [name for name in names if name != head])


def _shorten_name(name: str) -> str:
    return name.removeprefix(ENV_ARGS if name.startswith(ENV_ARGS) else LEARNER)


def format_pairs(result: Result, names: list[str]) -> str:
    return "".join(f" {_shorten_name(name)}={result.texts[name]}" for name in names if name in result.texts)
