"""Saving a session in its run directory, and restoring it."""

from dataclasses import asdict
from typing import Any

import msgspec

from mafqi.agents.runtime import use_float32
from mafqi.runs import directory, files
from mafqi.runs.directory import Run
from mafqi.runs.tensor_migration import migrate_checkpoint
from mafqi.runs.tensors import Tensors, add_prefix, read_tensors, select_prefix, write_tensors
from mafqi.training.session import Progress, Session


def save_checkpoint(run: Run, session: Session) -> None:
    """Each file is complete by itself, so a kill between two of them leaves one a checkpoint behind."""
    learner, steps = session.learner, session.progress.steps
    if steps:  # the config and the policy determine the start
        tensors = add_prefix("algorithm/", learner.algorithm.state_dict()) | add_prefix(
            "collector/", session.collector_state
        )
        if session.config.data == "replay":  # other buffers are filled again from their source
            tensors |= add_prefix("buffer/", learner.buffer.state_dict())
        for index, state in learner.optimizer.state_dict()["state"].items():
            tensors |= add_prefix(f"optimizer/{index}/", state)
        write_tensors(run.path / directory.CHECKPOINT, tensors, {"progress": asdict(session.progress)})
    run.info.steps = steps
    write_tensors(run.path / directory.POLICY, learner.algorithm.state_dict(), {"steps": steps})
    run.write_info()


def save_best_policy(run: Run, session: Session, score: float) -> None:
    """At once, and not with the next checkpoint, since a run that fails is the one that needs it."""
    steps = session.progress.steps
    write_tensors(run.path / directory.BEST_POLICY, session.learner.algorithm.state_dict(), {"steps": steps})
    run.info.best_step, run.info.best_score = steps, score
    run.write_info()


@use_float32()
def restore_checkpoint(run: Run, session: Session) -> None:
    """Bring a new `session` to the run's checkpoint."""
    path, learner = run.path / directory.CHECKPOINT, session.learner
    directory.remove_temporaries(run.path)
    if not (path.exists() or run.info.steps):
        if run.config.init_from:  # the source run may be gone
            with files.translate_read_errors(run.path / directory.POLICY, RuntimeError):
                learner.algorithm.load_state_dict(read_tensors(run.path / directory.POLICY)[0])
        return
    tensors, header = read_tensors(path)
    with files.translate_read_errors(path, RuntimeError):
        if header["format_version"] == 1:
            tensors = migrate_checkpoint(tensors, learner.algorithm, learner.buffer.num_envs)
        learner.algorithm.load_state_dict(select_prefix("algorithm/", tensors))
        if session.config.data == "replay":
            learner.buffer.load_state_dict(select_prefix("buffer/", tensors))
        if state := _nest_optimizer_state(select_prefix("optimizer/", tensors)):
            learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": state})
        session.collector_state = {
            name: x.clone() for name, x in select_prefix("collector/", tensors).items()
        }
        learner.collector.load_state_dict(session.collector_state)
        session.progress = msgspec.convert(header["progress"], Progress)


def _nest_optimizer_state(tensors: Tensors) -> dict[int, Any]:
    state: dict[int, Tensors] = {}
    for key, tensor in tensors.items():
        index, name = key.split("/")
        state.setdefault(int(index), {})[name] = tensor.clone()
    return state
