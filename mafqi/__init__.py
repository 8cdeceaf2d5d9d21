"""Cooperative multi-agent games with exact optimal values, and value-decomposition learners."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

# A checkout without symlinks (Windows, a zip) keeps envs/ and agents/ only beside this package.
if not (Path(__file__).parent / "envs").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

from mafqi.envs import (
    Game,
    PlantedGame,
    Score,
    Structure,
    from_dict_policy,
    from_sb3,
    make_game,
    register_game,
    score,
)
from mafqi.envs.errors import InputError

if TYPE_CHECKING:
    from mafqi.agents.algorithms import IQL, OWQMIX, PQN, QFIX, QMIX, QPLEX, QTRAN, VDN, HystereticQPLEX
    from mafqi.agents.algorithms.base import Algorithm, AlgorithmContext, Mixer
    from mafqi.agents.data.batch import Batch, Inputs
    from mafqi.config import Config
    from mafqi.diagnosis.core import diagnose
    from mafqi.evaluation.api import evaluate
    from mafqi.evaluation.exporting import export
    from mafqi.evaluation.loading import load
    from mafqi.evaluation.recording import LogRecorder, write_log
    from mafqi.reports.writer import report
    from mafqi.runs.score_writer import ScoreWriter
    from mafqi.sweeps.driver import sweep
    from mafqi.training.api import resume, train
    from mafqi.training.callbacks import CallbackInfo

# Imported on first use, because most of them load torch.
_LAZY = {
    "Config": "mafqi.config",
    **dict.fromkeys(("Algorithm", "AlgorithmContext", "Mixer"), "mafqi.agents.algorithms.base"),
    **dict.fromkeys(
        ("HystereticQPLEX", "IQL", "OWQMIX", "PQN", "QFIX", "QMIX", "QPLEX", "QTRAN", "VDN"),
        "mafqi.agents.algorithms",
    ),
    **dict.fromkeys(("Batch", "Inputs"), "mafqi.agents.data.batch"),
    "ScoreWriter": "mafqi.runs.score_writer",
    "CallbackInfo": "mafqi.training.callbacks",
    **dict.fromkeys(("LogRecorder", "write_log"), "mafqi.evaluation.recording"),
    "diagnose": "mafqi.diagnosis.core",
    "evaluate": "mafqi.evaluation.api",
    "export": "mafqi.evaluation.exporting",
    "load": "mafqi.evaluation.loading",
    "report": "mafqi.reports.writer",
    "resume": "mafqi.training.api",
    "sweep": "mafqi.sweeps.driver",
    "train": "mafqi.training.api",
}

__all__ = [
    "IQL",
    "OWQMIX",
    "PQN",
    "QFIX",
    "QMIX",
    "QPLEX",
    "QTRAN",
    "VDN",
    "Algorithm",
    "AlgorithmContext",
    "Batch",
    "CallbackInfo",
    "Config",
    "Game",
    "HystereticQPLEX",
    "InputError",
    "Inputs",
    "LogRecorder",
    "Mixer",
    "PlantedGame",
    "Score",
    "ScoreWriter",
    "Structure",
    "diagnose",
    "evaluate",
    "export",
    "from_dict_policy",
    "from_sb3",
    "load",
    "make_game",
    "register_game",
    "report",
    "resume",
    "score",
    "sweep",
    "train",
    "write_log",
]


def __getattr__(name: str) -> Any:
    if name in ("figures", "sb3", "theory"):  # submodules, which load Matplotlib or torch
        return importlib.import_module(f"mafqi.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'mafqi' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
