"""Networks, algorithms and buffers that cannot be built get a one-line error, and no run directory."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest
from run_tools import assert_input_error, train_short

USER_CODE = """
from torch import nn

class NotAModule:
    pass

class NoArguments(nn.Module):
    def __init__(self):
        super().__init__()

class Required(nn.Linear):
    def __init__(self, observation_space, n_actions, depth):
        super().__init__(observation_space.shape[0], n_actions)

class Failing(nn.Module):
    def __init__(self, observation_space, n_actions, **options):
        len(options["width"])
"""


@pytest.fixture(autouse=True)
def user_file():
    Path("mine.py").write_text(USER_CODE)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--network mine.py:NotAModule", "Subclass torch.nn.Module"),
        ("--network mine.py:NoArguments", "It receives 2 positional arguments"),
        ("--network mine.py:Required", "'depth'"),
        ("--network mine.py:Required --network-arg depth=1 --layer-norm True", "--layer-norm does not apply"),
        ("--network cnn --network-arg chanels=4", "Did you mean 'channels'?"),
        ("--network attention --network-arg heads=0", "Attention cannot use {'heads': 0}"),
        ("--network-arg width=4", "Unknown MLP parameter 'width'"),
        ("--algo vdn --algo-arg width=4", "VDN has no parameters. Drop --algo-arg width"),
        ("--algo qmix --algo-arg widht=4", "Did you mean 'width'?"),
        ("--algo qmix --algo-arg width=-1", "QMIX cannot use {'width': -1}"),
        ("--hidden-sizes 8192 8192 8192 8192 8192", "the limit is 200,000,000"),
    ],
)
def test_a_model_that_cannot_be_built_gets_one_line(flags, message, capsys):
    assert message in assert_input_error(
        capsys, "train", "--env", "decomp-v0", "--steps", "40", *flags.split()
    )
    assert not Path("runs").exists()


def test_an_error_inside_a_users_constructor_keeps_its_traceback():
    with pytest.raises(TypeError, match="has no len"):
        train_short(network="mine.py:Failing", network_args={"width": 4})


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_a_buffer_beyond_a_memory_limit_gets_one_line():
    limit = 6_500_000 * 1024
    process = subprocess.run(
        [sys.executable, "-m", "mafqi", "train", "--env", "decomp-v0", "--buffer-size", "2e8"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit)),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert process.returncode == 2 and process.stderr.count("\n") == 1 and "--buffer-size" in process.stderr
    assert not Path("runs").exists()
