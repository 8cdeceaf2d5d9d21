"""Short runs, and readers for their files."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mafqi
from mafqi.cli import main
from mafqi.training.tensorboard_logger import TensorBoardLogger

SHORT_RUN_CONFIG = {
    "steps": 400,
    "collect_steps": 40,
    "n_envs": 4,
    "gradient_steps": 4,
    "batch_size": 32,
    "hidden_sizes": (8,),
    "eval_every": 200,
    "eval_episodes": 2,
}
SMALL_GAME = {"n_agents": 2, "max_cycles": 7}  # episodes straddle the iterations
WALK_ENV = f"{Path(__file__).with_name('walk_env.py')}:make_env"


@pytest.fixture(autouse=True)
def skip_final_figure(request, monkeypatch):
    """The final figure takes longer than a short run, so only tests that request `draws_figure` draw it."""
    if "draws_figure" not in request.fixturenames:
        monkeypatch.setattr(TensorBoardLogger, "log_figure", lambda self: None)


@pytest.fixture
def draws_figure():
    pass


def train_short(directory="run", env="decomp-v0", **settings):
    env_args = SMALL_GAME if env == "decomp-v0" else {}
    return mafqi.train(
        env, **{"run_dir": directory, "quiet": True, "env_args": env_args} | SHORT_RUN_CONFIG | settings
    )


def train_until(step, directory="run", env="decomp-v0", **settings):
    """Train up to `step`, and stop there as Ctrl-C would."""

    def raise_interrupt(session):
        if session.progress.steps >= step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_short(directory, env, callback=raise_interrupt, **settings)


def make_flags(**settings):
    """The short run's settings as a command line."""
    arguments = []
    for name, value in (SHORT_RUN_CONFIG | settings).items():
        arguments += [
            f"--{name.replace('_', '-')}",
            *map(str, value if isinstance(value, tuple) else [value]),
        ]
    return arguments


def assert_input_error(capsys, *args):
    """Assert that the command rejects `args` with a one-line error, and return it."""
    capsys.readouterr()
    assert main([*map(str, args)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and err.count("\n") == 1
    return err


def read_tensors(directory, name="checkpoint"):
    return {key: array.tobytes() for key, array in load_file(Path(directory, f"{name}.safetensors")).items()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def read_events(directory):
    return EventAccumulator(str(directory)).Reload()


def read_curve(directory, tag):
    return [(point.step, point.value) for point in read_events(directory).Scalars(tag)]
