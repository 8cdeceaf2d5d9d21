"""New runs that start from another run's weights."""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
from run_tools import SHORT_RUN_CONFIG, assert_input_error, make_flags, read_curve, read_tensors, train_short

import mafqi
from mafqi.cli import main
from mafqi.runs import Run
from mafqi.training.session import Session

SETTINGS = {name: value for name, value in SHORT_RUN_CONFIG.items() if name != "hidden_sizes"}
FLAGS = ["--steps", "40", "--eval-episodes", "2", "--gradient-steps", "1", "--quiet"]


@pytest.fixture
def start_run(monkeypatch):
    """Starts a run and interrupts it before its first iteration, so that its policy is the initial one."""

    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    def start(source, directory="new", **settings):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Session, "iterate", raise_interrupt)
            mafqi.train(init_from=source, run_dir=directory, quiet=True, **SETTINGS | settings)
        return Run.open(directory)

    return start


def test_a_run_starts_with_the_values_and_the_architecture_of_its_source(start_run):
    source = train_short(algo="qmix", algo_args={"width": 4}, layer_norm=True, steps=120)
    run = start_run(source, env_args={"instance": 3}, double_q=True)
    assert run.config.env_args == source.config.env_args | {"instance": 3}
    assert (run.config.algo, run.config.hidden_sizes, run.history()[0]["step"]) == ("qmix", (8,), 0)
    states, actions = np.random.default_rng(0).random((5, 2, 2)), np.ones((5, 2), int)
    expected = mafqi.load(source).q_total(states, actions).tolist()
    assert mafqi.load(run).q_total(states, actions).tolist() == expected
    tensors = read_tensors(run, "policy")
    assert all(tensors[name] == tensors.get(f"target_network.{name}", tensors[name]) for name in tensors)


def make_team(n_agents):
    return tiny.make_variant(tiny.CopyBit, possible_agents=list("abcde"[:n_agents]))()


@pytest.mark.parametrize(("old_count", "new_count"), [(2, 5), (3, 2), (1, 3), (3, 1)])
def test_shared_agents_carry_over_to_another_team_size(start_run, old_count, new_count):
    source = train_short(env=make_team, algo="qmix", env_args={"n_agents": old_count}, steps=120, workers=0)
    run = start_run(source, env=make_team, env_args={"n_agents": new_count}, workers=0)
    assert "mixer starts afresh" in run.info.notes[-1]
    observations = np.random.default_rng(0).random((old_count, 1), np.float32)
    tolerance = 0.1 if new_count == 1 else 1e-3  # a lone agent has no bias of its own to copy
    rows = np.arange(new_count) % old_count
    expected = np.diff(mafqi.load(source).compute_q_values(observations))[rows]
    assert expected.all() and np.diff(mafqi.load(run).compute_q_values(observations[rows])) == pytest.approx(
        expected, rel=tolerance
    )


def test_a_resume_does_not_need_the_source(start_run):
    source = train_short(steps=80)
    uninterrupted = mafqi.train(init_from=source, run_dir="uninterrupted", quiet=True, **SETTINGS)
    start_run(source)
    shutil.rmtree(source)
    mafqi.resume("new", callback=lambda info: info.steps < 80, quiet=True)  # from step 0, with no checkpoint
    assert main(["train", "--resume", "new", "--quiet"]) == 0
    assert read_tensors("new") == read_tensors(uninterrupted)
    assert Run.open("new").info.fingerprint == uninterrupted.info.fingerprint != {}


def test_only_a_warm_start_raises_its_learning_rate_gradually():
    source = train_short()
    run = mafqi.train(init_from=source, run_dir="new", quiet=True, **SETTINGS)
    cold, warm = (np.array(read_curve(each.path, "train/learning_rate"))[:, 1] for each in (source, run))
    assert (warm / cold)[:6] == pytest.approx([0.22, 0.42, 0.62, 0.82, 1, 1])


def test_flags_override_what_is_inherited_even_at_their_defaults():
    train_short(algo="qmix", algo_args={"width": 4}, steps=40)
    assert main(["train", "--init-from", "run", "--algo", "vdn", "--run-dir", "new", *FLAGS]) == 0
    config = Run.open("new").config
    assert (config.algo, config.algo_args, config.env_args["n_agents"]) == ("vdn", {}, 2)


def test_the_sources_code_needs_trust(capsys):
    network = f"{tiny.EXAMPLES / 'my_network.py'}:MyNetwork"
    train_short(network=network, hidden_sizes=None, network_args={"width": 4}, steps=40)
    assert "--trust-code" in assert_input_error(capsys, "train", "--init-from", "run", *FLAGS)
    for flags in (["--trust-code"], ["--network", network]):
        assert main(["train", "--init-from", "run", *flags, *FLAGS]) == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env-arg", "n_agents=3"], "has 2 agents and this env has 3"),
        (["--env-arg", "state_dim=3"], "have 2 observed numbers and this env's have 3"),
        (["--hidden-sizes", "16"], "do not fit"),
        (["--network", "gru"], "do not fit"),
        (["--init-from", "missing"], "not a run directory"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_a_directory_is_made(capsys, flags, message):
    assert (
        main(
            [
                "train",
                "--quiet",
                *make_flags(env="decomp-v0", steps=40, share=False, run_dir="run"),
                "--env-arg",
                "n_agents=2",
            ]
        )
        == 0
    )
    assert message in assert_input_error(
        capsys, "train", "--init-from", "run", "--run-dir", "new", *FLAGS, *flags
    )
    assert not Path("new").exists()


def test_a_run_of_format_1_can_be_the_source(start_run):
    zipfile.ZipFile(Path(__file__).parents[1] / "fixtures/format-1.zip").extractall("old")
    runs = [Run.open(path.parent) for path in sorted(Path("old").rglob("run.json"))]
    source = next(run for run in runs if run.config.algo == "qmix" and ":" not in run.config.env)
    policy, rng = mafqi.load(source), np.random.default_rng(0)
    states, actions = policy.game.sample_states(5, rng), policy.game.sample_actions(5, rng)
    assert (
        mafqi.load(start_run(source)).q_total(states, actions).tolist()
        == policy.q_total(states, actions).tolist()
    )


def test_a_config_object_inherits_the_networks_settings():
    source = train_short(input_clip=3, steps=40)
    run = mafqi.train(config=mafqi.Config(init_from=str(source.path), **SETTINGS), steps=40, quiet=True)
    assert run.config.input_clip == 3


def test_a_preset_is_inherited_but_cannot_be_added(start_run):
    with pytest.raises(mafqi.InputError, match="lacks the networks of --preset reference"):
        mafqi.train(init_from=train_short(steps=40), preset="reference")
    source = train_short("reference", algo="qmix", preset="reference", steps=40)
    assert start_run(source).config.optimizer == "rmsprop"


def test_a_presets_arguments_are_derived_again_for_another_algorithm():
    source = train_short(algo="qmix", preset="reference", steps=40)
    run = mafqi.train(algo="vdn", network="mlp", config=source.path / "config.toml", quiet=True)
    assert (run.config.algo_args, run.config.network_args) == ({}, {})
