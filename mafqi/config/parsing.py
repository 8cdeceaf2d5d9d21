"""Parsing and validation of setting values from flags, TOML files and Python calls."""

import ast
import contextlib
import hashlib
import json
import os
import tomllib
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomli_w

from mafqi.envs.checks import format_briefly
from mafqi.envs.errors import InputError

# Truncated TOML is often still valid, and the lost settings would silently take their defaults.
_HEADER_PREFIX = "# Saved by mafqi"
_HEADER = f"{_HEADER_PREFIX}. Without its closing comment, this file counts as truncated."
_FOOTER = "# End of the settings."
# TOML has no None, tuples or non-string keys. They are written as the table { python = "LITERAL" }.
_LITERAL_KEY = "python"


def validate_setting(name: str, value: Any, value_type: Any) -> Any:
    """Convert `value` to `value_type`, or raise an InputError that names the setting."""
    original = value = _convert_to_builtin(value)
    if isinstance(value, str) and value_type not in (str, str | None):
        value = parse_value(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        return msgspec.convert(value, value_type)
    except msgspec.ValidationError as error:
        expected = str(error).replace("`", "").replace(" | null", "")
        expected = expected.partition(", got")[0].partition(" - at ")[0]
        raise InputError(f"{name} cannot be {format_briefly(original)}. {expected}.") from None


def _convert_to_builtin(value: Any) -> Any:
    """Replace NumPy values and paths with built-in types, at any depth."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return expand_home(os.fspath(value))
    if isinstance(value, str) and value.startswith("~/") and os.path.lexists(expand_home(value)):
        return expand_home(value)
    if type(value) in (list, tuple):
        return type(value)(map(_convert_to_builtin, value))
    if type(value) is dict:
        return {_convert_to_builtin(key): _convert_to_builtin(item) for key, item in value.items()}
    return value


def expand_home(path: str | os.PathLike[str]) -> str:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a name such as `~draft`."""
    return os.path.expanduser(path)  # noqa: PTH111


def parse_value(text: str) -> Any:
    """Parse command-line text as a Python literal, if it is one. true, false and none ignore case."""
    literal = text.strip()
    keywords = {"true": True, "false": False, "none": None}
    if literal.lower() in keywords:
        return keywords[literal.lower()]
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(literal)
        return _parse_float(literal) if isinstance(value, float) else value
    return text


def _parse_float(text: str) -> float | int:
    """An integer in exponent notation, such as 1e6, is a count. Larger floats are not exact integers."""
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) <= 2**53 else value


def parse_arguments(pairs: list[str], flag: str = "--env-arg") -> dict[str, Any]:
    """Parse the KEY=VALUE pairs of the repeated `flag`."""
    for pair in pairs:
        if "=" not in pair:
            raise InputError(f"{flag} takes KEY=VALUE, such as size=4, not {pair!r}.")
    return {key.strip(): parse_value(value) for key, value in (pair.split("=", 1) for pair in pairs)}


def read_toml_text(path: str | os.PathLike[str]) -> str:
    try:
        text = Path(expand_home(path)).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if text.lstrip().startswith(_HEADER_PREFIX) and _FOOTER not in text:
        raise InputError(
            f"{path} is truncated. Restore it from a backup or, if you shortened it, delete its first line."
        )
    return text


def parse_toml(text: str, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Parse the `text` of the file `path`. Top-level keys may use - or _, in any letter case."""
    try:
        table = tomllib.loads(text, parse_float=_parse_float)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    settings = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise InputError(f"{path} gives one setting twice, in two spellings. Keep one.")
    return {
        name: {key: _decode_literals(item) for key, item in value.items()}
        if isinstance(value, dict)
        else value
        for name, value in settings.items()
    }


def format_toml(settings: dict[str, Any]) -> str:
    """The settings that are not None, between the comments that reveal truncation."""
    table = {
        name: encode_arguments(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if value is not None
    }
    return f"{_HEADER}\n{tomli_w.dumps(table)}\n{_FOOTER}\n"


def encode_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Encode keyword arguments in TOML's types, so that `parse_toml` restores them exactly."""
    return {key: _encode_value(key, value) for key, value in arguments.items()}


def _encode_value(key: str, value: Any) -> Any:
    for encoded in (value, {_LITERAL_KEY: ascii(value)}):
        with contextlib.suppress(TypeError, ValueError):
            text = tomli_w.dumps({"value": encoded}).encode().decode()  # rejects lone surrogates
            if repr(_decode_literals(tomllib.loads(text)["value"])) == repr(value):
                return encoded
    raise InputError(
        f"The argument {key}={format_briefly(value)} cannot be saved. "
        "Use numbers, strings, None, lists, tuples "
        "and dicts (a set has no fixed order), or bind the value in a factory."
    )


def _decode_literals(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_literals(item) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) != [_LITERAL_KEY] or not isinstance(text := value[_LITERAL_KEY], str):
        return {key: _decode_literals(item) for key, item in value.items()}
    try:
        return ast.literal_eval(_LiteralTransformer().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        raise InputError(
            f'{_LITERAL_KEY} = {format_briefly(text)} is not a supported literal. Write one such as "(8, 8)".'
        ) from None


class _LiteralTransformer(ast.NodeTransformer):
    """Accepts the repr of non-finite floats. Rejects sets, whose order differs between processes."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(float(node.id))

    def visit_Set(self, node: ast.Set) -> None:
        raise ValueError("set")


def compute_digest(value: Any) -> str:
    """A short hash of a JSON value. Stored digests depend on this exact definition."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]
