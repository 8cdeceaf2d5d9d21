"""Sweeps on a real cluster of two nodes on loopback."""

import contextlib
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest
from sweep_support import (
    SHORT_RUN_CONFIG,
    SHORT_RUN_FLAGS,
    find_marked_processes,
    read_probes,
    read_results,
    start_python,
    wait_until,
    write_mixer,
)
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

import mafqi
from mafqi.runs import Run

SWEEP = ["-m", "mafqi", "sweep", "--envs", "own_env:make", "--algos", "mixer.py:Probe", *SHORT_RUN_FLAGS]
SWEEP += ["--seeds", "2", "--checkpoint-seconds", "0.2", "--env-arg", "relative=name.txt"]
ENV_CODE = """
import mafqi
def make(relative, absolute):
    assert ("mafqi-" in __file__) == ("mafqi-" in absolute), "a node must read its own copy"
    return mafqi.make_game(open(relative).read(), n_agents=int(open(absolute).read()))
"""
NO_AUTH = {"RAY_AUTH_MODE": "disabled"}


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """The process of two_nodes.py and the cluster's address. No process may outlive it."""
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray looks for a token
    script = str(Path(__file__).with_name("two_nodes.py"))
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as directory,  # Ray's sockets need a short path
        start_python(f"{tmp_path}-ray", script, RAY_TMPDIR=directory, TMPDIR=directory) as nodes,
    ):
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:"), nodes.communicate()
        yield nodes, address
        processes = psutil.Process(nodes.pid).children(recursive=True)
        nodes.communicate(timeout=120)
        wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes))
        assert not find_marked_processes(str(tmp_path))


def list_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses |= {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
    return addresses


def read_driver_steps():
    return [Run.open(path.parent).info.steps for path in sorted(Path("cluster").rglob("run.json"))]


def test_a_killed_node_loses_no_run_and_changes_no_result(tmp_path, cluster):
    (nodes, address), mark, slow = cluster, str(tmp_path), Path("slow")
    write_mixer(tmp_path)
    for name, text in {"own_env.py": ENV_CODE, "name.txt": "decomp-v0", "count.txt": "2"}.items():
        Path(name).write_text(text)
    sweep = [*SWEEP, "--env-arg", f"absolute={tmp_path / 'count.txt'}"]
    with start_python(mark, *sweep, "--out", "local", "--jobs", "1") as local:
        assert local.wait(240) == 0, local.communicate()
    Path("probes").unlink()

    sweep += ["--out", "cluster", "--ray", address]
    slow.touch()
    with start_python(mark, *sweep, **NO_AUTH) as driver:
        wait_until(lambda: len(list(Path().glob("slowed-*"))) == 2, driver)
        wait_until(lambda: len(steps := read_driver_steps()) == 2 and min(steps) > 0, driver)
        # As in TensorBoard, each event file is opened once, during the run.
        loaders = [EventFileLoader(str(path)) for path in Path("cluster").rglob("events.*")]
        assert max(event.step for loader in loaders for event in loader.Load()) < SHORT_RUN_CONFIG["steps"]
        processes = [*psutil.Process(nodes.pid).children(recursive=True), psutil.Process(driver.pid)]
        assert set() < list_listening_addresses(processes) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        print(file=nodes.stdin, flush=True)
        assert nodes.stdout.readline() == "killed\n"
        slow.unlink()
        assert driver.wait(240) == 0, driver.communicate()
    assert max(event.step for loader in loaders for event in loader.Load()) == SHORT_RUN_CONFIG["steps"]
    assert read_results("cluster") == read_results("local")
    assert [status for status, *_ in read_results("cluster").values()] == ["finished"] * 2
    probes = read_probes(tmp_path)
    assert len({probe["pid"] for probe in probes}) == 3  # one run started twice
    assert all(probe["gpus"] == "0" and not probe["file"].startswith(mark) for probe in probes)

    slow.touch()  # on the remaining node, SIGTERM must return the active run's checkpoint to the driver
    before = set(Path().glob("slowed-*"))
    with start_python(mark, *sweep, "--seeds", "3", "--gpus-per-run", "0", **NO_AUTH) as driver:
        wait_until(lambda: set(Path().glob("slowed-*")) - before, driver)
        driver.send_signal(signal.SIGTERM)
        assert driver.wait(240) == 143
    stopped = Run.open("cluster/own_env.make/Probe/seed2").info
    assert stopped.status == "interrupted" and stopped.steps > 0
    assert read_probes(tmp_path)[-1]["gpus"] == ""


def test_connection_errors_name_their_cause(tmp_path, cluster):
    arguments = ["sweep", "--envs", "matrix-v0", "--out", "out", "--ray", cluster[1]]
    loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # for the case that imports Ray before the sweep
    uv_check = "import ray; assert not ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    for setup, check, variables, message in [
        ("", uv_check, {"RAY_AUTH_MODE": "token"}, "it has no token"),
        ("import ray; ray.__version__ = '2.0.0'", "", NO_AUTH | loopback, "Ray: 2.0.0"),
    ]:
        code = (
            f"import mafqi.cli\n{setup}\ncode = mafqi.cli.main({arguments})\n{check}\nraise SystemExit(code)"
        )
        with start_python(str(tmp_path), "-c", code, **variables) as driver:
            error = driver.communicate(timeout=240)[1]
        assert driver.returncode == 2 and message in error and "Run the sweep on" not in error, error
    assert not Path("out").exists()


def test_an_address_without_a_cluster_is_rejected():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # held, so that nothing else listens there
        with pytest.raises(mafqi.InputError, match="Cannot connect"):
            mafqi.sweep("decomp-v0", out="out", ray=f"127.0.0.1:{reserved.getsockname()[1]}")
    for address in ("local", "auto", ""):
        with pytest.raises(mafqi.InputError, match="HOST:PORT"):
            mafqi.sweep("decomp-v0", out="out", ray=address)
    assert not Path("out").exists()


def test_gpus_are_split_among_the_cores():
    from mafqi.sweeps.cluster import compute_capacity, compute_gpu_fraction

    nodes = [{"CPU": 12, "GPU": 4}, {"CPU": 4, "GPU": 2}, {"CPU": 8}]
    assert compute_gpu_fraction(nodes, threads=1) == 0.3333
    assert compute_capacity(nodes, 1, 0.3333) == 12 + 4
    assert compute_capacity(nodes, 2, 0.4) == 6 + 2
    assert compute_gpu_fraction(nodes[2:], threads=1) == 0
    assert compute_capacity(nodes, 4, 0) == 3 + 1 + 2
