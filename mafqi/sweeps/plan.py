"""From envs, algorithms and a grid to cells. The runs of a cell differ only in their seed."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mafqi.config import Config, usercode
from mafqi.config.derivation import reset_stale_settings
from mafqi.config.env_source import open_env_source
from mafqi.config.parsing import encode_arguments, validate_setting
from mafqi.config.settings import ARGUMENT_FIELDS, RUNTIME_FIELDS
from mafqi.envs import GAMES, LADDER
from mafqi.envs.checks import format_briefly, validate_integer
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.runs.sources import Source, find_sources

MAX_RUNS = 100_000
_REPLACEMENTS = {"env": "envs", "algo": "algos", "seed": "seeds and first_seed", "run_dir": "out"}


@dataclass(frozen=True)
class Cell:
    name: str  # ENV/ALGO, each with its values from the grid
    config: Config
    given_settings: dict[str, Any]  # those of `flatten_config` that the user gave
    sources: dict[str, Source]
    instance_per_seed: bool

    @property
    def fingerprint(self) -> dict[str, str]:
        return {component: source.digest for component, source in self.sources.items()}


@dataclass(frozen=True)
class Plan:
    """The contents of a sweep's TOML file. Every other key of the file is one of the `settings`."""

    envs: Any = ()
    algos: Any = ("vdn",)
    seeds: int = 5
    first_seed: int = 0
    instance_per_seed: bool = False
    grid: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "Plan":
        plan_names = [name for name in cls.__annotations__ if name != "settings"]
        known = [*plan_names, *(name for name in Config().to_dict() if name not in _REPLACEMENTS)]
        # A config file for `train` is accepted unchanged.
        table = {f"{k}s" if k in ("env", "algo") and f"{k}s" not in table else k: v for k, v in table.items()}
        for name in table:
            if name in _REPLACEMENTS:
                raise InputError(f"A sweep has no setting {name!r}. Use {_REPLACEMENTS[name]}.")
            if name not in known:
                raise make_unknown_error("setting", name, known)
        settings = {name: value for name, value in table.items() if name not in plan_names}
        return cls(**{name: table[name] for name in plan_names if name in table}, settings=settings)

    def get_seeds(self) -> range:
        first = validate_integer("first_seed", validate_setting("first_seed", self.first_seed, int), 0, 2**62)
        return range(
            first, first + validate_integer("seeds", validate_setting("seeds", self.seeds, int), 1, MAX_RUNS)
        )

    def build_cells(self) -> list[Cell]:
        """Validates the plan as far as is possible without importing torch or the user's code."""
        if not isinstance(self.instance_per_seed, bool):
            raise InputError(
                f"instance_per_seed must be true or false, not {format_briefly(self.instance_per_seed)}."
            )
        envs = [env for name in _validate_names("envs", self.envs, "ladder") for env in _expand_env(name)]
        algos = _validate_names("algos", self.algos, "vdn qmix")
        base, axes = Config.of(self.settings), self._get_axes()
        run_count = math.prod(map(len, (envs, algos, self.get_seeds(), *axes.values())))
        if run_count > MAX_RUNS:
            raise InputError(f"This sweep has {run_count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
        cells: dict[str, Cell] = {}
        source_cache: dict[str, dict[str, Source]] = {}
        for env, algo, *values in itertools.product(envs, algos, *axes.values()):
            point = dict(zip(axes, values, strict=True))
            cell = self._build_cell(replace(base, env=env, algo=algo), point, source_cache)
            cells.setdefault(encode_value([cell.given_settings, cell.fingerprint]), cell)
        return list(cells.values())

    def _get_axes(self) -> dict[str, list[Any]]:
        axes: dict[str, list[Any]] = {}
        fixed, known = dict(_flatten_table("settings", self.settings)), asdict(Config())
        for name, values in _flatten_table("grid", self.grid):
            if name in _REPLACEMENTS or name in RUNTIME_FIELDS:
                remedy = (
                    f"Use {_REPLACEMENTS[name]}" if name in _REPLACEMENTS else "It does not affect results"
                )
                raise InputError(f"The grid cannot vary {name}. {remedy}.")
            if name not in known and name.partition(".")[0] not in ARGUMENT_FIELDS:
                forms = " or ".join(f"{group}.{name}" for group in reversed(ARGUMENT_FIELDS))
                raise InputError(
                    f"{make_unknown_error('setting in the grid:', name, known)} "
                    f"For an argument, write {forms}."
                )
            if not (isinstance(values, list | tuple | range) and values):
                raise InputError(f"The grid's {name} must be a list of values, not {format_briefly(values)}.")
            if name in fixed or name in axes:
                raise InputError(f"{name} is in the grid, and is given a second time. Keep one.")
            axes[name] = list(values)
        return axes

    def _build_cell(
        self, base: Config, point: dict[str, Any], source_cache: dict[str, dict[str, Source]]
    ) -> Cell:
        changes: dict[str, Any] = {group: dict(getattr(base, group)) for group in ARGUMENT_FIELDS}
        for name, value in point.items():
            group, _, key = name.partition(".")
            changes[group] = changes[group] | {key: value} if key else value
        config = replace(base, **changes, workers=base.workers or 0).resolve_paths()
        config = reset_stale_settings(config, point)
        # Whether the user's factory takes `instance` shows only in the worker.
        per_seed = self.instance_per_seed and (config.env in GAMES or usercode.is_user_code(config.env))
        if per_seed and "instance" in config.env_args:
            raise InputError("instance is set, and instance_per_seed would overwrite it. Keep one.")
        if config.env in GAMES:  # validates its parameters
            open_env_source(config.env, config.env_args, config.gamma)
        given_names = {"env", "algo", *ARGUMENT_FIELDS, *self.settings, *point}
        given = {k: v for k, v in flatten_config(config).items() if k.partition(".")[0] in given_names}
        key = repr([config.get_code_references(), config.get_paths(), [changes[g] for g in ARGUMENT_FIELDS]])
        if key not in source_cache:  # hashing a dataset is slow
            source_cache[key] = find_sources(config)
        return Cell(_name_cell(config, point), config, given, source_cache[key], per_seed)


def flatten_config(config: Config) -> dict[str, Any]:
    """The settings that affect results and are not None, as JSON values, with an argument as GROUP.NAME.

    A file is represented by its name alone, so that it may move. The fingerprint covers its contents.
    """
    settings = {name: v for name, v in asdict(config).items() if name not in RUNTIME_FIELDS and v is not None}
    settings |= {name: path.name for name, path in config.get_paths().items()}
    for name, reference in config.get_code_references().items():
        settings[name] = re.sub(r"^.*[/\\](?=[^/\\]*\.py:)", "", reference)
    for group in ARGUMENT_FIELDS:
        settings |= {f"{group}.{key}": value for key, value in encode_arguments(settings.pop(group)).items()}
    flat: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return flat


def encode_value(value: Any) -> str:
    """For comparing JSON values: unlike with ==, 1, 1.0 and true differ, and NaN equals NaN."""
    return json.dumps(value, sort_keys=True)


def _validate_names(setting: str, names: Any, example: str) -> list[str]:
    names = [names] if isinstance(names, str) else names
    if not (isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"A sweep needs its {setting} by name, such as --{setting} {example}.")
    return [name.strip() for name in names]


def _expand_env(name: str) -> tuple[str, ...]:
    name = name.removeprefix("mafqi:")
    if name.lower() == "ladder":
        return LADDER
    if ":" not in name and name not in GAMES:
        if "." in name or "/" in name:
            open_env_source(name, {})  # its error explains how to name a file or a registry id
        raise make_unknown_error("game", name, ["ladder", *GAMES])
    return (name,)


def _flatten_table(title: str, table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(table, dict):
        raise InputError(f"{title} must be a table of names and values, not {format_briefly(table)}.")
    for key, value in table.items():
        head, dot, rest = f"{prefix}{key}".partition(".")
        name = head.lower().replace("-", "_") + dot + rest
        yield from _flatten_table(name, value, f"{name}.") if name in ARGUMENT_FIELDS else [(name, value)]


def _name_cell(config: Config, point: dict[str, Any]) -> str:
    env = usercode.get_short_name(config.env)
    if usercode.is_user_code(config.env):  # most factories are called make_env
        env = f"{usercode.get_short_name(Path(config.env.rpartition(':')[0]).name.removesuffix('.py'))}.{env}"
    env_parts, algo_parts = [env or "unnamed"], [usercode.get_short_name(config.algo) or "unnamed"]
    for name, value in point.items():
        text = re.sub(r"[^\w.=+-]+", "_", f"{name.split('.', 1)[-1]}={str(value).strip('[]()')}")
        (env_parts if name.startswith("env_args.") else algo_parts).append(text)
    names = (",".join(parts).encode()[:160].decode(errors="ignore") for parts in (env_parts, algo_parts))
    return "/".join(name.rstrip(".") for name in names)
