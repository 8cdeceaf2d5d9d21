"""What a resumed run may change: its length, how it is executed, and the location of its files."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mafqi.config import Config, usercode
from mafqi.config.parsing import compute_digest
from mafqi.config.settings import REFERENCE_FIELDS, RESUMABLE_FIELDS
from mafqi.envs.errors import InputError
from mafqi.runs.directory import CONFIG, Run
from mafqi.runs.fingerprint import compute_fingerprint, has_changed, make_unique
from mafqi.runs.sources import find_sources

_CHANGE_MARK = "changed at step"


def check_settings(run: Run, config: Config, objects: Mapping[str, Any]) -> None:
    """Raise an InputError if `config` and the Python `objects` cannot continue `run`."""
    if run.info.own_sigma != ("sigma" in objects):
        raise InputError(
            "A run keeps its sigma. Resume it with mafqi.resume(path, sigma=...), as it was started."
        )
    for name, reference in config.get_code_references().items():
        if usercode.is_python_object(reference) and name not in objects:
            raise InputError(f"{reference} was an object in a Python session. Pass it again, as {name}.")
    movable = _find_user_references(run.config).keys() & _find_user_references(config).keys()
    for name, old in asdict(run.config).items():
        is_resumable = name in movable if name in REFERENCE_FIELDS else name in RESUMABLE_FIELDS
        if not is_resumable and repr(new := getattr(config, name)) != repr(old) and new != old:
            raise InputError(
                f"--resume cannot change {name} from {old!r} to {new!r}. "
                f"Start a new run with --config {run.path / CONFIG} and that change."
            )


def verify_fingerprint(
    run: Run, config: Config, objects: Mapping[str, Any], allow_changes: bool
) -> dict[str, str]:
    """Return the fingerprint with which `run` continues, or raise an InputError that names what changed.

    Only the recorded components are compared, so a version that adds components blocks no resume.
    """
    current = compute_fingerprint(replace(config, init_from=None), objects)
    # The run holds the weights that it started from, so their source may have moved or changed.
    current |= {name: digest for name, digest in run.info.fingerprint.items() if name == "init_from"}
    marks = {name: digest for name, digest in run.info.fingerprint.items() if name.startswith(_CHANGE_MARK)}
    changed = _find_replaced_references(run, config)
    verified = dict(marks)
    for name, recorded in run.info.fingerprint.items():
        digest = current.get(name)
        if name in marks or (digest is None and name.endswith(" object")):  # now imported by its name
            verified[name] = recorded
        elif digest and (digest == recorded or _is_renamed(run, config, name)):
            verified[name] = digest
        elif _is_proven_change(config, name, recorded, digest):
            changed.append(name)
        else:
            verified[name] = make_unique(digest or recorded)
    if not changed:
        return verified
    if not allow_changes:
        references = _find_user_references(config)
        names = ", ".join(
            f"{name} ({references[name]})" if name in references else name for name in dict.fromkeys(changed)
        )
        raise InputError(
            f"The run's code or data has changed: {names}. Restore it, or pass --allow-changes "
            "(allow_changes=True in Python) to continue as a different experiment."
        )
    return current | marks | {f"{_CHANGE_MARK} {run.info.steps}": make_unique("")}


def _is_proven_change(config: Config, component: str, recorded: str, digest: str | None) -> bool:
    setting = component.removesuffix(" object")
    is_object = setting == "sigma" or usercode.is_python_object(getattr(config, setting, ""))
    if digest is None:
        return not is_object
    # An importable object is identified by its files. Its module's variables may change as it runs.
    return (is_object or setting == component) and has_changed(recorded, digest)


def _find_user_references(config: Config) -> dict[str, str]:
    code = {name: v for name, v in config.get_code_references().items() if usercode.is_user_code(v)}
    return code | {name: str(path) for name, path in config.get_paths().items() if name != "init_from"}


def _find_replaced_references(run: Run, config: Config) -> list[str]:
    """The references that now name another function or class, or code that no digest covers."""
    old_references, replaced = _find_user_references(run.config), []
    for name, new in _find_user_references(config).items():
        old = old_references[name]
        has_digest = name in run.info.fingerprint or f"{name} object" in run.info.fingerprint
        is_same_name = name in config.get_paths() or old.rpartition(":")[2] == new.rpartition(":")[2]
        if new != old and not (is_same_name and has_digest):
            replaced.append(name)
    return replaced


def _is_renamed(run: Run, config: Config, setting: str) -> bool:
    """Whether the files of `setting` differ from the recorded ones only in the referenced file's name."""
    if setting not in REFERENCE_FIELDS or not (
        source := find_sources(replace(config, init_from=None)).get(setting)
    ):
        return False
    old, new = (Path(getattr(each, setting)).name.partition(":")[0] for each in (run.config, config))
    files = {old if name == new else name: digest for name, digest in source.files.items()}
    return compute_digest(files) == run.info.fingerprint[setting]
