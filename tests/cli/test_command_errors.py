"""Invalid input gets one line, and any other fault keeps its traceback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from run_tools import assert_input_error


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--env decomp", "Did you mean 'decomp-v0'?"),
        ("--algo qmx", "Did you mean 'qmix'?"),
        ("--step 5", "Did you mean '--steps'?"),
        ("--env-arg n_agent=3", "Did you mean 'n_agents'?"),
        ("--n-agents 3", "--env-arg n_agents="),
        ("--env-arg n_agents", "KEY=VALUE"),
        ("--env-arg n_agents=3 state_dim=2", "Unexpected 'state_dim=2'"),
        ("--env-arg n_agents=999", "n_agents must be"),
        ("--algo-arg width", "--algo-arg takes KEY=VALUE"),
        ("--network cn", "Did you mean 'cnn'?"),
        ("--data absent.npz", "There is no file"),
        ("--steps", "--steps"),
        ("--steps 0", "steps cannot be 0"),
        ("--steps 1.5", "steps cannot be 1.5"),
        ("--steps 1,000", "steps cannot be '1,000'"),
        ("--gamma 1.5", "gamma cannot be 1.5"),
        ("--learning-rate nan", "learning_rate cannot be"),
        ("--buffer-size 1e12", "Set --buffer-size to"),
        ("--env-arg n_agents={1,2}", "n_agents"),
        ("--config absent.toml", "Cannot read absent.toml"),
        ("--resume absent", "not a run directory"),
    ],
)
def test_invalid_flags_get_one_line_and_no_directory(args, message, capsys):
    assert message in assert_input_error(capsys, "train", "--env", "decomp-v0", *args.split())
    assert not list(Path().iterdir())


def test_an_unknown_command_gets_a_suggestion(capsys):
    assert "Did you mean 'train'?" in assert_input_error(capsys, "trian")


def test_a_broken_pipe_inside_the_env_keeps_its_traceback(shell):
    Path("lost.py").write_text("def make_env():\n    raise BrokenPipeError('the simulator died')\n")
    done = shell("train", "--env", "lost.py:make_env")
    assert done.returncode == 1 and "the simulator died" in done.stderr


def test_a_closed_pipe_gets_no_traceback():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [sys.executable, "-m", "mafqi", "list"], stdout=write, stderr=subprocess.PIPE, check=False
    )
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")
