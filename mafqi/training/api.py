"""Starting a run in a new directory, and resuming one."""

import math
import platform
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from mafqi import __version__
from mafqi.agents.data.collectors import Sigma
from mafqi.agents.data.replay import count_row_bytes
from mafqi.config import Config, usercode
from mafqi.config.derivation import get_derived_settings, record_derived_settings, reset_stale_settings
from mafqi.config.env_source import Env
from mafqi.config.imports import isolate_imports
from mafqi.config.parsing import expand_home
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs.errors import InputError
from mafqi.evaluation.loading import check_spec, find_code, require_trust
from mafqi.runs import directory as runs
from mafqi.runs.directory import Info, Run
from mafqi.runs.files import PathLike, lock_directory
from mafqi.runs.fingerprint import compute_fingerprint
from mafqi.runs.migration import read_config
from mafqi.runs.resuming import check_settings, verify_fingerprint
from mafqi.training import console
from mafqi.training.callbacks import Callback
from mafqi.training.checkpoints import restore_checkpoint
from mafqi.training.hparams import remove_status, write_status
from mafqi.training.initialization import get_inherited_settings, transfer_weights
from mafqi.training.session import Session
from mafqi.training.trainer import Trainer

_CODE_ARGUMENTS = ("env", "algo", "network")
_LIBRARIES = ("torch", "numpy", "gymnasium", "pettingzoo", "stable-baselines3", "tensorboard", "safetensors")


