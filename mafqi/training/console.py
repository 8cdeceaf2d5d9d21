"""A run's console output: a progress bar, or plain lines when piped, and a closing summary."""

import math
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mafqi.config import imports, usercode
from mafqi.envs import GAMES
from mafqi.runs.directory import Evaluation, Run
from mafqi.training.assessment import format_assessment


class Console:
    def __init__(self, run: Run, steps: int, quiet: bool) -> None:
        self.run, self.quiet, self.total = run, quiet, run.config.steps or 0
        config, verb = run.config, f"Resuming at step {steps:,}:" if steps else "Training"
        problem = config.env or config.data
        self._print_line(f"{verb} {config.algo} on {problem} for {self.total:,} steps, in {run.path}")
        for note in run.info.notes:
            self._print_line(note)
        is_bar_disabled = quiet or not (_is_notebook() or (sys.stdout.isatty() and sys.stderr.isatty()))
        self._bar: tqdm[Any] = tqdm(
            total=self.total,
            initial=steps,
            unit="step",
            unit_scale=True,
            file=sys.stdout if _is_notebook() else sys.stderr,  # a notebook shows standard error in red
            dynamic_ncols=not _is_notebook(),
            disable=is_bar_disabled,
        )

    def advance(self, steps: int) -> None:
        self._bar.update(min(steps, self.total - self._bar.n))  # the last iteration may overshoot

    def warn(self, text: str) -> None:
        self._bar.write(f"warning: {text}", file=sys.stderr)

    def print_evaluation(self, row: Evaluation) -> None:
        if "return_mean" not in row:
            parts = [
                f"action agreement {row['action_agreement']:.1%}",
                f"held-out TD error {row['td_error']:.4g}",
            ]
        else:
            parts = [f"return {row['return_mean']:.4g}"]
            parts += [f"normalized regret {row['normalized_regret']:.4f}"] if "regret" in row else []
        if self._bar.disable:
            self._print_line(f"step {row['step']:,} of {self.total:,}: {', '.join(parts)}")
        else:  # 80 columns fit only one number
            self._bar.set_postfix_str(parts[-1].replace("normalized", "norm.").removeprefix("held-out "))

    def close(self) -> None:
        self._bar.close()

    def _print_line(self, line: str) -> None:
        if not self.quiet:
            print(line, flush=True)


def _is_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel.")


def format_evaluation(result: dict[str, Any]) -> list[str]:
    """An evaluation as lines of text."""

    def format_value(name: str, format_spec: str = ".4g") -> str:
        return "n/a" if result[name] is None else format(result[name], format_spec)

    if "return_mean" not in result:
        lines = [
            f"TD error           {format_value('td_error')} RMS, on held-out episodes",
            f"action agreement   {format_value('action_agreement', '.1%')} of the held-out actions",
        ]
        if (value := result.get("estimated_value")) is not None and math.isfinite(value):
            lines.append(
                f"estimated value    {value:.4g} +- {format_value('estimated_value_ci95', '.2g')} "
                "(discounted; an estimate by fitted Q evaluation, not a measured return)"
            )
        return lines
    lines = [
        f"return             {format_value('return_mean')} +- {format_value('return_ci95', '.2g')} "
        f"(95% interval, {result['episodes']:,.0f} episodes)"
    ]
    lines += [
        f"  {policy:<17}{format_value(f'{policy}_return')}"
        for policy in ("optimal", "random")
        if f"{policy}_return" in result
    ]
    if "success_rate" in result:
        lines.append(f"success rate       {format_value('success_rate', '.1%')}")
    if "regret" in result:
        lines += [
            f"regret             {format_value('regret')} +- {format_value('regret_ci95', '.2g')}",
            f"normalized regret  {format_value('normalized_regret', '.4f')} (0 is optimal, 1 is chance)",
            f"error against Q*   {format_value('q_rmse')} RMS, "
            f"where Q* has standard deviation {format_value('q_std')}",
        ]
    return lines


def format_summary(run: Run) -> str:
    """The last evaluation of a run that has ended, and the commands to try next."""
    history, quoted_path = run.history(), shlex.quote(str(run.path))
    evaluate = f"{format_command('evaluate')} {quoted_path}{_format_trust_flag(run)}"
    assessment, is_stopped = format_assessment(run), run.info.status == "stopped"
    lines = [
        f"\n{run.info.status.capitalize()} after {run.info.steps:,} steps in {run.info.seconds:.1f} s.",
        *format_evaluation(history[-1]),
        f"run directory      {run.path}",
        *([assessment] if assessment else []),
        "\nNext:",
        f"  {_format_python_call('evaluate', run) or evaluate}",
        f"  {_format_resume_command(run, None if is_stopped else 2 * run.info.steps)}",
        f"  {locate_program('tensorboard')} --logdir {quoted_path}",
    ]
    return "\n".join(lines)


def format_stop_message(run: Run) -> str:
    return (
        f"Stopped. The checkpoint is at step {run.info.steps:,}. Continue with: {_format_resume_command(run)}"
    )


def _format_resume_command(run: Run, steps: int | None = None) -> str:
    extra = [*(["sigma=..."] if run.info.own_sigma else []), *([f"steps={steps}"] if steps else [])]
    flags = f"{shlex.quote(str(run.path))}{f' --steps {steps}' if steps else ''}{_format_trust_flag(run)}"
    return _format_python_call("resume", run, *extra) or f"{format_command('train')} --resume {flags}"


def _format_python_call(function: str, run: Run, *extra: str) -> str | None:
    """The call to make in a notebook, or where the run needs Python objects, which no command can name."""
    references = run.config.get_code_references()
    object_arguments = [f"{name}=..." for name, reference in references.items() if reference.startswith("<")]
    is_registered = ":" not in run.config.env and run.config.env not in ("", *GAMES)  # only in this process
    if not (_is_notebook() or object_arguments or is_registered or "sigma=..." in extra):
        return None
    trust = any(usercode.is_user_code(r) and not r.startswith("<") for r in references.values())
    arguments = [repr(str(run.path)), *object_arguments, *extra, *(["trust_code=True"] if trust else [])]
    return f"mafqi.{function}({', '.join(arguments)})"


def _format_trust_flag(run: Run) -> str:
    return (
        " --trust-code" if any(map(usercode.is_user_code, run.config.get_code_references().values())) else ""
    )


def format_command(name: str) -> str:
    """The command in the form that this run was started with."""
    script = Path(sys.argv[0])
    if script.resolve() == imports.CHECKOUT / "train.py":
        return f"{locate_program('python')} {shlex.quote(str(script.with_name(f'{name}.py')))}"
    if script.name == "__main__.py":
        return f"{locate_program('python')} -m mafqi {name}"
    return f"{locate_program('mafqi')} {name}"


def locate_program(program: str) -> str:
    """A program of this environment, by its path if the environment is not activated."""
    path, found = Path(sys.executable).with_name(program), shutil.which(program)
    if (found and Path(found) == path) or not path.exists():
        return program
    is_below_cwd = path.is_relative_to(Path.cwd()) and path.parent != Path.cwd()
    return shlex.quote(str(path.relative_to(Path.cwd()) if is_below_cwd else path))
