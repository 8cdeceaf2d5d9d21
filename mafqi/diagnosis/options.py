"""Validates a diagnosis's options. It does not import torch, so an error is reported at once."""

import os
from pathlib import Path
from typing import Any

from mafqi.config import Config
from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.runs.directory import Run
from mafqi.runs.files import PathLike, check_replaceable

DEFAULT_STEPS, _MIN_STEPS, _MAX_STEPS = 40_000, 1000, 10_000_000
_PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def validate_options(
    env: object,
    env_args: dict[str, Any],
    gamma: float | None,
    seed: int,
    steps: int,
    workers: int | None,
    data: PathLike | None,
    policy: PathLike | None,
    plot: PathLike | None,
) -> Config:
    """Returns the settings that correspond to the options."""
    conflicts = {
        "Name an env with --env, such as --env decomp-v0, or give --data FILE.npz or --policy DIR.": not (
            env or data or policy
        ),
        "--data and --policy are two sources of transitions. Give one.": data and policy,
        "--policy uses the run's own env parameters and gamma. Drop --env-arg and --gamma.": (
            policy and (env_args or gamma is not None)
        ),
        "--env-arg needs an env. Add --env.": env_args and not env,
        f"--data {data}: the name must end in .npz.": data and Path(data).suffix.lower() != ".npz",
        f"--plot {plot}: the name must end in {' or '.join(_PLOT_SUFFIXES)}.": (
            plot and Path(plot).suffix.lower() not in _PLOT_SUFFIXES
        ),
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise InputError(message)
    if plot:
        path = Path(plot).expanduser()
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise InputError(f"--plot {plot} cannot be written. Name a file in a writable directory.")
        check_replaceable(path)
    if policy:
        Run.open(policy)
    return Config(
        env if isinstance(env, str) else "",
        env_args=env_args,
        gamma=gamma,
        seed=seed,
        steps=validate_integer("steps", steps, _MIN_STEPS, _MAX_STEPS),
        workers=workers,
        data=os.fspath(data or "replay"),
        device="cpu",
    )
