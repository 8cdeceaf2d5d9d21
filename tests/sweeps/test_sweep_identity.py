"""Which runs a sweep reuses, and what one job can see of another."""

import functools
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from report_support import list_cells
from sweep_support import SHORT_RUN_CONFIG

import mafqi
from mafqi.cli import main
from mafqi.runs import Run
from mafqi.sweeps import jobs
from mafqi.sweeps.jobs import Record, create_jobs
from mafqi.sweeps.plan import Plan

FIXTURES = Path(__file__).parents[1] / "fixtures"
ENV_CODE = """
import json, pathlib, mafqi, common

assert not hasattr(mafqi, "patched_by_env"), "another job's import is visible"
mafqi.patched_by_env = True

def make_env(path):
    reward = common.REWARD * json.loads(pathlib.Path(path).read_text())
    return mafqi.make_game("matrix-v0", payoff=[[reward] * 2] * 2)
"""


def run_sweep(envs, algos="vdn", **settings):
    settings = SHORT_RUN_CONFIG | {"steps": 40, "seeds": 1, "jobs": 1, "quiet": True} | settings
    outcomes = mafqi.sweep(envs, algos, out="out", **settings)
    assert [outcome.error for outcome in outcomes] == [None] * len(outcomes)
    return [Run.open(outcome.path) for outcome in outcomes]


def plan_jobs(out="out", **table):
    plan = Plan.from_table({"seeds": 1} | table)
    return create_jobs(plan.build_cells(), plan.get_seeds(), Path(out))


def list_directories(**table):
    return [job.path.parent.name for job in plan_jobs(**table)]


def test_jobs_import_their_own_modules_and_an_edited_argument_file_gets_a_new_cell():
    for name, reward in (("a", 1), ("b", 2)):
        Path(name).mkdir()
        Path(name, "env.py").write_text(ENV_CODE)
        Path(name, "common.py").write_text(f"REWARD = {reward}\n")
    Path("level.json").write_text("1")
    first, second = run_sweep(["a/env.py:make_env", "b/env.py:make_env"], env_args={"path": "level.json"})
    Path("level.json").write_text("5")
    [edited] = run_sweep("a/env.py:make_env", env_args={"path": "level.json"})
    assert [run.history()[-1]["return_mean"] for run in (first, second, edited)] == [1, 2, 5]
    assert [count for *_, count in list_cells("out")] == [1, 1, 1]


def test_a_cell_depends_on_the_given_settings_and_not_on_the_defaults(monkeypatch):
    [run] = run_sweep("matrix-v0")
    given = SHORT_RUN_CONFIG | {"steps": 40, "envs": "matrix-v0"}
    assert list_directories(**given, checkpoint_seconds=5, learning_rate=run.config.learning_rate) == ["vdn"]
    assert list_directories(**given, learning_rate=0.123) == ["vdn~2"]
    assert list_directories(**given, grid={"td_lambda": [run.config.td_lambda, 0.123]}) == [
        "vdn",
        "vdn,td_lambda=0.123",
    ]
    assert list_directories(envs="matrix-v0", steps=40) == ["vdn~2"]

    # A later version changes a fixed default.
    monkeypatch.setattr(jobs, "Config", functools.partial(mafqi.Config, input_clip=0.123))
    [cell] = Plan.from_table(given).build_cells()
    [job] = create_jobs(
        [replace(cell, config=replace(cell.config, input_clip=0.123))],
        range(1),
        Path("out"),
    )
    assert job.path == run.path.relative_to(Path.cwd())
    assert list_directories(**given, input_clip=0.123) == ["vdn~2"]


