"""Logged transitions: the .npz layout and its validation. docs/datasets.md describes the format."""

import contextlib
import difflib
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mafqi.agents.adapters.team_spec import MAX_ACTIONS, TeamSpec
from mafqi.agents.data.npz import ArrayReader
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

FORMAT_VERSION = 1

Dataset = dict[str, Array]

# Each array's axes. Axes with the same name must have the same length.
_PAIRED_AXES = {  # each has a second array, whose name starts with next_
    "observations": ("transition", "agent", "feature"),
    "states": ("transition", "state"),
    "masks": ("transition", "agent", "action"),
    "present": ("transition", "agent"),
}
_AXES = _PAIRED_AXES | {f"next_{name}": axes for name, axes in _PAIRED_AXES.items()}
_AXES |= {"actions": ("transition", "agent")} | dict.fromkeys(
    ("rewards", "terminated", "truncated"), ("transition",)
)
_REQUIRED = ("observations", "next_observations", "actions", "rewards", "terminated", "truncated")
_FLAGS = ("terminated", "truncated", "masks", "next_masks", "present", "next_present")
_SPEC_KEY = "mafqi_team"
_CHUNK_BYTES = 1 << 23


class DatasetFile:
    """A dataset on disk, whose layout is valid. Its values are validated as they are read."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path
        with self._open_archive() as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            self._members = {name: members[key] for name, key in _match_keys(list(members)).items()}
            version = self._members.pop("format_version", None)
            _validate_version(ArrayReader(archive, version).read_all() if version else None)
            readers = {name: ArrayReader(archive, member) for name, member in self._members.items()}
            self.shapes = _validate_shapes(readers)
            self.row_bytes = sum(reader.row_bytes for reader in readers.values())
        self.transition_count, self._spec_member = self.shapes["rewards"][0], members.get(_SPEC_KEY)

    def read_chunks(self) -> Iterator[Dataset]:
        """Consecutive parts of the dataset, so that a large one is never in memory as a whole."""
        chunk_size = math.ceil(_CHUNK_BYTES / self.row_bytes)
        with self._open_archive() as archive:
            readers = {name: ArrayReader(archive, member) for name, member in self._members.items()}
            for start in range(0, self.transition_count, chunk_size):
                arrays = {
                    name: reader.read_rows(chunk_size).reshape(-1, *self.shapes[name][1:])
                    for name, reader in readers.items()
                }
                yield _validate_values(arrays, start)

    def read_spec(self) -> TeamSpec | None:
        """The agents' names and spaces, if the file stores them."""
        if self._spec_member is None:
            return None
        with self._open_archive() as archive:
            text = ArrayReader(archive, self._spec_member).read_all()
            try:
                spec = TeamSpec.from_dict(json.loads(text.item()))
                TeamSpec.from_spaces(spec.names, spec.observation_spaces, spec.action_spaces)  # validates
            except (ValueError, LookupError, TypeError, AssertionError):
                raise InputError(f"{_SPEC_KEY} does not describe a team. Remove that array.") from None
        return spec

    @contextlib.contextmanager
    def _open_archive(self) -> Iterator[zipfile.ZipFile]:
        path = self.path
        try:
            with zipfile.ZipFile(Path(path).expanduser()) as archive:
                yield archive
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise InputError(
                f"{path} is truncated or is not an .npz file. Write it with numpy.savez."
            ) from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def read_dataset(path: str | os.PathLike[str]) -> Dataset:
    """The arrays of a dataset file, validated against the layout and each other."""
    try:
        return concatenate_datasets(list(DatasetFile(path).read_chunks()))
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Use fewer transitions.") from None


def write_dataset(path: str | os.PathLike[str], dataset: Dataset, spec: TeamSpec | None = None) -> None:
    arrays: dict[str, Any] = {"format_version": FORMAT_VERSION, **dataset}
    if spec is not None:
        arrays[_SPEC_KEY] = json.dumps(spec.to_dict())
    with Path(path).open("wb") as file:
        np.savez_compressed(file, **arrays)


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    return {name: np.concatenate([dataset[name] for dataset in datasets]) for name in datasets[0]}


def select_transitions(dataset: Dataset, selection: Array | slice) -> Dataset:
    return {name: array[selection] for name, array in dataset.items()}


def find_episode_starts(dataset: Dataset) -> Array:
    """Which transitions do not continue the one before them."""
    is_joined = ~(dataset["terminated"] | dataset["truncated"])[:-1]
    for name in _PAIRED_AXES.keys() & dataset.keys():
        is_equal = dataset[f"next_{name}"][:-1] == dataset[name][1:]
        is_joined &= is_equal.all(tuple(range(1, is_equal.ndim)))
    return np.append(True, ~is_joined)


def compute_episode_steps(dataset: Dataset) -> Array:
    """Each transition's index within its episode."""
    rows = np.arange(len(dataset["rewards"]))
    episode_steps: Array = rows - np.maximum.accumulate(rows * find_episode_starts(dataset))
    return episode_steps


def require_all(name: str, is_valid: Array, problem: str, start: int = 0) -> None:
    """`start` is the index, in the whole array `name`, of the first row of `is_valid`."""
    if not is_valid.all():
        row, *position = np.argwhere(~is_valid)[0].tolist()
        raise InputError(f"{name}{[start + row, *position]} {problem}.")


