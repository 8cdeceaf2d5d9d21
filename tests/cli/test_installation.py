"""The command as users get it: from a wheel, from a git URL, and in a checkout without symlinks."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from run_tools import make_flags

ROOT = Path(__file__).parent.parent.parent
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run_command(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "source"
    for name in ("mafqi", "envs", "agents"):
        shutil.copytree(
            ROOT / name, directory / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for pattern in ("*.py", "*.cfg", "*.toml", "*.md", "LICENSE"):
        for path in ROOT.glob(pattern):
            shutil.copy(path, directory)
    return directory


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """The bin directory of a new environment that has this one's libraries, but not mafqi."""
    monkeypatch.delenv("PYTHONPATH")
    venv.create(tmp_path / "venv", symlinks=True)
    (site,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return tmp_path / "venv" / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_works_beside_a_users_own_envs(origin, source, bin_directory):
    modules = {path.relative_to(source / "mafqi") for path in (source / "mafqi").rglob("*.py")}
    if origin == "wheel":
        run_command(*PIP, "wheel", *OFFLINE, "--no-cache-dir", source)
        (package,) = Path().glob("mafqi-*.whl")
    else:
        git = (
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        )
        for arguments in ("init", "add .", "commit --message source"):
            run_command(*git, *arguments.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    run_command(
        *PIP, "--python", bin_directory / "python", "install", *OFFLINE, "--no-cache-dir", "-I", package
    )
    shutil.rmtree(source)
    (site,) = bin_directory.parent.glob("lib/*/site-packages")
    assert not (site / "envs").exists() and not (site / "agents").exists()
    assert {module for module in modules if not (site / "mafqi" / module).exists()} == set()

    for name in ("envs", "agents"):
        Path(name).mkdir()
        Path(name, "__init__.py").touch()
    shutil.copy(ROOT / "tests/support/walk_env.py", "envs")
    env = "decomp-v0" if origin == "wheel" else "envs.walk_env:make_env"
    assert "Finished after 400 steps" in run_command(
        bin_directory / "mafqi", "train", *make_flags(env=env, run_dir="run")
    )


def test_a_checkout_without_symlinks_trains_and_evaluates(source, bin_directory):
    for name in ("envs", "agents"):  # as git leaves them on Windows
        (source / "mafqi" / name).unlink()
        (source / "mafqi" / name).write_text(f"../{name}")
    out = run_command(
        bin_directory / "python", "train.py", *make_flags(env="two-step-v0", run_dir="run"), cwd=source
    )
    assert "python evaluate.py run" in out
    assert (
        json.loads(run_command(bin_directory / "python", "evaluate.py", "run", "--json", cwd=source))[
            "env_steps"
        ]
        == 400
    )


@pytest.mark.parametrize("env", ["envs.walk_env:make_env", "mine.py:make_env"])
def test_the_checkouts_envs_directory_does_not_hide_a_users_own(env):
    Path("envs").mkdir()
    shutil.copy(ROOT / "tests/support/walk_env.py", "envs")
    Path("mine.py").write_text("from envs.walk_env import make_env")
    assert "Finished after 400 steps" in run_command(sys.executable, ROOT / "train.py", *make_flags(env=env))


def test_help_does_not_import_torch():
    script = (
        "import atexit, sys; from mafqi.cli import main; "
        "atexit.register(lambda: print('torch' in sys.modules)); main(['train', '--help'])"
    )
    out = run_command(sys.executable, "-c", script)
    assert "--learning-rate" in out and out.endswith("False\n")
