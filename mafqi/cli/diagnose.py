"""`mafqi diagnose`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated

import tyro

from mafqi.cli.commands import KeyValuePairs, guard_torch_import
from mafqi.cli.flags import parse_flags
from mafqi.config.parsing import parse_arguments
from mafqi.diagnosis.options import DEFAULT_STEPS, validate_options
from mafqi.diagnosis.text import format_diagnosis


@dataclass(frozen=True)
class DiagnoseFlags:
    """Is an env's reward a sum over its agents? Is its transition kernel? Which mixer is sufficient?"""

    env: str | None = None
    """A suite id (see `mafqi list`), MODULE:REGISTRY-ID, FILE.py:FACTORY or MODULE:FACTORY."""
    env_arg: KeyValuePairs = field(default_factory=list)
    """A parameter of the env, such as n_agents=4. May be repeated."""
    gamma: float | None = None
    """The discount of the trial runs: the game's own, which this also sets, or 0.95 in other envs."""
    seed: int = 0
    """Seeds the data, the fits and the trial runs."""
    steps: int = DEFAULT_STEPS
    """Transitions for the tests of additivity, and steps for each of four trial runs: 1,000 to 10,000,000."""
    workers: int | None = None
    """Processes that step an outside env: as many as save time. Results are the same."""
    data: Annotated[Path | None, tyro.conf.arg(metavar="FILE.npz")] = None
    """Use these logged transitions. With --env as well, the trial runs are evaluated by playing episodes."""
    policy: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Collect around this run's policy, in its env, and not by random play."""
    trust_code: bool = False
    """Let --policy execute the env and network code that the run names."""
    json: bool = False
    """Print one JSON object."""
    plot: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Draw the evidence to this .png, .pdf, .svg or .jpg file."""
    quiet: bool = False
    """Show no progress bar."""


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Keep what an env prints out of the JSON. Worker processes inherit the file descriptor."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def main(args: list[str], prog: str) -> None:
    options = asdict(parse_flags(DiagnoseFlags, args, prog))
    as_json, run_options = options.pop("json"), {name: options.pop(name) for name in ("trust_code", "quiet")}
    options["env_args"] = parse_arguments(options.pop("env_arg"))
    validate_options(**options)
    with guard_torch_import():
        from mafqi.diagnosis.core import diagnose

    with _redirect_stdout_to_stderr():
        result = diagnose(**options, **run_options)
    print(json.dumps(result) if as_json else format_diagnosis(result))