def validate_array(name: str, array: Array, start: int = 0) -> Array:
    """The values of one array, with flags as booleans."""
    if array.dtype.kind == "f":
        is_finite = np.abs(array) <= np.finfo(np.float32).max
        require_all(name, is_finite, "is NaN or infinite. Drop or correct it", start)
    if name in _FLAGS and array.dtype != bool:
        require_all(name, (array == 0) | (array == 1), "is neither 0 nor 1. Store flags", start)
        return array.astype(bool)
    return array


def validate_actions(arrays: Dataset, start: int = 0, action_count: int = MAX_ACTIONS) -> Array:
    """The actions as indices. An absent agent's entry means nothing, and becomes 0."""
    present, masks = arrays.get("present", np.True_), arrays.get("masks")
    given = np.where(present, arrays["actions"], 0).astype(np.float64)
    count = action_count if masks is None else masks.shape[-1]
    is_valid = (given >= 0) & (given < count) & (given % 1 == 0)
    require_all("actions", is_valid, f"is out of range. Store whole indices from 0 to {count - 1}", start)
    actions = given.astype(np.int64)
    if masks is not None:
        is_allowed = np.take_along_axis(masks, actions[..., None], -1)[..., 0] | ~masks.any(-1) | ~present
        problem = "is one that masks forbids. Store 1 for the allowed actions"
        require_all("actions", is_allowed, problem, start)
    return actions


def _match_keys(keys: list[str]) -> dict[str, str]:
    """The file's key for each known name, in any letter case. Other arrays are ignored, unless misspelled."""
    known, matches = {*_AXES, "format_version"}, dict[str, str]()
    for key in keys:
        if key.lower() in known and matches.setdefault(key.lower(), key) != key:
            raise InputError(f"the arrays {matches[key.lower()]} and {key} have the same name. Keep one.")
    for key in sorted(set(keys) - set(matches.values())):
        spelling = re.sub(r"(action_masks?|avail\w*_actions)", "masks", key.lower())
        for name in difflib.get_close_matches(spelling, known - matches.keys(), 1, 0.8):
            raise InputError(f"the array {key} is unknown, and {name} is missing. Rename it, or remove it.")
    return matches


def _validate_version(version: Array | None) -> None:
    if version is None:
        raise InputError(f"the array format_version is missing. Add format_version={FORMAT_VERSION}.")
    if version.ravel().tolist() != [FORMAT_VERSION]:
        is_newer = version.size == 1 and version.dtype.kind in "iuf" and version.item() > FORMAT_VERSION
        remedy = "Upgrade mafqi" if is_newer else "Store that number"
        raise InputError(
            f"format_version is {version.tolist()!r:.20}, and this mafqi reads {FORMAT_VERSION}. {remedy}."
        )


def _validate_shapes(readers: Mapping[str, ArrayReader]) -> dict[str, tuple[int, ...]]:
    """Each array's shape, without an extra last axis of length 1."""
    pairs = [pair for name in _PAIRED_AXES if readers.keys() & (pair := (name, f"next_{name}"))]
    lengths: dict[str, tuple[int, str]] = {}  # each axis's length, and the first array that had it
    shapes = {}
    for name in dict.fromkeys([*_REQUIRED, *(name for pair in pairs for name in pair)]):
        axes = _AXES[name]
        if name not in readers:
            raise InputError(f"the array {name} is missing. Add it, with axes {axes}.")
        shape, dtype = readers[name].shape, readers[name].dtype
        shapes[name] = shape = shape[:-1] if shape[len(axes) :] == (1,) else shape
        if len(shape) != len(axes) or min(shape) < 1 or dtype.kind not in "biuf":
            raise InputError(f"{name} is {dtype} of shape {shape}. It must be numbers with axes {axes}.")
        for axis, length in zip(axes, shape, strict=True):
            expected, source = lengths.setdefault(axis, (length, name))
            if length != expected:
                raise InputError(
                    f"{name} has {length} along its {axis} axis, but {source} has {expected}. "
                    "Make them agree."
                )
    return shapes


def _validate_values(arrays: Dataset, start: int) -> Dataset:
    arrays = {name: validate_array(name, array, start) for name, array in arrays.items()}
    for pair in [(name, f"next_{name}") for name in _PAIRED_AXES if name in arrays]:
        dtype = _select_dtype({arrays[name].dtype for name in pair})
        arrays |= {name: arrays[name].astype(dtype, copy=False) for name in pair}
    for prefix in ("", "next_") if "present" in arrays else ():  # an absent agent's observation is ignored
        arrays[f"{prefix}observations"][~arrays[f"{prefix}present"]] = 0
    actions = validate_actions(arrays, start)
    return arrays | {"actions": actions, "rewards": arrays["rewards"].astype(np.float64)}


def _select_dtype(dtypes: set[np.dtype[Any]]) -> np.dtype[Any]:
    """One dtype for an array and its next_ array, in which equal rows stay equal and no digits are lost."""
    if len(dtypes) == 1 and (dtype := next(iter(dtypes))).itemsize == 1:
        return dtype
    has_short_float = any(dtype.kind == "f" and dtype.itemsize <= 4 for dtype in dtypes)
    fits_float32 = has_short_float or all(dtype.itemsize <= 2 for dtype in dtypes)
    return np.dtype(np.float32 if fits_float32 else np.float64)
