import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Every test runs in its own empty directory, and its subprocesses find this checkout."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests/support")]))


@pytest.fixture
def shell():
    """Run `mafqi ARGS` in a new process."""

    def run(*args):
        command = [sys.executable, "-m", "mafqi", *map(str, args)]
        return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)

    return run
