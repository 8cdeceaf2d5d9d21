"""Atomic writes, directory locks, and output files that never replace a user's file."""

import contextlib
import errno
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import filelock
import msgspec

from mafqi.envs.errors import InputError

LOCK = ".lock"
MANIFEST = ".mafqi-files"  # one line for each output written to its directory: the SHA-256 and the name

PathLike = str | os.PathLike[str]


class StorageError(InputError):
    """A full disk, or a directory that is not writable."""


@contextlib.contextmanager
def translate_read_errors(path: Path, *extra_errors: type[Exception]) -> Iterator[None]:
    """Turn the errors of reading a missing or corrupt file into an InputError."""
    errors: tuple[type[Exception], ...] = (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        msgspec.ValidationError,
    )
    errors += extra_errors
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy the whole run directory.") from None
    except PermissionError:
        raise InputError(f"Cannot read {path}: permission denied. Check its permissions.") from None
    except errors as error:
        detail = " ".join(str(error).split())[:200]
        raise InputError(
            f"{path} is damaged or belongs to another run ({detail}). Restore it from a backup."
        ) from None


@contextlib.contextmanager
def translate_write_errors(path: Path, *extra_errors: type[Exception]) -> Iterator[None]:
    """Turn the errors of writing to `path` into a StorageError with the matching remedy."""
    errors: tuple[type[Exception], ...] = (OSError, *extra_errors)
    try:
        yield
    except errors as error:
        cause, code = getattr(error, "strerror", None) or error, getattr(error, "errno", None)
        if code in (errno.EACCES, errno.EPERM, errno.EROFS):
            remedy = "Check the directory's permissions"
        elif code in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # safetensors gives no errno
            remedy = "Free some space"
        else:
            remedy = "Check the path"
        raise StorageError(f"Cannot write {path}: {cause}. {remedy}, or use another directory.") from None


@contextlib.contextmanager
def replace_atomically(path: Path, *extra_errors: type[Exception]) -> Iterator[Path]:
    """Yield a temporary file, which replaces `path` once it is complete and on disk."""
    temporary = path.with_name(f".mafqi-{secrets.token_hex(8)}.tmp")
    with translate_write_errors(path, *extra_errors):
        temporary.touch(exist_ok=False)
        try:
            mode = temporary.stat().st_mode
            yield temporary
            temporary.chmod(mode)  # safetensors makes its files private
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


@contextlib.contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create and lock a directory. The system releases the lock when the process exits for any reason."""
    with translate_write_errors(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path / LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"{path} is in use by another process. Choose another --run-dir, or --resume it later."
            ) from None
    with lock:
        yield


def hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def is_own_file(path: Path) -> bool:
    """Whether `replace_own_file` wrote `path`, and it is unchanged since."""
    manifest = path.with_name(MANIFEST)
    if path.is_symlink() or not (path.is_file() and manifest.is_file()):
        return False
    with translate_read_errors(manifest):
        return _format_entry(path, path.name) in manifest.read_bytes().splitlines()


def check_replaceable(path: Path) -> None:
    """Raise an InputError unless `path` is absent or mafqi's own. Call this before any slow work."""
    if os.path.lexists(path) and not is_own_file(path):
        raise InputError(
            f"{path} exists, and mafqi did not write it or it has changed since. "
            "Move or delete it, or choose another output path."
        )


@contextlib.contextmanager
def replace_own_file(path: Path) -> Iterator[Path]:
    """Like `replace_atomically`, for an output that the user names. Creates the parent directory."""
    check_replaceable(path)
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as temporary:
        yield temporary
        check_replaceable(path)  # the user may have saved a file there in the meantime
        # Appending before the rename is safe against both a kill and concurrent writers.
        with path.with_name(MANIFEST).open("ab") as manifest:
            manifest.write(_format_entry(temporary, path.name) + b"\n")


def remove_own_file(path: Path) -> None:
    """Delete `path` if it is mafqi's own, and otherwise leave it."""
    if is_own_file(path):
        with translate_write_errors(path):
            path.unlink(missing_ok=True)


def _format_entry(path: Path, name: str) -> bytes:
    return f"{hash_file(path)} {json.dumps(name)}".encode()