def test_arguments_come_from_flags_files_and_grids(monkeypatch):
    monkeypatch.setattr("mafqi.sweeps.driver._run_jobs", lambda pool, progress: None)
    Path("mine.py").touch()
    Path("grid.toml").write_text(
        "input_clip = 0.123\n[algo_args]\na = 1\nb = 1\n[grid]\nalgo_args.c = [1, 2]\nnetwork_args.d = [3]\n"
    )
    default = mafqi.Config().input_clip
    flags = (
        "--envs mine.py:make --algos mine.py:Algorithm --algo-arg b=2 --network-arg e=x --seeds 1 --out out"
    )
    main(["sweep", "--config", "grid.toml", *flags.split(), f"--input-clip={default}"])
    assert Record.read(Path("out/mine.make/Algorithm,c=2,d=3/seed0.job.json")).settings == {
        "env": "mine.py:make",
        "algo": "mine.py:Algorithm",
        "input_clip": default,
        **{"algo_args.a": 1, "algo_args.b": 2, "algo_args.c": 2, "network_args.d": 3, "network_args.e": "x"},
    }
    assert [column for _, column, _ in list_cells("out")] == [
        "Algorithm algo_args.c=1",
        "Algorithm algo_args.c=2",
    ]


def test_instance_reaches_only_the_envs_that_take_it():
    Path("own.py").write_text(
        "import mafqi, pettingzoo\n"
        "def make_fixed(): return mafqi.make_game('matrix-v0')\n"
        "def make_varied(**kwargs): return mafqi.make_game('decomp-v0', **kwargs)\n"
        "def make_parallel(render_mode=None, max_cycles=5): return pettingzoo.make('parallel', 'matrix-v0')\n"
        "pettingzoo.register('parallel', 'registered-v0', 'own:make_parallel')\n"
    )
    runs = run_sweep(
        ["own:registered-v0", "own:make_fixed", "own:make_varied"], instance_per_seed=True, first_seed=3
    )
    assert [run.config.env_args.get("instance") for run in runs] == [None, None, 3]
    run_sweep("own:make_fixed", instance_per_seed=True)  # seed 0 equals the default instance
    assert ("own:make_fixed", "vdn", 2) in list_cells("out")


FORMAT_1_SETTINGS = {"steps": 400, "collect_steps": 40, "n_envs": 4, "gradient_steps": 8, "batch_size": 32}
FORMAT_1_SETTINGS |= {"hidden_sizes": (6, 5), "eval_every": 200, "eval_episodes": 2, "buffer_size": 300}
INSTANCE_SETTINGS = {"steps": 40, "gradient_steps": 1, "eval_every": 40, "eval_episodes": 2}
INSTANCE_SETTINGS |= {
    "envs": "decomp-v0",
    "algos": "qmix",
    "instance_per_seed": True,
    "env_args": {"n_agents": 2},
}


def test_format_1_sweeps_do_not_retrain(monkeypatch):
    for name in ("format-1.zip", "format-1-sweeps.zip"):
        zipfile.ZipFile(FIXTURES / name).extractall()
    monkeypatch.setattr(
        "mafqi.sweeps.driver._create_pool", lambda *args: pytest.fail("a run would be trained")
    )
    sweep = functools.partial(mafqi.sweep, algos=["vdn", "qmix"], quiet=True)
    envs, grid = ["decomp-v0", "roster_env:RosterEnv"], {"td_lambda": [0, 0.5]}
    outcomes = sweep(envs, out="sweep", seeds=2, grid=grid, **FORMAT_1_SETTINGS)
    outcomes += sweep(["two-step-v0", "mpe2:mpe/simple_spread-v4"], out="sweep-defaults", seeds=1, steps=200)
    outcomes += sweep(out="sweep-instances", seeds=2, greedy_share=0, **INSTANCE_SETTINGS)
    assert len({outcome.path for outcome in outcomes}) == 16 + 4 + 2
    assert list_directories(out="sweep-instances", **INSTANCE_SETTINGS) == [
        "qmix~2"
    ]  # greedy_share was given
    columns = [f"{algo} td_lambda={value}" for algo in ("vdn", "qmix") for value in (0.0, 0.5)]
    assert list_cells("sweep") == [(env, column, 2) for env in envs for column in columns]
    assert [column for _, column, _ in list_cells("sweep-defaults")] == ["vdn", "qmix"] * 2
