"""The settings and the final status of a run, for TensorBoard's HParams tab."""

import contextlib
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams

from mafqi.config import Config
from mafqi.config.settings import ARGUMENT_FIELDS, REFERENCE_FIELDS
from mafqi.envs import Game
from mafqi.runs.files import StorageError, replace_atomically, translate_write_errors

_METRICS = ("eval/mean_reward", "oracle/normalized_regret", "oracle/q_rmse")
_GAME_PARAMETERS = ("state_dim", "instance", "max_cycles", "observe", "coupling")
_EVENT_FILES = "events.out.tfevents.*"
_STATUS_SUFFIX = ".status"
_STATUS_CODES = {
    "finished": api_pb2.STATUS_SUCCESS,
    "stopped": api_pb2.STATUS_SUCCESS,
    "failed": api_pb2.STATUS_FAILURE,
    "diverged": api_pb2.STATUS_FAILURE,
}


def make_summaries(config: Config, n_agents: int, game: Game | None) -> list[Any]:
    """The same keys and types in every run, because TensorBoard takes its columns from an arbitrary one."""
    settings: dict[str, Any] = asdict(config) | {"n_agents": n_agents}
    for name in REFERENCE_FIELDS:  # without their directories, which differ between machines
        if Path(settings[name] or "").is_absolute():
            settings[name] = Path(settings[name]).name
    settings |= {name: repr(dict(sorted(settings[name].items()))) for name in ARGUMENT_FIELDS}
    del settings["run_dir"], settings["workers"], settings["checkpoint_seconds"]
    settings |= {f"game/{name}": str(getattr(game, name, "")) for name in _GAME_PARAMETERS}
    # A bool would be stored as a number.
    values = {name: v if type(v) in (int, float, str) else json.dumps(v) for name, v in settings.items()}
    experiment, session_start, _ = hparams(values, dict.fromkeys(_METRICS, 0.0))  # the third claims success
    return [experiment, session_start]


def write_status(run_directory: Path, status: str) -> None:
    """TensorBoard keeps the first status that it reads, so the status has a file that a resume can delete."""
    event_files = sorted(run_directory.glob(_EVENT_FILES))
    if status not in _STATUS_CODES or not event_files:
        return
    end = plugin_data_pb2.SessionEndInfo(status=_STATUS_CODES[status], end_time_secs=time.time())
    event = Event(wall_time=time.time())
    event.summary.value.add(
        tag=metadata.SESSION_END_INFO_TAG,
        metadata=metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(session_end_info=end)),
        tensor=metadata.NULL_TENSOR,
    )
    path = Path(f"{event_files[-1]}{_STATUS_SUFFIX}")
    # A full disk must not mask the error that ended the run.
    with (
        contextlib.suppress(StorageError),
        replace_atomically(path) as temporary,
        temporary.open("wb") as file,
    ):
        RecordWriter(file).write(event.SerializeToString())


def remove_status(run_directory: Path) -> None:
    with translate_write_errors(run_directory):
        for path in run_directory.glob(_EVENT_FILES + _STATUS_SUFFIX):
            path.unlink()
