"""The directory of another library's learner: scores and settings, but no policy. See docs/reports.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from mafqi.envs import Structure
from mafqi.envs.errors import InputError
from mafqi.runs.directory import INFO, SCORES_FORMAT, RunDirectory, Status
from mafqi.runs.files import translate_read_errors, write_text

SCORES_FORMAT_VERSION = 1


@dataclass
class ExternalInfo:
    """The contents of run.json. `env`, `env_args`, `gamma` and `fingerprint` are as `train` records them."""

    algo: str
    seed: int
    settings: dict[str, Any]  # the learner's own
    env: str
    env_args: dict[str, Any]  # from `encode_arguments`
    gamma: float
    structure: Structure | None
    fingerprint: dict[str, str]
    game_digest: str  # equals the `env object` digest of a run that `train` started from this game object
    versions: dict[str, str]
    status: Status = "running"
    error: str | None = None
    steps: int = 0
    format: str = SCORES_FORMAT
    format_version: int = SCORES_FORMAT_VERSION


@dataclass
class ExternalRun(RunDirectory):
    info: ExternalInfo

    @classmethod
    def find(cls, path: Path) -> "ExternalRun | None":
        """The run in `path`, or None if that directory has another format."""
        if not (path / INFO).is_file():
            return None
        with translate_read_errors(path / INFO):
            data = json.loads((path / INFO).read_text(encoding="utf-8-sig"))
            if not isinstance(data, dict) or data.get("format") != SCORES_FORMAT:
                return None
            if data["format_version"] > SCORES_FORMAT_VERSION:
                raise InputError(f"{path / INFO} was written by a later version of mafqi. Upgrade mafqi.")
            return cls(path, msgspec.convert(data, ExternalInfo))

    def write_info(self) -> None:
        write_text(self.path / INFO, msgspec.json.format(msgspec.json.encode(self.info)).decode() + "\n")
