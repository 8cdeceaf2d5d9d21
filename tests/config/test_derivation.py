"""A saved config repeats its run, and derives its defaults again when their inputs change."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from run_tools import WALK_ENV, train_short

import mafqi
from mafqi.cli import main
from mafqi.config.derivation import get_derived_settings, record_derived_settings, reset_stale_settings
from mafqi.runs import Run


@pytest.fixture
def game_run():
    return train_short("game", steps=40, workers=0)


def copy_config(**lines):
    text = Path("game/config.toml").read_text()
    for name, value in lines.items():
        text = re.sub(rf"(?m)^{name} = .*$", f"{name} = {value}", text, count=1)
    Path("copy.toml").write_text(text)


def test_a_run_records_which_settings_were_derived(game_run):
    derived = Run.open("game").derived_settings
    assert derived == game_run.derived_settings >= {"gamma", "network", "team_reward", "learning_rate"}
    assert not derived & {"steps", "batch_size", "seed", "team"}


@pytest.mark.parametrize("method", ["flag", "edit", "python"])
def test_another_env_gets_its_own_defaults(method, game_run):
    expected = train_short("direct", WALK_ENV, steps=40, workers=0, env_args=game_run.config.env_args)
    if method == "python":
        mafqi.train(config=replace(game_run.config, env=WALK_ENV, run_dir="run"), quiet=True)
    else:
        copy_config(**{"env": f'"{WALK_ENV}"'} if method == "edit" else {})
        flags = ["--env", WALK_ENV] if method == "flag" else []
        assert main(["train", "--config", "copy.toml", "--run-dir", "run", *flags]) == 0
    run = Run.open("run")
    assert run.config == replace(expected.config, run_dir=None) and run.config.team_reward == "sum"
    assert run.derived_settings == expected.derived_settings


def test_an_edited_value_and_a_flag_count_as_given(game_run):
    copy_config(learning_rate=0.125)
    flags = ["--env", WALK_ENV, "--team-reward", "mean", "--run-dir", "run"]
    assert main(["train", "--config", "copy.toml", *flags]) == 0
    run = Run.open("run")
    assert (run.config.learning_rate, run.config.team_reward) == (0.125, "mean")
    assert not run.derived_settings & {"learning_rate", "team_reward"}


def test_derived_values_stay_until_an_input_changes():
    # No version derives 0.125, so the value can only come from the record.
    saved = record_derived_settings(mafqi.Config(learning_rate=0.125), ["learning_rate"], {"env": "a"})
    for changes in ({}, {"seed": 1}, {"workers": 3}):
        config = reset_stale_settings(replace(saved, **changes), changes, {"env": "a"})
        assert (config.learning_rate, get_derived_settings(config)) == (0.125, {"learning_rate"})
    for changes in ({"algo": "qmix"}, {"steps": 5}, {"env_args": {"n_agents": 9}}):
        assert reset_stale_settings(replace(saved, **changes), changes, {"env": "a"}).learning_rate is None
    assert reset_stale_settings(saved, (), {"env": "b"}).learning_rate is None


def test_a_new_default_does_not_stop_a_saved_config_from_repeating(monkeypatch):
    saved = record_derived_settings(mafqi.Config(learning_rate=0.125), ["learning_rate"])
    monkeypatch.setattr(
        mafqi.Config.__init__,
        "__defaults__",
        tuple(
            7 if default == saved.episode_limit else default for default in mafqi.Config.__init__.__defaults__
        ),
    )
    assert mafqi.Config().episode_limit == 7
    assert reset_stale_settings(saved).learning_rate == 0.125


def test_a_gamma_in_env_args_counts_as_given():
    run = train_short(steps=40, env_args={"n_agents": 2, "gamma": 0.5})
    assert run.config.gamma == 0.5 and "gamma" not in run.derived_settings


def test_the_config_of_an_extended_run_keeps_its_derived_values(game_run):
    extended = mafqi.resume("game", steps=400, quiet=True)
    repeated = mafqi.train(config="game/config.toml", run_dir="run", quiet=True)
    assert repeated.config.log_every == extended.config.log_every == 1
    assert repeated.derived_settings == game_run.derived_settings
