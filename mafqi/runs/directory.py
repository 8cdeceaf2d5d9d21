"""Run directories: plain data, written atomically. docs/runs.md gives the format."""

import contextlib
import csv
import io
import json
import re
import shlex
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from mafqi.config import Config
from mafqi.config.derivation import get_derived_settings
from mafqi.config.parsing import expand_home
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.config.usercode import get_short_name
from mafqi.envs import Structure
from mafqi.envs.errors import InputError
from mafqi.runs.files import LOCK, translate_read_errors, translate_write_errors, write_text
from mafqi.runs.files import PathLike as PathLike
from mafqi.runs.migration import FORMAT_1_VALUES, migrate_fingerprint, migrate_team, read_config

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = "mafqi-run"
SCORES_FORMAT = "mafqi-scores"  # a directory of mafqi.ScoreWriter
FORMAT_VERSION = 2
CONFIG, INFO, HISTORY = "config.toml", "run.json", "progress.csv"
POLICY, BEST_POLICY, CHECKPOINT = "policy.safetensors", "best.safetensors", "checkpoint.safetensors"
# The temporary files of `replace_atomically`, of format 1 and of the safetensors library.
_TEMPORARY_NAME = re.compile(r"\.(mafqi-[0-9a-f]{16}|\w+\.safetensors)\.tmp|\.tmp[0-9A-Za-z]{6}")
# The TensorBoard tag of each column of progress.csv.
EVALUATION_TAGS = {
    "return_mean": "eval/mean_reward",
    "length_mean": "eval/mean_ep_length",
    "success_rate": "eval/success_rate",
    "regret": "oracle/regret",
    "normalized_regret": "oracle/normalized_regret",
    "q_rmse": "oracle/q_rmse",
    "q_max_error": "oracle/q_max_error",
    "optimal_return": "oracle/optimal_return",
    "random_return": "oracle/random_return",
    "td_error": "eval/td_error",
    "action_agreement": "eval/action_agreement",
    "estimated_value": "eval/estimated_value",
}

Status = Literal["running", "interrupted", "stopped", "finished", "diverged", "failed"]
Evaluation = dict[str, float]


@dataclass
class Info:
    """The contents of run.json. A run that was killed still says "running"."""

    team: dict[str, Any]  # from TeamSpec.to_dict
    versions: dict[str, str]
    notes: list[str]
    structure: Structure | None = None
    q_max: float | None = None
    own_sigma: bool = False
    fingerprint: dict[str, str] = field(default_factory=dict)  # component name: digest
    settings: dict[str, Any] = field(default_factory=dict)  # restores a key that config.toml has lost
    status: Status = "running"
    error: str | None = None
    steps: int = 0
    seconds: float = 0.0
    evaluation_seconds: float = 0.0  # the part of `seconds` that evaluations took
    best_step: int | None = None  # of the evaluation whose weights are in best.safetensors
    best_score: float | None = None  # its return, or in a game its negative regret
    format: str = FORMAT
    format_version: int = FORMAT_VERSION


