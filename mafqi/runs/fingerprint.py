"""The fingerprint of a run: a digest for each component of the code and data that it used.

Runs whose settings and fingerprints are equal ran the same experiment. No digest depends on a directory.
"""

import contextlib
import copyreg
import dis
import hashlib
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from mafqi import __version__
from mafqi.config import Config, imports
from mafqi.config.parsing import compute_digest
from mafqi.envs import GAMES, Game, make_game
from mafqi.envs.errors import InputError
from mafqi.runs.files import hash_file
from mafqi.runs.sources import find_code_sources, find_sources

# Bytecode and the attributes of mafqi's classes are comparable only within these versions.
_VERSIONS = f"{sys.implementation.cache_tag}/{__version__}"
# Class attributes that depend on the location of the code, or that the interpreter fills in lazily.
_IGNORED_ATTRIBUTES = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__", "__orig_bases__", "__parameters__"),
    *("__dataclass_fields__", "__dataclass_params__"),
}


def compute_fingerprint(config: Config, objects: Mapping[str, Any] | None = None) -> dict[str, str]:
    """The digests of the files that `config` names, and of the Python `objects` that stand in for settings.

    Without `objects`, no user code is imported.
    """
    fingerprint = {name: source.digest for name, source in find_sources(config).items()}
    objects = dict(objects or {})
    game_id = config.env.removeprefix("mafqi:")
    if ":" not in game_id and game_id not in GAMES:  # registered in this process, so no file holds it
        with contextlib.suppress(InputError):
            objects["env"] = type(make_game(game_id, **config.env_args))
    for setting, value in objects.items():
        if isinstance(value, Game):
            fingerprint[setting] = _digest_rewards(value)
        if not _is_library_definition(value):
            fingerprint[f"{setting} object"] = digest_object(value)
    return fingerprint


def digest_object(value: Any) -> str:
    """`VERSIONS:DIGEST`, followed by `+RANDOM` if some part of `value` cannot be inspected."""
    hasher = _ObjectHasher()
    try:
        digest = f"{_VERSIONS}:{hasher.hash(value)}"
    except RecursionError:
        return make_unique(f"{_VERSIONS}:")
    return digest if hasher.is_complete else make_unique(digest)


def make_unique(digest: str) -> str:
    return f"{digest.partition('+')[0]}+{secrets.token_hex(8)}"


def has_changed(recorded: str, current: str) -> bool:
    """Whether two digests of one component prove a change. Unequal digests may also be incomparable."""
    (old_versions, _, old), (new_versions, _, new) = (
        d.partition("+")[0].rpartition(":") for d in (recorded, current)
    )
    return old_versions == new_versions and old != new


def _digest_rewards(game: Game) -> str:
    """Stable across versions, unlike the digest of the object."""
    rng = np.random.default_rng(0)
    rewards = game.reward(game.sample_states(64, rng), game.sample_actions(64, rng))
    return compute_digest([game.max_cycles, game.observe, rewards.round(3).tolist()])


def _is_library_definition(value: Any) -> bool:
    """Whether `value` is a class or function that a library's name for it identifies."""
    if not (isinstance(value, type | FunctionType) and _is_library_module(value.__module__)):
        return False
    return (
        isinstance(value, type) or getattr(sys.modules[value.__module__], value.__qualname__, None) is value
    )


def _is_library_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return False
    filename = getattr(sys.modules[name], "__file__", None)
    # A module with neither a file nor a native implementation was created at run time.
    is_native = name in sys.builtin_module_names or "." in name
    return not imports.is_user_file(filename) if filename else is_native


