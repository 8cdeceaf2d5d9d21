"""The train, evaluate, export and list commands. Torch is imported only after the flags are validated."""

import contextlib
import gc
import json
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from mafqi.cli.flags import get_changed_fields, parse_flags
from mafqi.config import Config
from mafqi.config.parsing import parse_arguments
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs import GAMES, make_game
from mafqi.envs.errors import InputError
from mafqi.runs import Run
from mafqi.runs.migration import read_config
from mafqi.training.console import format_evaluation
from mafqi.training.interrupts import handle_signals

KeyValuePairs = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="KEY=VALUE")]


@contextlib.contextmanager
def guard_torch_import() -> Iterator[None]:
    """Wrap the import of torch, which may crash on KeyboardInterrupt and produces no garbage."""
    if "torch" in sys.modules:  # freezing the caller's objects would make native libraries report leaks
        yield
        return
    gc.disable()
    try:
        with handle_signals(signal.SIG_DFL, signal.SIGINT):
            yield
    finally:
        gc.freeze()
        gc.enable()


@dataclass(frozen=True)
class TrainFlags:
    """Train a team of agents with MA-FQI, in a new run directory."""

    settings: Config = field(default_factory=Config)
    env_arg: KeyValuePairs = field(default_factory=list)
    """A parameter of the env, such as n_agents=4. May be repeated."""
    algo_arg: KeyValuePairs = field(default_factory=list)
    """A keyword argument of the algorithm. May be repeated."""
    network_arg: KeyValuePairs = field(default_factory=list)
    """A keyword argument of the network. May be repeated."""
    config: Annotated[Path | None, tyro.conf.arg(metavar="FILE.toml")] = None
    """Read the settings from a file. Flags override it."""
    resume: Annotated[Path | None, tyro.conf.arg(metavar="DIR")] = None
    """Continue a run from its last checkpoint. With a larger --steps, extend it."""
    trust_code: bool = False
    """Let --resume or --init-from execute the env, algorithm and network code that the run names."""
    allow_changes: bool = False
    """Let --resume continue although the run's code or data has changed."""
    quiet: bool = False
    """Print only warnings and errors."""


def run_train(args: list[str], prog: str) -> None:
    flags = parse_flags(TrainFlags, args, prog)
    if flags.resume and flags.config:
        raise InputError("--resume uses the run's own config. Drop --config.")
    # A flag that equals its default is given all the same.
    named = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    settings = {name: value for name, value in asdict(flags.settings).items() if name in named}
    settings |= get_changed_fields(flags.settings, Config())
    base = (
        Run.open(flags.resume).config
        if flags.resume
        else Config.of(read_config(flags.config) if flags.config else {})
    )
    for name in ARGUMENT_FIELDS:
        flag = name.removesuffix("s")
        settings[name] = getattr(base, name) | parse_arguments(
            getattr(flags, flag), f"--{flag.replace('_', '-')}"
        )
    with guard_torch_import():
        from mafqi.training import api as training

    if flags.resume:
        training.resume(
            flags.resume,
            trust_code=flags.trust_code,
            allow_changes=flags.allow_changes,
            quiet=flags.quiet,
            **settings,
        )
    else:
        training.train(config=flags.config, trust_code=flags.trust_code, quiet=flags.quiet, **settings)


@dataclass(frozen=True)
class EvaluateFlags:
    """Score a run's greedy policy on fresh episodes."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """The run directory."""
    which: Literal["final", "best"] = "final"
    """The last policy, or the best one that the run evaluated."""
    episodes: int | None = None
    """1,000 in a game, 100 in an outside env."""
    seed: int = 0
    """Seeds the episodes."""
    json: bool = False
    """Print one JSON object."""
    gif: Path | None = None
    """Draw one episode to this file."""
    plot: Path | None = None
    """Draw the learned values and policy beside the optimal ones, to this file."""
    save_data: Path | None = None
    """Log the transitions of as many episodes to this .npz file."""
    epsilon: float = 0.0
    """Each agent's probability of a random action in the logged episodes."""
    trust_code: bool = False
    """Execute the env, algorithm and network code that the run names."""
    env: str | None = None
    """The env factory, if its file has moved, or another env with the same spaces."""
    algo: str | None = None
    """The algorithm, if its file has moved."""
    network: str | None = None
    """The network, if its file has moved."""
    env_arg: KeyValuePairs = field(default_factory=list)
    """Override a parameter of the env, such as max_cycles=100. May be repeated."""


def run_evaluate(args: list[str], prog: str) -> None:
    options = asdict(parse_flags(EvaluateFlags, args, prog))
    as_json = options.pop("json")
    options["env_args"] = parse_arguments(options.pop("env_arg"))
    Run.open(options["path"])
    with guard_torch_import():
        from mafqi.evaluation import api as evaluation

    # Keep what an env prints out of the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        result = evaluation.evaluate(**options)
    heading = f"{result['algo']} on {result['env']}, after {result['env_steps']:,} steps"
    print(json.dumps(result) if as_json else "\n".join([heading, *format_evaluation(result)]))


@dataclass(frozen=True)
class ExportFlags:
    """Write a run's greedy policy to a file that needs neither mafqi nor your code."""

    path: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """The run directory."""
    out: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """FILE.onnx for ONNX, or FILE.pt2 for a torch.export program."""
    which: Literal["final", "best"] = "final"
    """The last policy, or the best one that the run evaluated."""
    trust_code: bool = False
    """Execute the network code that the run names."""
    network: str | None = None
    """The network, if its file has moved."""


def run_export(args: list[str], prog: str) -> None:
    options = asdict(parse_flags(ExportFlags, args, prog))
    Run.open(options["path"])
    with guard_torch_import():
        from mafqi.evaluation.exporting import export

    print(f"Wrote {export(**options)}")


@dataclass(frozen=True)
class ListFlags:
    """List the games, with what is additive in each and the class of its Q*."""


def list_games(args: list[str], prog: str) -> None:
    parse_flags(ListFlags, args, prog)
    rows = [("game", "agents", "additive reward", "additive kernel", "Q*", "question")]
    for name in GAMES:
        game = make_game(name)
        assert game.structure is not None
        additive = [
            "yes" if flag else "no"
            for flag in (game.structure.reward_additive, game.structure.transition_additive)
        ]
        rows.append(
            (name, str(game.n_agents), additive[0], additive[1], game.structure.q_class, game.question)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
