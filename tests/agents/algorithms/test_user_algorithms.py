"""Subclasses of mafqi.Algorithm, which own the targets, the loss and further networks."""

import shlex
from pathlib import Path

import pytest
import tiny_envs as tiny
import torch
from run_tools import read_curve, read_tensors, train_short, train_until
from tiny_envs import EXAMPLES, ONE

import mafqi
from mafqi.cli import main
from mafqi.runs import Run

EXAMPLE = EXAMPLES / "my_algorithm.py"


def test_the_example_earns_eight_with_the_command_in_its_docstring():
    lines = EXAMPLE.read_text().splitlines()
    assert len(lines) <= 70
    command = next(line for line in lines if line.startswith("python train.py"))
    flags = [flag.replace("examples/", f"{EXAMPLES}/") for flag in shlex.split(command)[2:]]
    assert main(["train", *flags, "--run-dir", "run", "--quiet"]) == 0
    assert Run.open("run").history()[-1]["return_mean"] == 8
    assert read_curve("run", "train/critic_loss")


def test_a_second_network_resumes_exactly():
    settings = {"algo": f"{EXAMPLE}:MyAlgorithm", "algo_args": {"low_weight": 0.5}}
    train_short("whole", **settings)
    train_until(120, "resumed", **settings)
    mafqi.resume("resumed", trust_code=True, quiet=True)
    assert read_tensors("resumed") == read_tensors("whole")
    assert mafqi.load("resumed", trust_code=True).algorithm.low_weight == 0.5


def test_the_users_targets_are_fitted():
    class Shifted(mafqi.Algorithm):
        def __init__(self, context, shift):
            super().__init__(context)
            self.shift = shift

        def compute_targets(self, batch):
            return {"value": batch.reward + self.shift}

    run = tiny.train(tiny.ConstantReward, Shifted, algo_args={"shift": 4}, steps=400)
    assert mafqi.load(run.path, algo=Shifted).value({"a": ONE, "b": ONE}) == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize(
    ("method", "make_result"),
    [
        ("compute_targets", lambda batch: batch.reward),
        ("compute_targets", lambda batch: {"target": batch.reward}),
        ("compute_targets", lambda batch: {"value": batch.reward.flatten()}),
        ("compute_targets", lambda batch: {"value": batch.reward, "weight": 0.5}),
        ("compute_loss", lambda batch: torch.ones((), requires_grad=True)),
        ("compute_loss", lambda batch: (torch.ones(3, requires_grad=True), {})),
        ("compute_loss", lambda batch: (torch.ones((), requires_grad=True), {"metric": 0.5})),
    ],
)
def test_a_result_of_the_wrong_form_names_the_method(method, make_result):
    algo = type("Mine", (mafqi.Algorithm,), {method: lambda self, batch, *_: make_result(batch)})
    with pytest.raises(mafqi.InputError, match=rf"Mine\.{method} must return"):
        train_short(algo=algo)


def test_a_class_that_is_no_algorithm_is_rejected():
    Path("mine.py").write_text("class Mine: pass")
    with pytest.raises(mafqi.InputError, match=r"Subclass mafqi\.Mixer or mafqi\.Algorithm"):
        train_short(algo="mine.py:Mine")
    assert not Path("run").exists()
