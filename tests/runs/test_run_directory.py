"""A run directory is plain data: never overwritten, checked when read, and executing no untrusted code."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from run_tools import WALK_ENV, assert_input_error, make_flags, read_files, train_short
from safetensors.numpy import load_file, save_file
from walk_env import WalkEnv

import mafqi
from mafqi.cli import main
from mafqi.config import usercode
from mafqi.runs import Run

FORMAT_1 = Path(__file__).parent.parent / "fixtures" / "run-format-1"
MARKER_MODULE = f"""
from pathlib import Path
from mafqi.config import usercode
from mafqi import QMIX

Path("ran-" + Path(__file__).stem).touch()
make_env = usercode.load_object({WALK_ENV!r})
class Mix(QMIX): pass
"""


def test_a_run_of_format_1_loads_evaluates_and_resumes():
    shutil.copytree(FORMAT_1, "run")
    result = mafqi.evaluate("run", episodes=200)
    assert result["normalized_regret"] < 0.2
    assert result["q_rmse"] == pytest.approx(Run.open("run").history()[-1]["q_rmse"], rel=0.25)
    steps = result["env_steps"] + 400
    assert mafqi.resume("run", steps=steps, quiet=True).info.steps == steps


def test_a_used_directory_is_refused(capsys):
    train_short()
    Path("mine").mkdir()
    Path("mine/config.toml").write_text("my own file")
    before = read_files("run"), read_files("mine")
    for directory in ("run", "mine"):
        assert "--resume" in assert_input_error(capsys, "train", "--env", "decomp-v0", "--run-dir", directory)
    Path("run/run.json").rename("run.json")
    assert "not empty" in assert_input_error(capsys, "train", "--env", "decomp-v0", "--run-dir", "run")
    Path("run.json").rename("run/run.json")
    assert (read_files("run"), read_files("mine")) == before


def test_runs_started_together_get_directories_of_their_own():
    assert len({train_short(None, steps=40).path for _ in range(3)}) == len(list(Path("runs").iterdir())) == 3


def test_the_policy_loads_without_the_buffer(capsys):
    train_short()
    before = mafqi.evaluate("run", episodes=4)
    Path("run/checkpoint.safetensors").unlink()
    assert mafqi.evaluate("run", episodes=4) == before
    assert "checkpoint.safetensors is missing" in assert_input_error(capsys, "train", "--resume", "run")


def test_bytes_stay_bytes_in_the_buffer():
    train_short(env=WALK_ENV, workers=0)
    assert load_file("run/checkpoint.safetensors")["buffer/observations"].dtype == np.uint8


@pytest.mark.parametrize("name", ["run.json", "policy.safetensors", "checkpoint.safetensors", "config.toml"])
def test_a_truncated_or_foreign_file_is_named(name, capsys):
    train_short()
    path = Path("run", name)
    original = path.read_bytes()
    save_file({"weight": np.zeros(3)}, "foreign")
    command = ["train", "--resume"] if name.startswith("checkpoint") else ["evaluate"]
    for corrupt_content in (
        b"",
        original[: len(original) // 2],
        original[:-3],
        b"{}",
        Path("foreign").read_bytes(),
    ):
        path.write_bytes(corrupt_content)
        assert name in assert_input_error(capsys, *command, "run")


def test_a_config_truncated_at_any_byte_is_never_read_as_defaults():
    train_short()
    path = Path("run/config.toml")
    original = path.read_bytes().rstrip()
    for length in range(len(original)):
        path.write_bytes(original[:length])
        with pytest.raises(mafqi.InputError, match=r"config\.toml"):
            Run.open("run")


def test_a_newer_format_is_named(capsys):
    train_short()
    path = Path("run/run.json")
    path.write_text(json.dumps({"format": "mafqi-run", "format_version": 3}))
    assert "Upgrade mafqi" in assert_input_error(capsys, "evaluate", "run")


@pytest.fixture
def user_code_run():
    """A run that names two files of code, which create a marker file when they are executed."""
    for name in ("env", "mixer"):
        Path(f"{name}.py").write_text(MARKER_MODULE)
    train_short(env="env.py:make_env", algo="mixer.py:Mix", workers=0)
    for name in ("env", "mixer"):
        Path(f"{name}.py").write_text(f"{MARKER_MODULE}# Changed, so that it is run again.\n")
        Path(f"ran-{name}").unlink()


def test_named_code_runs_only_when_trusted(user_code_run, capsys):
    assert set(mafqi.load("run").act(WalkEnv().reset(seed=0)[0])) == {"left", "right"}
    for command in (["evaluate"], ["train", "--resume"]):
        message = assert_input_error(capsys, *command, "run")
        assert "env.py:make_env" in message and "--trust-code" in message
    assert not list(Path().glob("ran-*"))
    assert main(["train", "--resume", "run", "--steps", "440", "--trust-code", "--allow-changes"]) == 0
    assert Run.open("run").info.steps == 440


def test_giving_one_reference_does_not_trust_the_other(user_code_run, capsys):
    with pytest.raises(mafqi.InputError, match=r"mixer\.py:Mix"):
        mafqi.resume("run", env=WalkEnv)
    with pytest.raises(mafqi.InputError, match=r"env\.py:make_env"):
        mafqi.resume("run", algo=mafqi.QMIX)
    assert "mixer.py:Mix" in assert_input_error(capsys, "train", "--resume", "run", "--env", WALK_ENV)
    assert not list(Path().glob("ran-*"))
    moved = shutil.move("mixer.py", "moved.py")
    assert (
        main(
            [
                "train",
                "--resume",
                "run",
                "--steps",
                "440",
                "--env",
                WALK_ENV,
                "--algo",
                f"{moved}:Mix",
                "--allow-changes",
            ]
        )
        == 0
    )


def test_a_users_network_runs_only_when_trusted(capsys):
    shutil.copy(Path(__file__).parents[2] / "examples/my_network.py", "network.py")
    train_short(network="network.py:MyNetwork", steps=40)
    for command in (["evaluate"], ["train", "--resume"]):
        assert "--trust-code" in assert_input_error(capsys, *command, "run")
    Path("network.py").rename("moved.py")
    flags = ["--network", "moved.py:MyNetwork"]
    assert main(["evaluate", "run", "--episodes", "2", "--env-arg", "max_cycles=3", *flags]) == 0
    assert main(["train", "--resume", "run", "--steps", "80", *flags]) == 0


@pytest.mark.parametrize("env", ["vmas:navigation", "jaxmarl:smax/2s3z", "mpe2:mpe/simple_spread-v4"])
def test_a_librarys_env_needs_no_trust_and_loads_no_function(env):
    assert not usercode.is_user_code(env)
    with pytest.raises(mafqi.InputError, match="does not name your own"):
        usercode.load_object(env)


def test_a_python_object_must_be_passed_again(capsys):
    train_short(env=lambda: WalkEnv(), workers=0, quiet=False)
    assert "mafqi.resume('run', env=..., steps=800)" in capsys.readouterr().out
    with pytest.raises(mafqi.InputError, match="Pass it again"):
        mafqi.resume("run", trust_code=True)
    assert mafqi.resume("run", env=lambda: WalkEnv(), steps=440).info.steps == 440


def test_an_env_that_has_changed_is_refused(capsys):
    assert main(["train", *make_flags(env="decomp-v0", run_dir="run", env_arg="n_agents=2")]) == 0
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace("n_agents = 2", "n_agents = 3"))
    assert "was trained with" in assert_input_error(capsys, "train", "--resume", "run")
