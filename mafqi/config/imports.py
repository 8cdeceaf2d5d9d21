"""Imports of the user's code, isolated so that a run executes the files that its fingerprint covers.

Python caches a module by its name alone. Without isolation, `import common` would return the module of
an earlier run from another directory, or its state before an edit.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import site
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import psutil

CHECKOUT = Path(__file__).resolve().parents[2]
FILE_MODULE_PREFIX = "_mafqi_"
_LIBRARY_DIRECTORIES = (
    *(Path(path).resolve() for path in (sysconfig.get_path("stdlib"), *site.getsitepackages())),
    *(CHECKOUT / name for name in ("mafqi", "envs", "agents")),
)

_added_directories: set[str] = set()  # the entries that this module has put on sys.path
_namespace_packages: set[str] = set()  # the user's directories without __init__.py that it has imported


def is_user_file(filename: Any) -> bool:
    """Whether a module's file is the user's own, and not part of Python, mafqi or an installed library."""
    if (
        not (filename and isinstance(filename, str))
        or "site-packages" in filename
        or "dist-packages" in filename
    ):
        return False
    return _is_outside_libraries(filename)


@functools.cache
def _is_outside_libraries(filename: str) -> bool:
    path = Path(filename).resolve()
    # Some modules have a placeholder, such as "built-in" or torch's "_ops.py".
    is_real = Path(filename).is_absolute() or path.exists()
    return is_real and not any(map(path.is_relative_to, _LIBRARY_DIRECTORIES))


class _SourceLoader(SourceFileLoader):
    """Ignores cached bytecode, which misses an edit that keeps the file's size within the same second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return self.source_to_code(self.source, self.path)


class _UserModuleFinder:
    """Gives the user's modules a `_SourceLoader`, which also marks them as imported by mafqi."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and type(spec.loader) is SourceFileLoader and is_user_file(spec.origin):
            spec.loader = _SourceLoader(name, spec.origin)
            return spec
        if spec and not spec.origin and any(map(is_user_file, spec.submodule_search_locations or ())):
            _namespace_packages.add(name)
        return None


@contextlib.contextmanager
def _install_finder() -> Iterator[None]:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _UserModuleFinder)
    try:
        yield
    finally:
        sys.meta_path.remove(_UserModuleFinder)


@contextlib.contextmanager
def isolate_imports() -> Iterator[None]:
    """Import the user's code afresh inside the block, and restore `sys.modules` and `sys.path` after it."""
    modules, path, directories = _get_user_modules(), list(sys.path), set(_added_directories)
    namespace_packages = _namespace_packages & sys.modules.keys()
    modules |= {name: sys.modules[name] for name in namespace_packages}
    _unload_modules(_list_loaded_modules())
    sys.path[:] = [entry for entry in sys.path if entry not in _added_directories]
    _added_directories.clear()
    try:
        with _install_finder():
            yield
    finally:
        _unload_modules(_list_loaded_modules())
        sys.modules.update(modules)
        _namespace_packages.update(namespace_packages)
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            if parent in modules:
                vars(modules[parent]).setdefault(child, module)
        # A library that was first imported inside the block may need the entries that it added.
        sys.path[:] = path + [entry for entry in sys.path if entry not in path and not is_user_file(entry)]
        _added_directories.clear()
        _added_directories.update(directories)


def import_file(path: Path) -> ModuleType:
    """Import a .py file with its directory first on `sys.path`, as for a script."""
    name = f"{FILE_MODULE_PREFIX}{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:12]}".replace(".", "_")
    with _import_from(path.parent, 0):
        if name not in sys.modules:
            loader = _SourceLoader(name, str(path))
            spec = importlib.util.spec_from_file_location(name, path, loader=loader)
            assert spec is not None
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def import_by_name(name: str) -> ModuleType:
    """Import a module that is installed or in the working directory."""
    with _import_from(Path.cwd(), len(sys.path)):
        return importlib.import_module(name)


@contextlib.contextmanager
def _import_from(directory: Path, path_index: int) -> Iterator[None]:
    _unload_modules(_find_outdated_modules(directory))
    if str(directory) not in sys.path:
        _added_directories.add(str(directory))
        sys.path.insert(path_index, str(directory))
    elif path_index == 0:
        sys.path.insert(0, sys.path.pop(sys.path.index(str(directory))))
    importlib.invalidate_caches()
    # Each run registers its ids again. catch_warnings would also undo the filters that the user's code sets.
    warnings.filterwarnings("ignore", ".*Overriding environment")
    # train.py puts the checkout on the path, where its envs/ and agents/ would shadow the user's.
    hide_checkout = directory != CHECKOUT and (CHECKOUT / "train.py").exists() and str(CHECKOUT) in sys.path
    if hide_checkout:
        sys.path[:] = [entry for entry in sys.path if entry != str(CHECKOUT)]
    try:
        with _install_finder():
            yield
    finally:
        if hide_checkout:
            sys.path.append(str(CHECKOUT))


def _find_outdated_modules(directory: Path) -> list[str]:
    """The imported modules that would shadow those in `directory`, or whose files may have been edited."""
    modules = _get_user_modules()
    local, shadowing = [], []
    for name, module in modules.items():
        package = directory / name.partition(".")[0]
        path, file = Path(vars(module)["__file__"]).resolve(), Path(f"{package}.py")
        if path == file.resolve() or path.is_relative_to(package.resolve()):
            local.append(name)
        elif file.is_file() or any(package.glob("*.py")):
            shadowing.append(name)
    edited = [name for name, module in modules.items() if _may_be_edited(module)]
    if not edited:
        return shadowing
    # A module holds references into those that it imports, so its possible importers go too.
    return shadowing + edited + local + _list_loaded_modules()


def _may_be_edited(module: ModuleType) -> bool:
    path = Path(vars(module)["__file__"])
    try:
        if loader := _get_loader(module):
            return path.read_bytes() != loader.source
        return path.suffix == ".py" and path.stat().st_mtime > psutil.Process().create_time()
    except OSError:
        return True


def _get_user_modules() -> dict[str, ModuleType]:
    # object.__getattribute__ does not trigger a library's lazy import.
    return {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)  # a cffi library passes isinstance, and has no __dict__
        and name not in ("__main__", "__mp_main__")
        and is_user_file(object.__getattribute__(module, "__dict__").get("__file__"))
    }


def _list_loaded_modules() -> list[str]:
    """The modules that mafqi imported, as opposed to those that the user's program did."""
    return [
        *_namespace_packages,
        *(name for name, module in _get_user_modules().items() if _get_loader(module)),
    ]


def _get_loader(module: ModuleType) -> _SourceLoader | None:
    loader = getattr(vars(module).get("__spec__"), "loader", None)
    return loader if isinstance(loader, _SourceLoader) else None


def _unload_modules(names: list[str]) -> None:
    for name in names:
        module = sys.modules.pop(name, None)
        _namespace_packages.discard(name)
        parent, _, child = name.rpartition(".")
        # `from package import child` would find the old module as an attribute of a package that stays.
        if (
            parent in sys.modules
            and parent not in names
            and vars(sys.modules[parent]).get(child, 0) is module
        ):
            delattr(sys.modules[parent], child)
