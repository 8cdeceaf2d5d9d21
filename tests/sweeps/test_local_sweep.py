"""Real sweeps of short runs."""

import os
import signal
from pathlib import Path

import pytest
from report_support import list_cells, read_table
from sweep_support import (
    SHORT_RUN_CONFIG,
    SHORT_RUN_FLAGS,
    find_marked_processes,
    read_results,
    start_python,
    wait_until,
    write_mixer,
)

import mafqi
from mafqi.runs import Run
from mafqi.runs.files import lock_directory
from mafqi.sweeps.jobs import create_jobs
from mafqi.sweeps.local import LocalPool
from mafqi.sweeps.plan import Plan


def get_weight_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*.safetensors")}


def test_a_sweep_trains_what_train_would_and_then_skips_it(shell):
    Path("grid.toml").write_text(
        'envs = ["decomp-v0"]\nseeds = 7\ninstance_per_seed = true\nlearning_rate = 0.01\n'
        "[env_args]\nstate_dim = 1\n[grid]\nenv_args.n_agents = [2, 3]\n"
    )
    command = ["sweep", "--config", "grid.toml", "--algos", "qmix", "--seeds", 2, "--first-seed", 100]
    command += ["--env-arg", "max_cycles=10", "--jobs", 2, "--out", "out", *SHORT_RUN_FLAGS]
    first = shell(*command)
    assert first.returncode == 0 and "[4/4]" in first.stdout, first.stderr
    swept = read_results("out")
    assert set(swept) == {f"decomp-v0,n_agents={n}/qmix/seed{s}" for n in (2, 3) for s in (100, 101)}

    env_args = {"state_dim": 1, "max_cycles": 10, "n_agents": 3, "instance": 101}
    settings = SHORT_RUN_CONFIG | {"env_args": env_args, "learning_rate": 0.01, "seed": 101, "workers": 0}
    mafqi.train("decomp-v0", "qmix", run_dir="single/run", quiet=True, **settings)
    assert swept["decomp-v0,n_agents=3/qmix/seed101"] == read_results("single")["run"]

    before = get_weight_mtimes("out")
    assert "4 finished" in shell(*command).stdout and get_weight_mtimes("out") == before

    assert list_cells("out") == [
        (f"decomp-v0 max_cycles=10 n_agents={n} state_dim=1", "qmix", 2) for n in (2, 3)
    ]

    mafqi.resume("out/decomp-v0,n_agents=2/qmix/seed100", steps=440, quiet=True)
    rejected = shell(*command)
    assert rejected.returncode == 2 and "other settings" in rejected.stderr


def test_a_run_that_raises_or_dies_does_not_affect_others(shell, tmp_path):
    write_mixer(tmp_path)
    algos = [f"mixer.py:{name}" for name in ("Crashing", "Raising", "Missing", "Probe")]
    command = ["sweep", "--envs", "mpe2:mpe/simple_spread-v4", "--algos", *algos, "--seeds", 1, "--jobs", 1]
    done = shell(*command, "--out", "out", *SHORT_RUN_FLAGS, "--n-envs", 2)
    assert done.returncode == 1 and "3 failed, 1 finished" in done.stdout
    assert "signal 9" in done.stderr and "RuntimeError: invalid <b>input</b>" in done.stderr
    assert "Traceback" in Path("out/simple_spread-v4/Raising/seed0.log").read_text()
    assert Run.open("out/simple_spread-v4/Probe/seed0").config.workers == 0

    page = mafqi.report("out").read_text()
    statuses = {line["column"]: line["status"] for line in read_table("results.csv", "out")}
    assert statuses == {"Crashing": "failed", "Raising": "failed", "Missing": "failed", "Probe": "finished"}
    assert "compared by return" in page and "signal 9" in page and "<b>input" not in page


def test_a_stopped_sweep_saves_its_run_and_leaves_no_process(tmp_path):
    write_mixer(tmp_path)
    command = ["-m", "mafqi", "sweep", "--envs", "decomp-v0", "--algos", "mixer.py:Probe", "--seeds", "1"]
    command += ["--out", "out", *SHORT_RUN_FLAGS]
    mark, directory, reached = str(tmp_path), Path("out/decomp-v0/Probe/seed0"), 0
    Path("slow").touch()
    for send, number, code in [(os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)]:
        with start_python(mark, *command) as sweep:
            wait_until(lambda: any(Path().glob("slowed-*")), sweep)
            send(sweep.pid, number)
            assert sweep.wait(120) == code
            wait_until(lambda: not find_marked_processes(mark))
            assert "Traceback" not in sweep.stderr.read()
        info = Run.open(directory).info
        assert info.status == "interrupted" and info.steps > reached
        reached = info.steps
        next(Path().glob("slowed-*")).unlink()
    Path("slow").unlink()

    # The directory names another file of the same name, which must not be run.
    Path("untrusted").mkdir()
    Path("untrusted/mixer.py").write_text("open('ran', 'w')\n")
    config = directory / "config.toml"
    config.write_text(config.read_text().replace("mixer.py", "untrusted/mixer.py"))
    with start_python(mark, *command) as sweep:
        assert sweep.wait(240) == 0, sweep.communicate()
    assert not Path("ran").exists()
    mafqi.train(
        "decomp-v0", "mixer.py:Probe", run_dir="single/run", quiet=True, workers=0, **SHORT_RUN_CONFIG
    )
    assert read_results("out")["decomp-v0/Probe/seed0"] == read_results("single")["run"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"envs": None}, "--envs ladder"),
        ({"envs": "lader"}, "Did you mean 'ladder'"),
        ({"envs": "env.py"}, "env.py:make_env"),
        ({"algos": "qmx"}, "Did you mean 'qmix'"),
        ({"algos": "gone.py:Mixer"}, "no file"),
        ({"seeds": 0}, "seeds must be"),
        ({"jobs": 0}, "jobs must be"),
        ({"seed": 3}, "first_seed"),
        ({"gpus_per_run": 0.5}, "--ray"),
        ({"env_args": {"n_agent": 3}}, "n_agents"),
        ({"env_args": {"instance": 3}, "instance_per_seed": True}, "Keep one"),
        ({"grid": {"n_agents": [2]}}, "env_args.n_agents"),
        ({"grid": {"algo_args.size": [2]}, "algo_args": {"size": 1}}, "second time"),
        ({"grid": {"steps": 500}}, "list of values"),
        ({"grid": {"steps": [500]}, "steps": 100}, "second time"),
        ({"grid": {"threads": [1, 2]}}, "cannot vary"),
        ({"grid": {"steps": range(1, 30_000)}}, "limit"),
    ],
)
def test_invalid_input_is_rejected_before_anything_is_written(given, message):
    with pytest.raises(mafqi.InputError, match=message):
        mafqi.sweep(**{"envs": "decomp-v0", "out": "out"} | given)
    assert not Path("out").exists()


def test_one_sweep_at_a_time_in_a_directory():
    with lock_directory(Path("out")), pytest.raises(mafqi.InputError, match="Another sweep"):
        mafqi.sweep("ladder", out="out")


def test_the_default_worker_count_respects_a_cpu_quota(monkeypatch):
    monkeypatch.setattr("loky.backend.context._cpu_count_cgroup", lambda *args: 1)
    jobs = create_jobs(Plan(envs="matrix-v0").build_cells(), range(4), Path("out"))
    assert LocalPool(jobs, None).description == "1 at a time"
