"""Every run under a directory, including those that failed, have not started or cannot be read."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mafqi.config import Config, usercode
from mafqi.config.parsing import compute_digest
from mafqi.envs import GAMES, Structure
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array
from mafqi.runs.directory import CHECKPOINT, HISTORY, INFO, Evaluation, Run
from mafqi.runs.external import ExternalRun
from mafqi.sweeps.jobs import COMPLETE_STATUSES, INSTANCE, RECORD_SUFFIX, Record, add_suffix
from mafqi.sweeps.plan import flatten_config

ENV_ARGS = "env_args."
LEARNER = "learner."  # the prefix of the settings of another library's learner
_STEP_TOLERANCE = 0.05  # a learner that collects whole rollouts or episodes passes its budget slightly
_NO_ENV_MESSAGE = "Trained from a log with no env, so there is no return to compare. Train with --env."
_STATUS_DESCRIPTIONS = {
    "running": "Still running, or killed.",
    "interrupted": "Stopped before its end.",
    "stopped": "Stopped by its callback.",
    "diverged": "The values grew beyond what the rewards allow.",
}


@dataclass
class Result:
    name: str  # the run directory, relative to the report's
    status: str  # finished, diverged, failed, unfinished, unreadable, skipped or duplicate
    error: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # as from `flatten_config`; empty if unreadable
    digests: dict[str, str] = field(default_factory=dict)  # for each setting, of the code or data behind it
    instance_per_seed: bool = False
    has_all_settings: bool = False  # a run that has not started has only the given ones
    derived_settings: set[str] = field(default_factory=set)
    version: str | None = None  # of mafqi
    structure: Structure | None = None
    steps: int = 0
    history: list[Evaluation] = field(default_factory=list)
    is_external: bool = False  # another library's learner, from a ScoreWriter
    game_digest: str | None = None  # of the game as a Python object
    # Set by `build_scorecards`:
    is_game: bool = False
    texts: dict[str, str] = field(default_factory=dict)  # the settings, as a label would show them
    row: str = ""
    column: str = ""

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @property
    def instance(self) -> Any:
        return self.settings.get(INSTANCE, 0)

    @property
    def is_complete(self) -> bool:
        return self.status in COMPLETE_STATUSES and bool(self.history)

    def get_score(self, metric: str) -> float | None:
        """The value at the last evaluation of a complete run."""
        value = self.history[-1].get(metric, math.nan) if self.is_complete else math.nan
        return value if math.isfinite(value) else None

    def get_curve(self, x_column: str, metric: str) -> Array:
        """The finite points, with shape (2, evaluation)."""
        points = np.array([(row.get(x_column, math.nan), row.get(metric, math.nan)) for row in self.history])
        return np.transpose(points[np.isfinite(points).all(axis=1)])


def load_results(directory: Path) -> list[Result]:
    if not directory.is_dir():
        raise InputError(f"There is no directory {directory}. Give the one that sweep or train wrote.")
    results: dict[Path, Result] = {}
    for path in _find_runs(directory):
        name = path.relative_to(directory).as_posix() if path != directory else directory.resolve().name
        try:
            results[path] = _load_result(path, sanitize_text(name))
        except InputError as error:
            results[path] = Result(sanitize_text(name), "unreadable", sanitize_text(str(error)))
    if not results:
        raise InputError(
            f"There are no runs under {directory}. Give the directory that sweep or train wrote."
        )
    if all(result.status == "skipped" for result in results.values()):
        raise InputError(f"No run under {directory} can be reported. {_NO_ENV_MESSAGE}")
    own = {path: result for path, result in results.items() if not result.is_external}
    started = {path.parent: result for path, result in own.items() if result.has_all_settings}
    for path, result in own.items():
        if result.settings and not result.has_all_settings and path.parent in started:
            _copy_settings(started[path.parent], result)
    for result in results.values():
        if ":" not in (game_id := result.settings.get("env", ":").removeprefix("mafqi:")):
            result.settings["env"] = game_id
    _name_game_objects(list(results.values()))
    _assign_budgets(list(results.values()))
    games = {r.settings["env"] for r in results.values() if any("normalized_regret" in e for e in r.history)}
    for result in results.values():
        is_undecided = not result.history and result.settings.get("env") in (*GAMES, *games)
        has_regret = any("normalized_regret" in row for row in result.history)
        result.is_game = result.is_external or is_undecided or has_regret
    return list(results.values())


def sanitize_text(text: str) -> str:
    """A file name may contain bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()