class _ObjectHasher:
    """Hashes an object with all that it refers to: arguments, code, closures, globals and named files."""

    def __init__(self) -> None:
        self.is_complete = True
        self._digests: dict[int, tuple[Any, str]] = {}  # holding the object keeps its id from being reused

    def hash(self, value: Any) -> str:
        if id(value) not in self._digests:
            self._digests[id(value)] = value, "cycle"
            try:
                description = self._describe(value)
            except Exception:  # __reduce_ex__ may raise anything
                description, self.is_complete = "opaque", False
            self._digests[id(value)] = value, compute_digest([type(value).__name__, description])
        return self._digests[id(value)][1]

    def _describe(self, value: Any) -> Any:
        if isinstance(value, str | Path) and os.path.isfile(value):  # noqa: PTH113 (any string is allowed)
            return [Path(value).name, hash_file(Path(value))]
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if type(value) in (list, tuple):
            return [self.hash(item) for item in value]
        if type(value) in (set, frozenset):
            return sorted(map(self.hash, value))
        if isinstance(value, ModuleType):
            sources = find_code_sources("", value.__name__)
            return [value.__name__, {name: source.digest for name, source in sources.items()}]
        if _is_library_definition(value):
            return [value.__module__, value.__qualname__]
        return self.hash(_get_parts(value))


def _get_parts(value: Any) -> Any:
    """The values that determine the behaviour of `value`."""
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, partial):
        return value.func, value.args, sorted(value.keywords.items())
    if isinstance(value, CodeType):
        # A factory's literal may name an input file. A method's may name a file that the env writes.
        is_method = not (value.co_qualname.rpartition(".")[0] or "<locals>").endswith("<locals>")
        constants = [repr(c) if is_method and isinstance(c, str) else c for c in value.co_consts]
        return value.co_code, constants, value.co_names, value.co_varnames, value.co_exceptiontable
    if isinstance(value, FunctionType):
        return _get_function_parts(value)
    if isinstance(value, type):
        return value.__bases__, {k: v for k, v in vars(value).items() if k not in _IGNORED_ATTRIBUTES}
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, staticmethod | classmethod) or hasattr(value, "cache_info"):
        return value.__wrapped__
    if isinstance(value, Game):
        cached = [
            name for name in vars(value) if isinstance(getattr(type(value), name, None), cached_property)
        ]
        return type(value), {name: item for name, item in vars(value).items() if name not in cached}
    if type(value).__module__ == "torch" and hasattr(value, "numpy"):  # its pickle holds a memory address
        return value.numpy(force=True)
    reducer = copyreg.dispatch_table.get(type(value))
    parts = reducer(value) if reducer else value.__reduce_ex__(4)
    return parts if isinstance(parts, str) else [list(p) if isinstance(p, Iterator) else p for p in parts]


def _get_function_parts(function: FunctionType) -> Any:
    code, variables = function.__code__, function.__globals__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    bound_values = function.__defaults__, function.__kwdefaults__
    if _is_library_module(variables.get("__name__", "")):  # its bytecode changes with each upgrade
        return variables["__name__"], code.co_qualname, bound_values, cells
    closure = dict(zip(code.co_freevars, cells, strict=True))
    namespaces = {"GLOBAL": variables, "GLOBALS": variables, "NAME": variables, "DEREF": closure}
    return code, bound_values, list(_find_references(code, namespaces))


def _find_references(code: CodeType, namespaces: dict[str, dict[str, Any]]) -> Iterator[Any]:
    """The variables that `code` reads, and the digests of the user's modules that it imports.

    `namespaces` holds the variables for each suffix of a LOAD instruction, such as GLOBAL.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for instruction, following in pairwise(instructions):
        name = instruction.argval
        namespace = namespaces.get(instruction.opname.rpartition("_")[2], {})
        if instruction.opname.startswith("LOAD_") and isinstance(name, str) and name in namespace:
            value = namespace[name]
            is_module = isinstance(value, ModuleType)
            is_library = is_module and _is_library_module(value.__name__)
            attributes = {} if is_library or isinstance(value, type) else getattr(value, "__dict__", {})
            # Reading `args.size` does not depend on `args.seed`.
            reads_attribute = following.opname == "LOAD_ATTR" and following.argval in attributes
            if reads_attribute:
                yield attributes[following.argval]
            if is_module or not reads_attribute:
                yield value
        elif instruction.opname == "IMPORT_NAME":
            yield [source.digest for source in find_code_sources("", name).values()]
        elif isinstance(name, CodeType):
            yield from _find_references(name, namespaces)
