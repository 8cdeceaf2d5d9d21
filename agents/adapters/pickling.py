"""Pickles an env factory with the user's code and module state as this process holds them.

A worker that imported the user's files would miss what the script has changed, and see later edits.
Installed packages are imported by name.
"""

import dis
import functools
import importlib
import io
import marshal
import pickle
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import PurePath
from types import CodeType, ModuleType
from typing import Any

import cloudpickle
import gymnasium
import pettingzoo
from gymnasium.envs.registration import load_env_creator

_REGISTRIES: list[dict[str, Any]] = [
    gymnasium.registry,
    pettingzoo.parallel_registry,
    pettingzoo.aec_registry,
]
_IMPORT_ATTRIBUTES = ("__builtins__", "__loader__", "__spec__", "__cached__")


def serialize_factory(factory: Callable[[], Any]) -> bytes:
    """A sequence of pickles: packages to import, the factory, and then what it looks up by name."""
    user_modules = {name: module for name, module in list(sys.modules.items()) if _is_user_module(module)}
    registered = cloudpickle.list_registry_pickle_by_value()
    added = [m for name, m in user_modules.items() if name not in registered and m.__name__ == name]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        file = io.BytesIO()
        pickler = _UserCodePickler(file, user_modules)
        packages = {_get_module_name(spec).partition(".")[0] for r in _REGISTRIES for spec in r.values()}
        pickler.dump(sorted((packages & sys.modules.keys()) - user_modules.keys() - {"__main__"}))
        pickler.dump(factory)
        dumped: set[Any] = set()
        while dependencies := _find_dependencies(pickler, file.getvalue(), dumped):
            pickler.dump(dependencies)
        pickler.dump(None)
        return file.getvalue()
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def deserialize_factory(payload: bytes) -> Callable[[], Any]:
    unpickler = pickle.Unpickler(io.BytesIO(payload))
    for package in unpickler.load():
        importlib.import_module(package)  # which registers its env ids
    factory: Callable[[], Any] = unpickler.load()
    for dependencies in iter(unpickler.load, None):
        for (registry_index, key), value in dependencies.items():
            (sys.modules if registry_index is None else _REGISTRIES[registry_index])[key] = value
    return factory


def _is_user_module(module: Any) -> bool:
    # cffi's libraries pass isinstance but have no __dict__, and vars() would trigger a lazy import.
    attributes = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    file, name = attributes.get("__file__"), attributes.get("__name__", "")
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] == "mafqi":
        return False
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or PurePath(file).is_relative_to(sysconfig.get_path("stdlib")))


def _get_module_name(spec: Any) -> str:
    entry_point = spec.entry_point
    return (
        entry_point.partition(":")[0]
        if isinstance(entry_point, str)
        else getattr(entry_point, "__module__", "")
    )


def _find_dependencies(pickler: "_UserCodePickler", payload: bytes, dumped: set[Any]) -> dict[Any, Any]:
    """Modules that pickled functions import when called, and registry entries whose names they contain."""
    found: dict[Any, Any] = {
        (None, name): module
        for name, module in pickler.user_modules.items()
        if name.rpartition(".")[2] in pickler.imported_names and (None, name) not in dumped
    }
    for index, registry in enumerate(_REGISTRIES):
        for key, spec in list(registry.items()):
            module_name = _get_module_name(spec)
            is_user_code = module_name == "__main__" or module_name in pickler.user_modules
            is_loaded = module_name.partition(".")[0] in sys.modules
            if (index, key) not in dumped and (is_user_code or (is_loaded and key.encode() in payload)):
                found[index, key] = spec
                if is_user_code and isinstance(spec.entry_point, str):
                    found[index, key] = replace(spec, entry_point=load_env_creator(spec.entry_point))
    dumped.update(found)
    return found


def _iterate_imported_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            yield from instruction.argval.split(".")
        elif isinstance(instruction.argval, CodeType):
            yield from _iterate_imported_names(instruction.argval)


@functools.cache
def _get_worker_module(name: str, module_id: int) -> ModuleType:
    """`module_id` tells apart two modules that the parent has loaded under one name."""
    return ModuleType(name)


def _get_worker_globals(name: str, module_id: int, package: str | None) -> dict[str, Any]:
    module = _get_worker_module(name, module_id)
    module.__package__ = package  # for relative imports
    return vars(module)


def _make_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


class _ModuleGlobals:
    """Unpickles as a module's `__dict__`, so that the module and its functions share their globals."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_worker_globals, (self.module.__name__, id(self.module), self.module.__package__)


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, user_modules: dict[str, ModuleType]) -> None:
        super().__init__(file)
        self.user_modules = user_modules
        self.imported_names: set[str] = set()
        self.globals_ref.update({id(vars(m)): _ModuleGlobals(m) for m in user_modules.values()})

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.imported_names.update(_iterate_imported_names(value))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file name from tracebacks
        if isinstance(value, ModuleType) and _is_user_module(value):
            state = {key: item for key, item in vars(value).items() if key not in _IMPORT_ATTRIBUTES}
            return _get_worker_module, (value.__name__, id(value)), state
        if hasattr(type(value), "cache_info") and value.__module__ in self.user_modules:
            return _make_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)
