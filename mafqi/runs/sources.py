"""The user's files behind a config: code, the modules that it imports, and data. They are read, never run."""

import ast
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mafqi.config import Config, imports
from mafqi.config.parsing import compute_digest
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs.errors import InputError
from mafqi.runs.directory import CONFIG, INFO, POLICY
from mafqi.runs.files import hash_file


@dataclass(frozen=True)
class Source:
    root: Path
    files: dict[str, str]  # path relative to the root: SHA-256

    @property
    def digest(self) -> str:
        return compute_digest(self.files)

    def find_changed_files(self) -> list[str]:
        return [name for name, digest in self.files.items() if hash_file(self.root / name) != digest]


def find_sources(config: Config) -> dict[str, Source]:
    """The files of each component of the fingerprint. Built-in and installed code has none.

    A component is a setting (`env`, `data`), a module that the setting's code imports dynamically or from
    another directory (`env module common`), or an argument that names a file (`env_args.path`).
    """
    sources: dict[str, Source] = {}
    for setting, reference in config.get_code_references().items():
        sources |= find_code_sources(setting, reference.rpartition(":")[0])
    for setting, path in config.get_paths().items():
        is_run = path.is_dir()
        sources[setting] = (
            _hash_files(path, CONFIG, INFO, POLICY) if is_run else _hash_files(path.parent, path.name)
        )
    for setting in ARGUMENT_FIELDS:
        for name, path in _find_argument_files(setting, getattr(config, setting)):
            sources[name] = _hash_files(path.parent, path.name)
    return sources


def find_code_sources(setting: str, module: str) -> dict[str, Source]:
    """The components for `module`, a dotted name or a .py file, and the user's modules that it imports."""
    if module.endswith(".py"):
        root = Path(module).parent
        entry_files = [Path(module)]
    elif found := _find_root(module, [Path.cwd()]):
        root, entry_files = found, list(_find_module_files(found, module))
    else:
        return {}
    sources: dict[str, Source] = {}
    visited: set[Path] = set()
    search_path, pending = [root], [(setting, root, entry_files)]
    for component, root, paths in pending:  # both lists grow as imports are found
        files = dict(sources[component].files) if component in sources else {}
        for path in paths:
            if path.resolve() in visited:
                continue
            visited.add(path.resolve())
            files |= _hash_files(root, path.relative_to(root).as_posix()).files
            tree = _parse_module(path)
            search_path += _guess_added_directories(tree, path)
            for name, is_static in _find_imports(tree, path.relative_to(root)):
                if is_static and (local_files := list(_find_module_files(root, name))):
                    paths += local_files
                elif other_root := _find_root(name, search_path):
                    label = f"{setting} module {name.partition('.')[0]}"
                    pending.append((label, other_root, list(_find_module_files(other_root, name))))
        if files:
            sources[component] = Source(root.resolve(), dict(sorted(files.items())))
    return sources


def _hash_files(root: Path, *names: str) -> Source:
    for name in names:
        if not (root / name).is_file():
            raise InputError(
                f"There is no file {root / name}. Check the name and the working directory. "
                "If the file has moved, give its new path."
            )
    return Source(root.resolve(), {name: hash_file(root / name) for name in names})


def _find_argument_files(name: str, value: Any) -> Iterator[tuple[str, Path]]:
    if isinstance(value, str) and os.path.isfile(value):  # noqa: PTH113 (any string is allowed here)
        yield name, Path(value)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find_argument_files(f"{name}.{key}", item)


def _find_root(module: str, directories: list[Path]) -> Path | None:
    """The directory from which `module` is imported, unless it is missing or belongs to a library."""
    for directory in directories:
        if any(_find_module_files(directory, module)):
            return directory
    package = module.partition(".")[0]
    try:
        spec = importlib.util.find_spec(package)  # a top-level name imports nothing
    except (ImportError, ValueError):
        return None
    locations = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    roots = (Path(path).parent for path in locations if imports.is_user_file(path))
    return next((root for root in roots if any(_find_module_files(root, module))), None)


def _find_module_files(root: Path, module: str) -> Iterator[Path]:
    """The files under `root` that importing `module` executes."""
    for part in module.split("."):
        if not part.isidentifier() or part == "mafqi":
            return
        root /= part
        yield from filter(Path.is_file, (root / "__init__.py", root.with_suffix(".py")))


def _parse_module(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # the run that imports it fails, with Python's own message
        return ast.parse("")


def _find_imports(tree: ast.Module, relative_path: Path) -> Iterator[tuple[str, bool]]:
    """Module names, each with whether an import statement names it, as opposed to a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, True) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = relative_path.parts[: -node.level]
            for alias in node.names:
                yield ".".join(filter(None, (*package, node.module, alias.name))), True
        elif isinstance(node, ast.Call) and _get_function_name(node) in (
            "import_module",
            "__import__",
            "register",
        ):
            yield from ((text.partition(":")[0], False) for text in _find_strings(node))


def _guess_added_directories(tree: ast.Module, path: Path) -> Iterator[Path]:
    """Where a call such as `sys.path.insert(0, Path(__file__).parent / "lib")` may point."""
    for node in ast.walk(tree):
        is_addition = isinstance(node, ast.Call) and _get_function_name(node) in ("insert", "append")
        if is_addition and ast.unparse(node).startswith("sys.path."):
            bases = (*path.resolve().parents[:3], Path.cwd())
            yield from (base.joinpath(*_find_strings(node)).resolve() for base in bases)


def _get_function_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", getattr(call.func, "id", ""))


def _find_strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _find_strings(child)