@isolate_imports()
def train(
    env: Env | None = None,
    algo: str | type | None = None,
    *,
    network: str | type | None = None,
    config: Config | PathLike | None = None,
    sigma: Sigma | None = None,
    callback: Callback | None = None,
    trust_code: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train in a new run directory. `settings` are the fields of `Config`, and override `config`.

    `env` may be a name, a game or a factory, and `algo` and `network` a name or a class. `callback` is
    called with a `CallbackInfo` after each iteration, and stops the run by returning False. `trust_code`
    permits the code that the run `init_from` names.
    """
    base = config.to_dict() if isinstance(config, Config) else read_config(config) if config else {}
    if isinstance(config, Config):  # its defaults, except algo, must not hide what init_from passes on
        base = {name: v for name, v in base.items() if name == "algo" or v != Config().to_dict()[name]}
    references, objects = _split_arguments(sigma, env=env, algo=algo, network=network)
    settings |= references
    settings |= get_inherited_settings(base | settings, trust_code)
    references, inherited_objects = _split_arguments(
        None, **{name: settings.get(name) for name in _CODE_ARGUMENTS}
    )
    settings, objects = settings | references, objects | inherited_objects
    requested = Config.of(base | settings).resolve_paths()
    if requested.run_dir:
        runs.check_unused(Path(requested.run_dir))
    fingerprint = compute_fingerprint(requested, objects)
    requested = reset_stale_settings(requested, settings, fingerprint)
    session = Session(requested, **objects)
    resolved = replace(session.config, **requested.get_code_references())  # type: ignore[arg-type]
    resolved = record_derived_settings(resolved, _find_derived(requested, resolved), fingerprint)
    resolved.to_toml()  # the last check that can fail, so that bad input creates no directory
    info = _make_info(session, fingerprint)
    if resolved.init_from:
        info.notes.append(transfer_weights(resolved, session.learner.algorithm, trust_code))
    problem = resolved.env or Path(resolved.data).stem
    label = f"{usercode.get_short_name(problem)}_{usercode.get_short_name(resolved.algo)}"
    path = Path(resolved.run_dir or runs.create_run_directory(f"{label}_seed{resolved.seed}"))
    run = Run(path, resolved, info)
    with lock_directory(path):
        runs.check_unused(path)
        _run_trainer(run, session, callback, quiet)
    if not quiet:
        print(console.format_summary(run))
    return run


@isolate_imports()
def resume(
    path: PathLike,
    *,
    env: Env | None = None,
    algo: str | type | None = None,
    network: str | type | None = None,
    trust_code: bool = False,
    allow_changes: bool = False,
    sigma: Sigma | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **changes: Any,
) -> Run:
    """Continue a run from its last checkpoint. A finished run stays as it is, unless `steps` is larger.

    Code that the run names is executed only with `trust_code`, or when it is passed as an argument. Code
    or data that has changed is refused, unless `allow_changes` is set.
    """
    Run.open(path)  # a wrong path must not get a lock file
    with lock_directory(Path(expand_home(path))):
        run = Run.open(path)  # again, now that no other process can be writing it
        given = {"env": env, "algo": algo, "network": network}
        for name, value in given.items():
            if value is None and usercode.is_python_object(getattr(run.config, name) or ""):
                given[name] = find_code(run, name, trust_code)
        references, objects = _split_arguments(sigma, **given)
        changes |= references
        for name, reference in run.config.get_code_references().items():
            if name not in changes:
                require_trust(reference, trust_code)
        config = Config.of(run.config.to_dict() | changes).resolve_paths()
        if "init_from" not in changes:  # only a record, whose path may resolve differently here
            config = replace(config, init_from=run.config.init_from)
        check_settings(run, config, objects)
        fingerprint = verify_fingerprint(run, config, objects, allow_changes)
        lacks_gpu = config.device == "cuda" and "device" not in changes and not torch.cuda.is_available()
        session = Session(replace(config, device="cpu") if lacks_gpu else config, **objects)
        check_spec(run, session.spec)
        restore_checkpoint(run, session)
        steps = session.progress.steps
        if session.total_steps < min(steps, run.config.steps or 0):
            raise InputError(f"The run has taken {steps:,} steps. Give --steps more than that.")
        if not (session.is_finished and run.info.status in ("finished", "diverged") and run.history()):
            resolved = replace(session.config, device=config.device, **config.get_code_references())  # type: ignore[arg-type]
            derived = _find_derived(config, resolved) - set(changes)
            run.config = record_derived_settings(resolved, derived, fingerprint)
            run.info.fingerprint = fingerprint
            _run_trainer(run, session, callback, quiet)
    if not quiet:
        print(console.format_summary(run))
    return run


def _run_trainer(run: Run, session: Session, callback: Callback | None, quiet: bool) -> None:
    remove_status(run.path)
    try:
        Trainer(run, session, callback, quiet).train()
    finally:
        write_status(run.path, run.info.status)


def _split_arguments(sigma: Sigma | None, **arguments: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """The setting for each argument that is given, and the arguments that are Python objects."""
    given = {name: value for name, value in arguments.items() if value is not None}
    references = {name: usercode.get_reference(value) for name, value in given.items()}
    objects = {name: value for name, value in given.items() if not isinstance(value, str)}
    return references, objects | ({"sigma": sigma} if sigma else {})


def _find_derived(requested: Config, resolved: Config) -> set[str]:
    filled = {
        name for name, v in asdict(requested).items() if v is None and getattr(resolved, name) is not None
    }
    filled |= {name for name in ARGUMENT_FIELDS if getattr(resolved, name) and not getattr(requested, name)}
    # A game's gamma may be given in env_args, and is then moved to the setting.
    return (filled | get_derived_settings(requested)) - (requested.env_args.keys() - resolved.env_args.keys())


def _make_info(session: Session, fingerprint: dict[str, str]) -> Info:
    versions = {"mafqi": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    game, q_max = session.source.game, session.q_max if math.isfinite(session.q_max) else None
    structure = game.structure if game else None
    return Info(
        session.spec.to_dict(),
        versions,
        _make_notes(session),
        structure,
        q_max,
        bool(session.sigma),
        fingerprint,
    )


def _make_notes(session: Session) -> list[str]:
    """The decisions that the run made on the user's behalf."""
    config, buffer = session.config, session.learner.buffer
    reward = (
        "The game returns one team reward"
        if session.source.game
        else f"The team's reward is the {config.team_reward} of the agents' rewards (--team-reward sum|mean)"
    )
    notes = [f"A return is the undiscounted total of an episode's rewards; targets use gamma {config.gamma}."]
    if config.data in ("replay", "uniform"):  # a log holds the team's reward already
        notes[0] = f"{reward}. {notes[0]}"
    if session.with_state:
        notes.append("The mixer reads the env's state().")
    elif session.learner.algorithm.state_encoder:
        notes.append("There is no state(), so the mixer reads the agents' concatenated observations.")
    if not config.bootstrap_truncation:
        notes.append(
            "The agents observe the time, so the env's time limit ends an episode (--bootstrap-truncation)."
        )
    names = (
        "network",
        "hidden_sizes",
        "td_lambda",
        "learning_rate",
        "n_envs",
        "collect_steps",
        "gradient_steps",
        "batch_size",
    )
    notes.append(f"Settings: {', '.join(f'{name}={getattr(config, name)}' for name in names)}.")
    megabytes = buffer.capacity * count_row_bytes(buffer.layout) / 1e6
    return [
        *notes,
        *session.notes,
        f"The buffer holds {buffer.capacity:,} rows, in {megabytes:,.0f} MB.",
    ]
