"""Dataclasses as command-line flags, with one-line errors."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from mafqi.config import Config
from mafqi.config.parsing import expand_home, parse_value
from mafqi.envs import GAMES, get_parameters
from mafqi.envs.errors import InputError, make_unknown_error

_registry = ConstructorRegistry()


@_registry.primitive_rule
def _make_spec(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Any] | None:
    """Accept 1e6, 1_000, true in any letter case and `--flag=~/path`."""
    rules: list[tuple[Any, str, Callable[[str], Any], Any]] = [  # type, metavar, parser, accepted defaults
        (int, "N", _parse_number, int | float),
        (float, "X", _parse_number, int | float),
        (bool | None, "{true,false}", parse_value, bool | None),
        (Path, "PATH", lambda text: Path(expand_home(text)), Path),
    ]
    if not (rule := next((rule for rule in rules if rule[0] == info.type), None)):
        return None
    _, metavar, parse_token, default_type = rule
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda tokens: parse_token(tokens[0]),
        is_instance=lambda value: isinstance(value, default_type),
        str_from_instance=lambda value: [str(value)],
    )


def _parse_number(text: str) -> Any:
    value = parse_value(text)
    return value if isinstance(value, int | float) else text


def parse_flags[T](command: type[T], args: list[str], prog: str) -> T:
    args = list(_expand_switches(args))
    options: dict[str, Any] = {"config": (tyro.conf.OmitArgPrefixes,), "registry": _registry}
    try:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            parsed, extra = tyro.cli(command, args=args, prog=prog, return_unknown_args=True, **options)
    except SystemExit as error:
        if not error.code:  # --help
            raise
        # tyro draws a box around its message and the help that follows it.
        lines = re.sub(r"\x1b\[[\d;]*m", "", stderr.getvalue()).splitlines()[1:]
        message = " ".join(takewhile(lambda line: "──" not in line, lines)).replace("│", "")
        message = re.sub(r"^Error parsing \S+: ", "", " ".join(message.split()))
        raise InputError(message or f"The flags could not be read. See {prog} --help.") from None
    if extra:
        raise _make_unknown_flag_error(extra[0], list(_list_flag_names(parsed)), prog)
    return parsed


def _expand_switches(args: list[str]) -> Iterator[str]:
    """For a setting that is true, false or derived, `--share` means true and `--no-share` false."""
    switches = [setting.name for setting in fields(Config) if setting.type == bool | None]
    for arg, following in pairwise([*args, "--"]):
        name = arg[2:].replace("-", "_") if arg.startswith("--") else ""
        if name.startswith("no_") and name[3:] in switches:
            yield from (f"--{arg[5:]}", "false")
        else:
            yield from (arg, "true") if name in switches and following.startswith("--") else (arg,)


def _make_unknown_flag_error(token: str, flags: list[str], prog: str) -> InputError:
    flag = token.partition("=")[0]
    name = flag.lstrip("-").replace("-", "_")
    if not (token.startswith("-") and flags):
        return InputError(f"Unexpected {token!r}. Each value needs its own flag: see {prog} --help.")
    if "--env-arg" in flags and any(name in get_parameters(game) for game in GAMES.values()):
        return InputError(
            f"Unknown option {flag!r}. For a parameter of the env, write --env-arg {name}=VALUE."
        )
    return make_unknown_error(
        "option", flag, [known for known in flags if known != flag]
    )  # a field may have no flag


def _list_flag_names(parsed: Any) -> Iterator[str]:
    for name in (field.name for field in fields(parsed)):
        value = getattr(parsed, name)
        if is_dataclass(value):
            yield from _list_flag_names(value)
        elif not isinstance(value, dict):
            yield f"--{name.replace('_', '-')}"


def get_changed_fields(after: Any, before: Any) -> dict[str, Any]:
    """The fields in which parsed flags differ from their defaults."""
    values = {field.name: getattr(after, field.name) for field in fields(after)}
    return {name: value for name, value in values.items() if value != getattr(before, name)}
