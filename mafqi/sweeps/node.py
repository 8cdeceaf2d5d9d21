"""A worker on a cluster node. It trains in a temporary directory, and exchanges files with the driver."""

import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mafqi import __version__
from mafqi.config import Config
from mafqi.envs.errors import InputError
from mafqi.runs import Run
from mafqi.runs.directory import CONFIG, INFO
from mafqi.sweeps.jobs import LOG_SUFFIX, Job, add_suffix
from mafqi.sweeps.worker import Worker

FileContents = dict[str, bytes]
_EVENT_PREFIX = "events.out.tfevents."


@dataclass
class Update:
    error: str | None = None  # as from `Worker.poll_error`
    files: FileContents = field(default_factory=dict)  # the run's files that have changed
    events: dict[str, tuple[int, bytes]] = field(default_factory=dict)  # an offset, and the bytes from there
    log: bytes = b""


class Node:
    def __init__(self, threads: int, driver_directory: Path, hide_gpus: bool) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="mafqi-")
        self._root = Path(self._temporary.name).resolve()
        self._run_directory = self._root / "job" / "run"
        working_directory = self._mirror_directory(driver_directory)
        # Ray puts the driver's directory on the path. The files that were sent must take precedence.
        sys.path.insert(0, str(working_directory))
        self._worker = Worker(threads, working_directory, hide_gpus)
        self._sent_stats: dict[str, tuple[int, ...]] = {}

    def check_version(self, version: str) -> Update:
        if version != __version__:
            raise InputError(f"A node has mafqi {__version__}, and the driver has {version}.")
        return Update()

    def start_job(self, job: Job, run_files: FileContents, *source_files: FileContents) -> Update:
        """`source_files` are the contents of `job.sources`, in the same order."""
        sources = {}
        node_paths: dict[str, str] = {}
        for (component, source), files in zip(job.sources.items(), source_files, strict=True):
            sources[component] = replace(source, root=(root := self._mirror_directory(source.root)))
            _write_files(root, files)
            node_paths |= {str(source.root / name): str(root / name) for name in [*files, ""]}
        self._driver_paths = {node_path: driver_path for driver_path, node_path in node_paths.items()}
        shutil.rmtree(self._run_directory.parent, ignore_errors=True)
        _write_files(self._run_directory, run_files)
        if run_files:
            (self._run_directory / CONFIG).write_bytes(self._export_config(node_paths))
        self._sent_stats = _stat_files(self._run_directory)
        self._event_offsets: dict[str, int] = {}
        self._worker.start_job(
            Job(self._run_directory, _relocate_config(job.config, node_paths), sources, job.record)
        )
        return Update()

    def poll(self) -> Update:
        """Wait up to a second for the job to end. Return every new checkpoint, in case this node dies."""
        deadline = time.monotonic() + 1
        while (error := self._worker.poll_error()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        update = self._collect_changes()
        if error is not None:
            for node_path, driver_path in self._driver_paths.items():
                error = error.replace(node_path, driver_path)
            log = add_suffix(self._run_directory, LOG_SUFFIX)
            update.error, update.log = error, log.read_bytes() if log.exists() else b""
        return update

    def stop(self) -> Update:
        """Save the active run, and delete the temporary directory."""
        self._worker.close()
        update = self._collect_changes()
        self._temporary.cleanup()
        return update

    def _collect_changes(self) -> Update:
        update, directory = Update(), self._run_directory
        for path in directory.glob(f"{_EVENT_PREFIX}*"):
            with path.open("rb") as file:
                offset = file.seek(self._event_offsets.get(path.name, 0))
                if content := file.read():
                    update.events[path.name], self._event_offsets[path.name] = (offset, content), file.tell()
        info_stat = _stat_files(directory).get(INFO)  # it is written last at every checkpoint
        if info_stat and info_stat != self._sent_stats.get(INFO):
            # It is read first, so that it never claims more steps than the other files hold.
            update.files[INFO] = (directory / INFO).read_bytes()
            stats = _stat_files(directory) | {INFO: info_stat}
            for name in stats.keys() - {INFO}:
                if stats[name] != self._sent_stats.get(name):
                    update.files[name] = (directory / name).read_bytes()
            update.files[CONFIG], self._sent_stats = self._export_config(self._driver_paths), stats
        return update

    def _export_config(self, paths: dict[str, str]) -> bytes:
        return _relocate_config(Run.open(self._run_directory).config, paths).to_toml().encode()

    def _mirror_directory(self, path: Path) -> Path:
        """The local directory for the driver's `path`. Relative paths between such directories still hold."""
        directory = self._root / "files" / path.relative_to(path.anchor)
        directory.mkdir(parents=True, exist_ok=True)
        return directory


def read_run_files(run_directory: Path) -> FileContents:
    return {name: (run_directory / name).read_bytes() for name in _stat_files(run_directory)}


def _relocate_config(config: Config, paths: dict[str, str]) -> Config:
    """Replace the keys of `paths` with their values, in references and in arguments at any depth."""

    def relocate(value: Any) -> Any:
        if isinstance(value, str):
            module, _, name = value.rpartition(":")
            return f"{paths[module]}:{name}" if module in paths else paths.get(value, value)
        if isinstance(value, dict):
            return {key: relocate(item) for key, item in value.items()}
        return type(value)(map(relocate, value)) if isinstance(value, list | tuple) else value

    return Config.of(relocate(config.to_dict()))


def _stat_files(directory: Path) -> dict[str, tuple[int, ...]]:
    """The inode, modification time and size of each file that is sent whole."""
    paths = [
        path for path in directory.glob("[!.]*") if path.is_file() and not path.name.startswith(_EVENT_PREFIX)
    ]
    return {path.name: ((stat := path.stat()).st_ino, stat.st_mtime_ns, stat.st_size) for path in paths}


def _write_files(directory: Path, files: FileContents) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)
