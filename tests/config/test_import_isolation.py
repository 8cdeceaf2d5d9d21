"""Each run executes the user's modules as they are on disk, whatever the process imported before."""

import importlib
import sys
from pathlib import Path

import pytest
from run_tools import train_short

from mafqi.config import usercode
from mafqi.config.imports import isolate_imports

ENV = """
from walk_env import WalkEnv
{top_level}
class ConstantEnv(WalkEnv):
    def step(self, actions):
        {in_function}
        observations, rewards, *rest = super().step(actions)
        return observations, dict.fromkeys(rewards, common.REWARD), *rest
"""


def write_project(directory, reward, package="", is_lazy=False):
    Path(directory, package).mkdir(parents=True, exist_ok=True)
    Path(directory, package, "common.py").write_text(f"REWARD = {reward}")
    statement = f"from {package} import common" if package else "import common"
    source = ENV.format(top_level="" if is_lazy else statement, in_function=statement if is_lazy else "")
    Path(directory, "env.py").write_text(source)
    return f"{directory}/env.py:ConstantEnv"


def measure_reward(env):
    return train_short(None, env, steps=40, workers=0).history()[-1]["return_mean"] / 12  # 2 agents, 6 steps


@pytest.mark.parametrize("layout", [{}, {"package": "lib"}, {"is_lazy": True}], ids=str)
def test_projects_and_edits_do_not_share_modules(layout):
    path = list(sys.path)
    assert measure_reward(write_project("a", 1, **layout)) == 1
    assert measure_reward(write_project("b", 2, **layout)) == 2
    assert measure_reward(write_project("b", 3, **layout)) == 3
    assert not {"common", "lib", "lib.common"} & sys.modules.keys()
    assert not {str(Path(name).resolve()) for name in "ab"} & set(sys.path) and set(path) <= set(sys.path)


def test_a_missing_module_is_not_taken_from_an_earlier_project():
    measure_reward(write_project("a", 1))
    env = write_project("b", 2)
    Path("b/common.py").unlink()
    with pytest.raises(ModuleNotFoundError, match="common"):
        measure_reward(env)


def test_the_programs_own_import_is_neither_used_nor_replaced(monkeypatch):
    write_project("a", 1)
    monkeypatch.syspath_prepend(Path("a").resolve())
    common = importlib.import_module("common")
    try:
        assert measure_reward(write_project("b", 2)) == 2
        assert measure_reward(write_project("a", 3)) == 3
        assert sys.modules["common"] is common and common.REWARD == 1
    finally:
        del sys.modules["common"]


def test_loading_several_references_in_one_scope_follows_the_files():
    with isolate_imports():
        for directory, reward in (("a", 1), ("b", 2), ("b", 3)):
            write_project(directory, reward)
            assert reward == usercode.import_module(f"{directory}/env.py").common.REWARD
