"""Mixers as users write them, mistakes included."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from run_tools import assert_input_error, make_flags, read_tensors, train_short
from tiny_envs import EXAMPLES, SHORT_RUN_CONFIG, train
from torch import nn

import mafqi
from mafqi.cli import main
from mafqi.runs import Run


def make_mixer(forward, layer=lambda state_size: nn.Identity()):
    def init(self, n_agents, n_actions, state_size):
        mafqi.Mixer.__init__(self, n_agents, n_actions, state_size)
        self.layer = layer(state_size)

    return type("Mine", (mafqi.Mixer,), {"__init__": init} | ({"forward": forward} if forward else {}))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (None, "Mine has no forward"),
        (lambda self, q, state: q.sum(), r"returned \(\) for a batch"),
        (lambda self, q, state: q, r"returned \(\d+, 3\) for a batch"),
        (lambda self, q, state: None, "returned NoneType"),
    ],
)
def test_a_mixer_of_the_wrong_form_is_rejected(forward, message):
    with pytest.raises(mafqi.InputError, match=message):
        train("decomp-v0", make_mixer(forward), **SHORT_RUN_CONFIG)


def test_only_a_mixer_that_falls_with_a_utility_is_warned_of(capsys):
    train("decomp-v0", f"{EXAMPLES}/my_mixer.py:MyMixer", **SHORT_RUN_CONFIG)
    assert not capsys.readouterr().err
    train("decomp-v0", make_mixer(lambda self, q, state: q[:, 0] - q[:, 1]), **SHORT_RUN_CONFIG)
    assert capsys.readouterr().err.count("falls as a utility rises") == 1


def test_inputs_can_be_viewed_and_a_value_ignores_the_rest_of_its_batch():
    def forward(self, q, state):
        return q.view(-1).view(len(q), -1).sum(1) + self.layer(state.view(-1).view(len(q), -1)).sum(1)

    normalized = make_mixer(forward, nn.BatchNorm1d)
    policy = mafqi.load(
        train("decomp-v0", normalized, steps=40, collect_steps=40, gradient_steps=2).path, algo=normalized
    )
    rng = np.random.default_rng(0)
    s, a = policy.game.sample_states(64, rng), policy.game.sample_actions(64, rng)
    assert policy.q_total(s[:2], a[:2]) == pytest.approx(policy.q_total(s, a)[:2], abs=1e-5)
    assert policy.algorithm.mixer.layer.num_batches_tracked == 2  # the gradient steps, and not the targets


def test_a_copy_of_qmix_gives_the_same_weights():
    Path("mine.py").write_text(inspect.getsource(inspect.getmodule(mafqi.QMIX)))
    train_short("built-in", algo="qmix")
    train_short("copy", algo="mine.py:QMIX")
    assert read_tensors("copy") == read_tensors("built-in")


SUBCLASS = """
import mafqi

class Offset(mafqi.QMIX):
    def __init__(self, *sizes, offset=0.0, **arguments):
        super().__init__(*sizes, **arguments)
        self.offset, self.arguments = offset, arguments

    def forward(self, q, state):
        return super().forward(q, state) + self.offset
"""


def test_a_subclass_of_qmix_gets_its_arguments(capsys):
    Path("mine.py").write_text(SUBCLASS)
    flags = ["train", *make_flags(env="decomp-v0", algo="mine.py:Offset", run_dir="run", steps=40), "--quiet"]
    assert "Did you mean 'offset'" in assert_input_error(capsys, *flags, "--algo-arg", "ofset=1")
    assert main([*flags, "--algo-arg", "offset=0.5", "--algo-arg", "width=3"]) == 0
    assert Run.open("run").config.algo_args == {"offset": 0.5, "width": 3}
    mixer = mafqi.load("run", trust_code=True).algorithm.mixer
    assert (mixer.offset, mixer.arguments) == (0.5, {"width": 3})
