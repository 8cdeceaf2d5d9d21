"""A run knows what it ran, and resumes only with the same code and data."""

import argparse
import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from run_tools import assert_input_error, read_files, train_short
from walk_env import WalkEnv

import mafqi
from mafqi.cli import main
from mafqi.runs import Run
from mafqi.runs.fingerprint import compute_fingerprint, digest_object

PROJECT = {
    "p/env.py": """
import importlib, sys
from pathlib import Path
sys.path.append(str(Path(__file__).parent.parent / "lib"))
import common, outside
from walk_env import WalkEnv
importlib.import_module("dynamic")
def make_env(**arguments): return WalkEnv()
def make_other(**arguments): return WalkEnv()
""",
    "p/common.py": "from package import nested",
    "p/package/nested.py": "",
    "p/dynamic.py": "",
    "p/unused.py": "",
    "lib/outside.py": "",
    "level.json": "1",
}
SETTINGS = {"env": "p/env.py:make_env", "env_args": {"levels": ["level.json"]}}
RESUME = ["train", "--resume", "run", "--trust-code", "--steps", "80"]


@pytest.fixture(autouse=True)
def project():
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def edit_file(name):
    Path(name).write_text(f"{Path(name).read_text()}\n")


@pytest.mark.parametrize(
    ("name", "components"),
    [
        ("p/env.py", {"env"}),
        ("p/package/nested.py", {"env"}),
        ("p/dynamic.py", {"env module dynamic"}),
        ("lib/outside.py", {"env module outside"}),
        ("level.json", {"env_args.levels.0"}),
        ("p/unused.py", set()),
    ],
)
def test_an_edit_changes_its_component(name, components):
    before = compute_fingerprint(mafqi.Config(**SETTINGS))
    edit_file(name)
    assert {
        key for key, _ in compute_fingerprint(mafqi.Config(**SETTINGS)).items() - before.items()
    } == components


def test_every_reference_is_covered_and_nothing_is_executed():
    Path("raises.py").write_text("raise SystemExit")
    Path("log.npz").touch()
    settings = dict.fromkeys(("env", "algo", "network", "others"), "raises:Name") | {"data": "log.npz"}
    assert compute_fingerprint(mafqi.Config(**settings)).keys() == settings.keys()
    assert compute_fingerprint(mafqi.Config(env="mpe2:mpe/simple_spread-v4", algo="qmix")) == {}


def make_closure(value):
    return lambda: WalkEnv(value=value)


def define_in_notebook(reward):
    namespace = {"__name__": "__main__", "WalkEnv": WalkEnv}
    exec(
        f"REWARD = {reward}\nclass Env(WalkEnv):\n  def step(self, a): return super().step(REWARD)", namespace
    )
    return namespace["Env"]


@pytest.mark.parametrize(
    "make_object",
    [
        lambda k: partial(WalkEnv, size=k),
        lambda k: partial(WalkEnv, table=np.arange(5000) == 2000 + k),
        lambda k: partial(WalkEnv, weights=torch.tensor([k])),
        lambda k: partial(WalkEnv, path=["level.json", "p/common.py"][k]),
        lambda k: [lambda: WalkEnv(size=0), lambda: WalkEnv(size=1)][k],
        lambda k: mafqi.make_game("decomp-v0", instance=k),
        make_closure,
        define_in_notebook,
    ],
    ids=["partial", "array", "tensor", "file", "lambda", "game", "closure", "notebook"],
)
def test_objects_have_equal_digests_only_if_they_are_equal(make_object):
    assert digest_object(make_object(0)) == digest_object(make_object(0)) != digest_object(make_object(1))


def test_a_factory_depends_only_on_the_attributes_that_it_reads():
    def digest_factory(**values):
        args = argparse.Namespace(**values)
        return digest_object(lambda: WalkEnv(size=args.size))

    assert digest_factory(size=1, seed=0) == digest_factory(size=1, seed=1) != digest_factory(size=2, seed=0)


