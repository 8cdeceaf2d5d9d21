"""The sweep command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from tyro.conf import Suppress, arg

from mafqi.cli.commands import KeyValuePairs
from mafqi.cli.flags import parse_flags
from mafqi.config import Config
from mafqi.config.parsing import parse_arguments
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs.errors import InputError
from mafqi.sweeps.driver import sweep


@dataclass(frozen=True)
class Settings(Config):
    """The settings of every run."""

    env: Suppress[str] = ""
    algo: Suppress[str] = "vdn"
    seed: Suppress[int] = 0
    run_dir: Suppress[str | None] = None
    workers: int | None = None
    """Processes that step an outside env: none, since the runs fill the cores."""


@dataclass(frozen=True)
class SweepFlags:
    """Train envs x algorithms x seeds. Run again, it skips what is complete and resumes the rest."""

    envs: Annotated[tuple[str, ...] | None, arg(metavar="ENV [ENV ...]")] = None
    """Envs as train takes them. ladder is the seven continuous games."""
    algos: Annotated[tuple[str, ...] | None, arg(metavar="ALGO [ALGO ...]")] = None
    """Algorithms as train takes them: a name, or FILE.py:Class. By default vdn."""
    out: Annotated[Path | None, arg(metavar="DIR")] = None
    """The sweep's directory."""
    seeds: int | None = None
    """Runs of each algorithm on each env: 5."""
    first_seed: int | None = None
    """The seeds count up from this: 0."""
    instance_per_seed: bool = False
    """Set instance to the seed, in the envs that take an instance."""
    env_arg: KeyValuePairs = field(default_factory=list)
    """A parameter of every env, such as n_agents=4. May be repeated."""
    algo_arg: KeyValuePairs = field(default_factory=list)
    """A keyword argument of every algorithm. May be repeated."""
    network_arg: KeyValuePairs = field(default_factory=list)
    """A keyword argument of the network. May be repeated."""
    config: Annotated[Path | None, arg(metavar="FILE.toml")] = None
    """Read settings, and a grid of them, from a file. Flags override it."""
    jobs: int | None = None
    """Runs at a time: by default one per available core."""
    ray: Annotated[str | None, arg(metavar="HOST:PORT")] = None
    """Run on the Ray cluster at this address."""
    gpus_per_run: float | None = None
    """A run's fraction of a GPU under Ray: by default the GPUs are split evenly among the runs."""
    quiet: bool = False
    """Print only the runs that failed or diverged."""
    settings: Settings = field(default_factory=Settings)


def main(args: list[str], prog: str) -> int:
    flags = parse_flags(SweepFlags, args, prog)
    if flags.out is None:
        raise InputError("Name the sweep's directory with --out, such as --out runs/mine.")
    # A flag counts as given even at its default value: it overrides the config file, and identifies the cell.
    flag_names = [word[2:].partition("=")[0].replace("-", "_") for word in args if word.startswith("--")]
    values = vars(flags) | vars(flags.settings)
    given = {
        name: value for name, value in values.items() if name in flag_names or f"no_{name}" in flag_names
    }
    for group in ARGUMENT_FIELDS:
        name = group.removesuffix("s")
        given[group] = parse_arguments(given.pop(name, []), f"--{name.replace('_', '-')}")
    return int(any(outcome.status == "failed" for outcome in sweep(**given)))
