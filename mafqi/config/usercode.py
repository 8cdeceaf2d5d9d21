"""References to the user's code, of the form FILE.py:name or module:name."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from mafqi.config import imports
from mafqi.config.parsing import expand_home
from mafqi.envs.errors import InputError, make_unknown_error

# Importing these and looking up an id in a registry runs only code that the user chose to install.
_KNOWN_PACKAGES = ("mafqi", "pettingzoo", "mpe2", "lbforaging", "rware")
# Every name in these goes to an adapter, which looks it up among the library's own envs.
BATCHED_LIBRARIES = ("jaxmarl", "vmas")
_REGISTRY_ID = re.compile(r"[\w.]+([/-][\w.]+)+")


def is_registry_id(name: str) -> bool:
    return _REGISTRY_ID.fullmatch(name) is not None


def is_python_object(reference: str) -> bool:
    """Whether `reference` is the placeholder for an object that cannot be imported, such as a lambda."""
    return reference.startswith("<")


def is_user_code(reference: str) -> bool:
    """Whether loading `reference` can execute arbitrary code."""
    module, colon, name = reference.rpartition(":")
    is_library_env = module in BATCHED_LIBRARIES or (module in _KNOWN_PACKAGES and is_registry_id(name))
    return bool(colon) and not is_library_env


def resolve_reference(reference: str) -> str:
    """Make the file of `reference`, if it has one, an absolute path."""
    module, _, name = reference.rpartition(":")
    return f"{Path(expand_home(module)).resolve()}:{name}" if module.endswith(".py") else reference


def get_reference(value: Any) -> str:
    """The reference that imports a function or class, or else a placeholder with its name."""
    if isinstance(value, str):
        return value
    name = getattr(value, "__qualname__", type(value).__name__)
    module = getattr(value, "__module__", None) or "__main__"
    if module == "__main__" or getattr(sys.modules.get(module), name, None) is not value:
        return f"<{name.rpartition('.')[2].strip('<>')}>:python"
    return (
        f"{sys.modules[module].__file__ if module.startswith(imports.FILE_MODULE_PREFIX) else module}:{name}"
    )


def get_short_name(reference: str) -> str:
    """A label for `reference` that is valid in a directory name."""
    name = reference.partition(":")[0] if is_python_object(reference) else reference.rpartition(":")[2]
    return re.sub(r"[^\w.-]+", "_", name.rpartition("/")[2]).strip("_.")


def import_module(name: str) -> ModuleType:
    """Import the part of a reference before its colon."""
    if is_python_object(name):
        raise InputError(f"{name} was an object in a Python session. Pass it again, as env, algo or network.")
    if name.endswith(".py"):
        if not (path := Path(expand_home(name)).resolve()).is_file():
            raise InputError(
                f"There is no file {path}. If it has moved, name it again with --env, --algo or --network."
            )
        return imports.import_file(path)
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a module nor a .py file. Write FILE.py:name or module:name.")
    try:
        # A known package needs no --trust-code, so it must not come from the working directory.
        return importlib.import_module(name) if name in _KNOWN_PACKAGES else imports.import_by_name(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        raise InputError(
            f"There is no module {name!r}. Install it, or name a file as FILE.py:name."
        ) from None


def load_object(reference: str) -> Any:
    """The class or function that `reference` names."""
    module_name, _, name = reference.rpartition(":")
    if not is_user_code(reference):  # it needs no trust, so it must not reach arbitrary attributes
        raise InputError(f"{reference!r} does not name your own class or function. Write FILE.py:name.")
    module = import_module(module_name)
    if not callable(value := getattr(module, name, None)):
        if not (names := list_definitions(module)):
            raise InputError(f"{module_name} defines no class or function. Write {name} there.")
        raise make_unknown_error(f"name in {module_name}:", name, names)
    return value


def list_definitions(module: ModuleType) -> list[str]:
    """The public functions and classes that `module` defines, without those that it imports."""
    public = {name: value for name, value in vars(module).items() if callable(value) and name[0] != "_"}
    return [
        name for name, v in public.items() if str(getattr(v, "__module__", "")).startswith(module.__name__)
    ]
