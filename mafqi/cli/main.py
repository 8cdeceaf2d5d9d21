"""The `mafqi` command. An InputError prints one line; any other exception keeps its traceback."""

import importlib
import os
import sys
import warnings

from mafqi import __version__
from mafqi.envs.errors import InputError, make_unknown_error

# name: module, function (args, prog), summary. Only the chosen command is imported.
COMMANDS = {
    "list": ("mafqi.cli.commands", "list_games", "the games and their structure"),
    "train": ("mafqi.cli.commands", "run_train", "train a team on a game or on your env"),
    "evaluate": ("mafqi.cli.commands", "run_evaluate", "score a run"),
    "export": ("mafqi.cli.commands", "run_export", "write a run's policy as ONNX or a torch.export program"),
    "diagnose": ("mafqi.cli.diagnose", "main", "is an env decomposable, and which algorithm suits it?"),
    "study": ("mafqi.cli.study", "main", "measure a claim of the theory"),
    "sweep": ("mafqi.cli.sweep", "main", "train envs x algorithms x seeds"),
    "report": ("mafqi.cli.report", "main", "a page, a table and figures from a directory of runs"),
}


def main(argv: list[str] | None = None, prog: str | None = None) -> int:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        code = _run_command((sys.argv[1:] if argv is None else argv) or ["--help"], prog)
        sys.stdout.flush()
    except InputError as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return getattr(interrupt, "exit_code", 130)
    except BrokenPipeError:
        if not _is_stdout_closed():  # the pipe belongs to an env
            raise
        return 141
    return code or 0


def _is_stdout_closed() -> bool:
    """Whether standard output is closed, as by `head`. If so, redirect it, or the exit flush fails."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False


def _run_command(argv: list[str], prog: str | None) -> int | None:
    name, *args = argv
    if name in COMMANDS:
        module, function, _ = COMMANDS[name]
        code: int | None = getattr(importlib.import_module(module), function)(args, prog or f"mafqi {name}")
        return code
    if name in ("-h", "--help"):
        lines = [f"  {command:<10}{summary}" for command, (_, _, summary) in COMMANDS.items()]
        print("usage: mafqi COMMAND [--help]\n", *lines, sep="\n")
    elif name == "--version":
        print(__version__)
    else:
        raise make_unknown_error("command", name, COMMANDS)
    return None
