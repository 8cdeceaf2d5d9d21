"""A format-1 config keeps the meaning that it was trained with."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from run_tools import WALK_ENV, read_files, train_short

import mafqi
from mafqi.runs import Run
from mafqi.runs.fingerprint import compute_fingerprint
from mafqi.runs.migration import FORMAT_1_VALUES, read_config

FIXTURES = Path(__file__).parent.parent / "fixtures"
ADDED_SETTINGS = {"greedy_share": 0, "input_clip": 1e30, "max_grad_norm": 0, "algo_args": {}, "team": None}


@pytest.fixture
def old_run():
    shutil.copytree(FIXTURES / "run-format-1", "run")
    return Run.open("run")


def test_a_missing_key_takes_the_value_that_it_trained_with(old_run):
    assert ADDED_SETTINGS.items() <= asdict(old_run.config).items()
    assert read_files("run") == read_files(FIXTURES / "run-format-1")
    assert mafqi.Config.of(read_config("run/config.toml")) == old_run.config


def test_no_setting_of_a_format_1_run_is_left_to_be_derived(old_run):
    unset = {name for name, value in asdict(old_run.config).items() if value is None}
    assert unset - FORMAT_1_VALUES.keys() == {"run_dir", "workers"}


def test_a_key_deleted_from_a_format_2_config_takes_the_value_that_it_trained_with():
    config = train_short(steps=40, td_lambda=0.5, learning_rate=0.125).config
    path = Path("run/config.toml")
    path.write_text(re.sub(r"(?m)^(td_lambda|learning_rate) = .*", "", path.read_text()))
    assert mafqi.resume("run", steps=40, quiet=True).config.to_toml() == config.to_toml()


def test_text_in_env_args_keeps_its_old_meaning(old_run):
    path = Path("run/config.toml")
    path.write_text(path.read_text().replace("[env_args]", '[env_args]\na = "None"\nb = "(8, 8)"\nc = "x"'))
    for _ in range(2):  # the second pass reads what a kill between config.toml and run.json leaves
        run = Run.open("run")
        assert [run.config.env_args[key] for key in "abc"] == [None, (8, 8), "x"]
        run.write_config()
    assert Run.open("run").derived_settings == old_run.derived_settings


def test_a_resume_upgrades_the_directory(old_run):
    run = mafqi.resume("run", steps=10_100, quiet=True)
    assert json.loads(Path("run/run.json").read_text())["format_version"] == 2
    assert asdict(Run.open("run").config) == asdict(old_run.config) | {"steps": 10_100}
    assert run.derived_settings == old_run.derived_settings


def test_another_env_gets_its_own_defaults(old_run):
    assert {"team_reward", "gamma"} <= old_run.derived_settings
    assert not {"hidden_sizes", "buffer_size", "steps"} & old_run.derived_settings
    config = train_short("new", WALK_ENV, config="run/config.toml", steps=40, workers=0).config
    assert (config.team_reward, config.input_clip) == ("sum", mafqi.Config().input_clip)


def test_format_1_digests_equal_those_of_the_same_files_today():
    shutil.unpack_archive(FIXTURES / "format-1.zip", ".")
    recorded = Run.open("runs/roster-logged").info.fingerprint
    assert compute_fingerprint(mafqi.Config(data="log.npz")) == {"data": recorded["data"]}
    Path("env.py").write_text("import common\n")
    Path("common.py").write_text("")
    # Computed by the code that wrote format 1.
    assert compute_fingerprint(mafqi.Config(env="env.py:make_env")) == {"env": "73bf3c29043f66d7"}
