"""Records the exact scores of another library's learner, for `mafqi report` and TensorBoard."""

import inspect
import os
import platform
import re
import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from mafqi import __version__
from mafqi.config import Config, usercode
from mafqi.config.env_source import open_env_source
from mafqi.config.imports import isolate_imports
from mafqi.config.parsing import encode_arguments, expand_home
from mafqi.envs import Game, Score, get_parameters, make_game, score
from mafqi.envs.checks import format_briefly, validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array
from mafqi.envs.registry import find_game_id
from mafqi.envs.scoring import PolicyFunction, QFunction
from mafqi.runs import files
from mafqi.runs.directory import EVALUATION_TAGS, Evaluation, Status
from mafqi.runs.external import ExternalInfo, ExternalRun
from mafqi.runs.fingerprint import compute_fingerprint, digest_object


class ScoreWriter:
    """Scores a learner's policy during its training, in the new directory `run_dir`.

    `game` is a game, or its name as `train` takes it, with its parameters in `env_args`. `algo` names the
    learner's column in a report, and `settings` are its own. `seed` also seeds the `episodes` of each score.
    The clock starts here, and is stopped while a policy is scored.
    """

    def __init__(
        self,
        run_dir: files.PathLike,
        game: Game | str,
        algo: str = "external",
        seed: int = 0,
        *,
        settings: Mapping[str, Any] | None = None,
        env_args: Mapping[str, Any] | None = None,
        episodes: int = 256,
    ) -> None:
        if not (isinstance(algo, str) and algo.strip()):
            raise InputError(f"algo must be the learner's name, such as 'ppo', not {format_briefly(algo)}.")
        self.game, config, fingerprint = open_game(game, env_args)
        self.episodes = self.game.check_batch_size("episodes", episodes, self.game.obs_dim)
        info = ExternalInfo(
            algo=algo.strip(),
            seed=validate_integer("seed", seed, 0, 2**63 - 1),
            settings=_encode_settings(settings),
            env=config.env,
            env_args=encode_arguments(config.env_args),
            gamma=self.game.gamma,
            structure=self.game.structure,
            fingerprint=fingerprint,
            game_digest=digest_object(self.game),
            versions={"mafqi": __version__, "python": platform.python_version()},
        )
        self.path = Path(expand_home(run_dir)).absolute()
        self.history: list[Evaluation] = []
        self._run = ExternalRun(self.path, info)
        self._start_times: Array = _read_clocks()
        self._event_path = self.path / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        _check_empty(self.path)  # a directory of the user's must not get a lock file
        with files.lock_directory(self.path):
            _check_empty(self.path)
            self._write_event(Event(file_version="brain.Event:2"))
            self.reopen()

    def add_score(self, step: int, policy: PolicyFunction, q: QFunction | None = None) -> Score:
        """Score `policy`, and `q` if given, as `mafqi.score` does. `step` counts steps of the whole team."""
        if self._run.info.status != "running":
            raise InputError("This ScoreWriter is closed. Call reopen() to add more scores.")
        step = validate_integer("step", step, self._run.info.steps)
        seconds, cpu_seconds = elapsed = _read_clocks() - self._start_times
        result = score(self.game, policy, q, episodes=self.episodes, seed=self._run.info.seed)
        row = {"step": step, "seconds": round(seconds, 3), "cpu_seconds": round(cpu_seconds, 3)}
        row |= {name: value for name, value in asdict(result).items() if value is not None}
        self.history = [*(earlier for earlier in self.history if earlier["step"] < step), row]
        self._run.write_history(self.history)
        event = Event(step=step)
        for name in row.keys() & EVALUATION_TAGS:
            event.summary.value.add(tag=EVALUATION_TAGS[name], simple_value=row[name])
        self._write_event(event)
        self._run.info.steps, self._start_times = step, _read_clocks() - elapsed
        return result

    def close(self) -> None:
        """Mark the run as finished. Until then, a report lists it as unfinished."""
        if self._run.info.status != "running":
            return
        if self.history:
            self._write_status("finished")
        else:
            self._write_status("failed", "The ScoreWriter was closed before any call of add_score().")

    def reopen(self) -> None:
        """Continue after `close`. The clock continues from the last score."""
        self._write_status("running")
        last = self.history[-1] if self.history else {}
        self._start_times = _read_clocks() - [last.get(name, 0) for name in ("seconds", "cpu_seconds")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif isinstance(error, Exception):
            self._write_status("failed", f"{type(error).__name__}: {error}")
        else:
            self._write_status("interrupted")

    def _write_status(self, status: Status, error: str | None = None) -> None:
        self._run.info.status, self._run.info.error = status, error
        self._run.write_info()

    def _write_event(self, event: Event) -> None:
        event.wall_time = time.time()
        with files.translate_write_errors(self.path), self._event_path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())


@isolate_imports()
def open_game(game: Game | str, env_args: Mapping[str, Any] | None) -> tuple[Game, Config, dict[str, str]]:
    """The game, with the `env`, `env_args` and fingerprint that `train` records for it."""
    if not isinstance(game, Game | str):
        raise InputError(
            f"game must be a game or its id, not {format_briefly(game)}. Pass env.unwrapped.game."
        )
    if isinstance(game, Game) and not env_args:
        game, env_args = _find_id_and_parameters(game) or (game, None)
    config = Config.of({"env": usercode.get_reference(game), "env_args": env_args or {}}).resolve_paths()
    opened = open_env_source(game, config.env_args).game
    if opened is None:
        raise InputError(f"{config.env} has no known Q* to score against. Give a game: see `mafqi list`.")
    if ":" not in config.env.removeprefix("mafqi:"):
        config.env_args.pop("gamma", None)  # recorded once, as the setting
    return opened, config, compute_fingerprint(config, {"env": game} if isinstance(game, Game) else {})


def _find_id_and_parameters(game: Game) -> tuple[str, dict[str, Any]] | None:
    """The arguments for which `make_game` returns an equal game, if its attributes reveal them."""
    if not (game_id := find_game_id(type(game))):
        return None
    defaults = get_parameters(type(game))
    values = {name: getattr(game, name, default) for name, default in defaults.items()}
    try:
        parameters = Config(
            env_args={name: v for name, v in values.items() if not np.array_equal(v, defaults[name])}
        ).env_args
        encode_arguments(parameters)
        is_equal = digest_object(make_game(game_id, **parameters)) == digest_object(game)
    except (ValueError, TypeError):
        return None
    return (game_id, parameters) if is_equal else None


def _encode_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise InputError(f"settings must be a dict of names and values, not {format_briefly(settings)}.")
    return {
        str(name): msgspec.to_builtins(value, enc_hook=_describe_object, str_keys=True)
        for name, value in (settings or {}).items()
    }


def _describe_object(value: Any) -> Any:
    """A JSON value without a memory address, which would differ between the seeds of one experiment."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))


def _check_empty(path: Path) -> None:
    with files.translate_write_errors(path):
        if path.is_file() or any(entry.name != files.LOCK for entry in path.glob("*")):
            raise InputError(f"{path} is not a new or empty directory. Choose another run_dir.")


def _read_clocks() -> Array:
    """The wall time, and the CPU time of this process."""
    return np.array([time.perf_counter(), time.process_time()])