def _find_runs(directory: Path) -> Iterator[Path]:
    visited: set[str] = set()
    for parent, children, files in os.walk(directory, followlinks=True):
        children.sort()
        if (real_path := os.path.realpath(parent)) in visited:
            children.clear()
            continue
        visited.add(real_path)
        planned = sorted(name.removesuffix(RECORD_SUFFIX) for name in files if name.endswith(RECORD_SUFFIX))
        children[:] = [child for child in children if child not in planned]
        yield from (Path(parent, name) for name in planned)
        if INFO in files or CHECKPOINT in files:
            yield Path(parent)


def _load_result(path: Path, name: str) -> Result:
    record_path = add_suffix(path.absolute(), RECORD_SUFFIX)
    record = Record.read(record_path) if record_path.exists() else None
    error = (record and record.error) or ""
    if record and not (path / INFO).exists():
        settings = (
            record.settings
            | {"seed": record.seed}
            | ({INSTANCE: record.seed} if record.instance_per_seed else {})
        )
        status, digests = "failed" if error else "unfinished", _group_digests(record.fingerprint)
        return Result(name, status, error or "Not started.", settings, digests, record.instance_per_seed)
    run = ExternalRun.find(path) or Run.open(path)
    if isinstance(run, Run) and not run.config.env:
        return Result(name, "skipped", _NO_ENV_MESSAGE)
    info, history = run.info, run.history()
    if info.status == "finished" and not (history and history[-1].get("step") == info.steps):
        raise InputError(f"{path / HISTORY} lacks the last evaluation. Restore it from a backup.")
    if info.status in COMPLETE_STATUSES:
        status, error = info.status, ""
    else:
        status = "failed" if error or info.status == "failed" else "unfinished"
    error = error or info.error or _STATUS_DESCRIPTIONS.get(info.status, "")
    digests = _group_digests((record.fingerprint if record else {}) | info.fingerprint)
    result = Result(
        name, status, error, {}, digests, structure=info.structure, steps=info.steps, history=history
    )
    if isinstance(run, ExternalRun):
        result.settings = _flatten_external_settings(run)
        result.is_external, result.game_digest = True, run.info.game_digest
        result.has_all_settings = result.is_complete  # until then, its number of steps is unknown
        return result
    result.settings = flatten_config(run.config)
    result.settings |= {setting: "python" for setting in digests if setting not in result.settings}  # sigma
    derived = run.derived_settings
    result.derived_settings = {key for key in result.settings if key.partition(".")[0] in derived}
    result.instance_per_seed, result.has_all_settings = bool(record and record.instance_per_seed), True
    result.version, result.game_digest = info.versions.get("mafqi"), info.fingerprint.get("env object")
    return result


def _flatten_external_settings(run: ExternalRun) -> dict[str, Any]:
    info = run.info
    env = flatten_config(Config(info.env))["env"]
    return (
        {"env": env, "algo": info.algo, "seed": info.seed, "gamma": info.gamma}
        | {ENV_ARGS + name: value for name, value in info.env_args.items()}
        | {LEARNER + name: value for name, value in info.settings.items()}
    )


def _name_game_objects(results: list[Result]) -> None:
    """A run that was trained on a game object takes the id and parameters that a ScoreWriter found for it."""
    named = {result.game_digest: result for result in results if result.is_external}
    for result in results:
        if (source := named.get(result.game_digest)) and usercode.is_python_object(result.settings["env"]):
            result.settings |= {name: v for name, v in source.settings.items() if name.startswith("env")}
            result.digests = {name: d for name, d in result.digests.items() if name != "env"} | source.digests


def _assign_budgets(results: list[Result]) -> None:
    """Set `steps` of each external run: another run's budget near its last step, or else that step."""
    budgets = {result.settings["steps"] for result in results if "steps" in result.settings}
    for result in sorted((r for r in results if r.is_external and r.is_complete), key=lambda r: r.steps):
        close = [budget for budget in budgets if abs(result.steps - budget) <= _STEP_TOLERANCE * budget]
        result.settings["steps"] = min(close, key=lambda b: abs(result.steps - b), default=result.steps)
        budgets.add(result.settings["steps"])


def _group_digests(fingerprint: dict[str, str]) -> dict[str, str]:
    """One digest per setting, over components such as `env`, `env module common` or `env_args.maps.0`."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for component, digest in fingerprint.items():
        groups[".".join(re.split(r"[ .]", component)[: 2 if "_args." in component else 1])][component] = (
            digest
        )
    return {setting: compute_digest(components) for setting, components in groups.items()}


def _copy_settings(sibling: Result, result: Result) -> None:
    """A run that has not started is listed in the cell of another seed of its sweep."""
    own = {"seed": result.seed} | ({INSTANCE: result.instance} if INSTANCE in sibling.settings else {})
    result.settings, result.has_all_settings = sibling.settings | own, True
    result.digests, result.derived_settings = sibling.digests, sibling.derived_settings