@dataclass
class RunDirectory:
    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    def history(self) -> list[Evaluation]:
        """One row per evaluation, oldest first."""
        if not (self.path / HISTORY).exists():
            return []
        with translate_read_errors(self.path / HISTORY):
            rows = csv.DictReader(io.StringIO((self.path / HISTORY).read_text(encoding="utf-8-sig")))
            history = [{name: float(value) for name, value in row.items()} for row in rows]
            return [row | {"step": int(row["step"])} for row in history]

    def write_history(self, history: list[Evaluation]) -> None:
        if not history:
            with translate_write_errors(self.path):
                (self.path / HISTORY).unlink(missing_ok=True)
            return
        table = io.StringIO()
        columns = list(dict.fromkeys(name for row in history for name in row))
        writer = csv.DictWriter(table, columns, restval="nan", lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        write_text(self.path / HISTORY, table.getvalue())


@dataclass
class Run(RunDirectory):
    config: Config = field(repr=False)
    info: Info = field(repr=False)

    @classmethod
    def open(cls, path: PathLike) -> "Run":
        path = Path(expand_home(path))
        if not (path / INFO).is_file():
            raise InputError(
                f"{path} is not a run directory: it has no {INFO}. Give the one that train printed."
            )
        with translate_read_errors(path / INFO):
            data = json.loads((path / INFO).read_text(encoding="utf-8-sig"))
            if isinstance(data, dict) and data.get("format") == SCORES_FORMAT:
                raise InputError(
                    f"{path} holds only the scores of another library's learner ({data['algo']!r}), and no "
                    "policy. Load or resume it in that library, or compare it with `mafqi report`."
                )
            check_format(path / INFO, data)
            info = msgspec.convert(data, Info)
        settings = FORMAT_1_VALUES | info.settings | read_config(path / CONFIG, info.format_version)
        try:
            config = Config.of(settings)
        except InputError as error:
            raise InputError(f"In {path / CONFIG}: {error}") from None
        if info.format_version == 1:
            with translate_read_errors(path / INFO):
                info.fingerprint = migrate_fingerprint(data, config)
                info.team = migrate_team(info.team)
        return cls(path, config, info)

    @property
    def derived_settings(self) -> set[str]:
        """The names of the settings that mafqi derived, as opposed to those that the user gave."""
        return get_derived_settings(self.config)

    def plot_learning_curve(self) -> "Figure":
        """The evaluations against the step. A notebook displays this figure for a run."""
        from mafqi.figures import plot_learning_curve

        algo, env = map(get_short_name, (self.config.algo, self.config.env or Path(self.config.data).name))
        title = f"{algo} on {env}: {self.info.status} at step {self.info.steps:,}"
        return plot_learning_curve(self.history(), title, self.info.best_step)

    def _repr_png_(self) -> bytes | None:
        if not self.history():
            return None
        image = io.BytesIO()
        self.plot_learning_curve().savefig(image, format="png")
        return image.getvalue()

    def write_config(self) -> None:
        write_text(self.path / CONFIG, self.config.to_toml())

    def write_info(self) -> None:
        """Writes the current format, so call `write_config` first on a run of an earlier one."""
        excluded = (*ARGUMENT_FIELDS, "run_dir")
        self.info.settings = {name: v for name, v in asdict(self.config).items() if name not in excluded}
        self.info.format_version = FORMAT_VERSION
        write_text(self.path / INFO, msgspec.json.format(msgspec.json.encode(self.info)).decode() + "\n")


def check_format(path: Path, header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise InputError(f"{path} was not written by mafqi. Give a directory that train created.")
    if (version := int(header["format_version"])) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this mafqi reads up to {FORMAT_VERSION}. Upgrade mafqi."
        )


def remove_temporaries(run_directory: Path) -> None:
    """Delete the temporary files that a kill left behind, which may be as large as a checkpoint."""
    with translate_write_errors(run_directory):
        for path in list(filter(_is_temporary, run_directory.iterdir())):
            path.unlink()


def _is_temporary(path: Path) -> bool:
    return _TEMPORARY_NAME.fullmatch(path.name) is not None


def check_unused(path: Path) -> None:
    """A new run needs an empty directory, or one whose run was killed before it wrote run.json."""
    with translate_write_errors(path):
        if path.is_file():
            raise InputError(f"{path} is a file. Give --run-dir a new directory.")
        names = {entry.name for entry in path.glob("*") if not _is_temporary(entry)}
        # Only a config that mafqi saved shows that the other files are its own.
        is_own = {LOCK, CONFIG} <= names and b"# Saved by mafqi" in (path / CONFIG).read_bytes()
    if INFO in names:
        raise InputError(
            f"{path} already holds a run. Continue it with --resume {shlex.quote(str(path))}, "
            "or choose another --run-dir."
        )
    if names - ({LOCK, CONFIG, POLICY} if is_own else {LOCK}):
        raise InputError(f"{path} is not empty, and has no run to --resume. Choose another --run-dir.")


def create_run_directory(label: str) -> Path:
    stem = f"{label}_{datetime.now():%Y%m%d-%H%M%S}"
    with translate_write_errors(Path("runs")):
        Path("runs").mkdir(exist_ok=True)
    for attempt in count():
        path = Path("runs", f"{stem}-{attempt}" if attempt else stem)
        with translate_write_errors(path), contextlib.suppress(FileExistsError):
            path.mkdir()
            return path
    raise AssertionError