def test_an_object_that_cannot_be_inspected_equals_no_other():
    factory = make_closure(threading.Lock())
    assert digest_object(factory) != digest_object(factory)
    before = train_short(env=factory, steps=40, workers=0).info.fingerprint
    assert mafqi.resume("run", env=factory, steps=80, quiet=True).info.fingerprint != before


def test_digests_of_objects_repeat_in_another_process():
    script = """
import dataclasses, enum, functools, mafqi
from mafqi.runs.fingerprint import digest_object
from walk_env import WalkEnv
class Mode(enum.Enum): EASY = 1
@dataclasses.dataclass
class Options: names: set = dataclasses.field(default_factory=set)
from mpe2 import simple_spread_v4
factory = functools.partial(WalkEnv, mode=Mode.EASY, options=Options({"a", "b", "c"}))
make_spread = lambda: simple_spread_v4.parallel_env(N=2)
print(digest_object([factory, make_spread, *map(mafqi.make_game, mafqi.envs.GAMES)]))
"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second


def test_training_does_not_change_the_digest_of_a_game():
    game = mafqi.make_game("two-step-v0")
    first, second = (train_short(None, game, steps=40).info.fingerprint for _ in range(2))
    assert first == second and first.keys() == {"env", "env object"}


def test_resume_names_what_changed_and_continues_only_on_request(capsys):
    original = train_short(steps=40, workers=0, **SETTINGS).info.fingerprint
    files = read_files("run")
    assert "env (" in assert_input_error(capsys, *RESUME, "--env", "p/env.py:make_other")
    edit_file("p/common.py")
    edit_file("level.json")
    message = assert_input_error(capsys, *RESUME)
    assert all(text in message for text in ("p/env.py:make_env", "env_args.levels.0", "--allow-changes"))
    assert read_files("run") == files
    assert main([*RESUME, "--allow-changes"]) == 0
    changed = mafqi.resume("run", steps=120, trust_code=True, quiet=True).info.fingerprint
    assert changed not in (original, compute_fingerprint(mafqi.Config(**SETTINGS)))


def test_resume_accepts_files_that_only_moved(monkeypatch):
    train_short(steps=40, workers=0, **SETTINGS)
    for name in ("run", "p", "lib", "level.json"):
        Path("moved").mkdir(exist_ok=True)
        shutil.move(name, "moved")
    monkeypatch.chdir("moved")
    Path("p/env.py").rename("p/renamed.py")
    assert main([*RESUME, "--env", "p/renamed.py:make_env"]) == 0
    run = Run.open("run")
    assert run.info.fingerprint == compute_fingerprint(run.config)


def test_resume_refuses_another_dataset_or_object(capsys):
    train_short("source", steps=40)
    for seed in (0, 1):
        mafqi.evaluate("source", episodes=4, seed=seed, save_data=f"{seed}.npz")
    train_short(data="0.npz", steps=40)
    assert "changed: data" in assert_input_error(capsys, *RESUME, "--data", "1.npz")
    Path("0.npz").rename("renamed.npz")
    assert main([*RESUME, "--data", "renamed.npz"]) == 0
    train_short("object", partial(WalkEnv, size=1), steps=40, workers=0)
    with pytest.raises(mafqi.InputError, match="changed: env object"):
        mafqi.resume("object", env=partial(WalkEnv, size=2))


def test_an_upgrade_does_not_block_a_resume():
    train_short(env=make_closure(1), steps=40, workers=0)
    info = json.loads(Path("run/run.json").read_text())
    info["versions"]["mafqi"] = "0.0.1"
    info["fingerprint"]["env object"] = f"cpython-312/0.0.1:{'0' * 16}"
    Path("run/run.json").write_text(json.dumps(info))
    assert mafqi.resume("run", env=make_closure(1), steps=80, quiet=True).info.steps == 80
