"""A mixer that a test can observe and slow down, and helpers that track a sweep's processes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from mafqi.runs import Run

SHORT_RUN_CONFIG = {
    "steps": 400,
    "collect_steps": 20,
    "gradient_steps": 2,
    "eval_every": 200,
    "eval_episodes": 4,
}
SHORT_RUN_CONFIG |= {"batch_size": 32, "hidden_sizes": (8,)}
SHORT_RUN_FLAGS = [
    word for k, v in SHORT_RUN_CONFIG.items() for word in (f"--{k.replace('_', '-')}", str(v).strip("(,)"))
]

MIXER = """
import json, os, pathlib, time
import mafqi
from helper import WEIGHT

PROBE_DIRECTORY = pathlib.Path({directory!r})

class Probe(mafqi.Mixer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        probe = dict(gpus=os.getenv("CUDA_VISIBLE_DEVICES"), threads=os.getenv("OMP_NUM_THREADS"))
        with open(PROBE_DIRECTORY / "probes", "a") as file:
            file.write(json.dumps(probe | dict(pid=os.getpid(), file=__file__)) + "\\n")
        self.calls = 0

    def forward(self, q, state):
        self.calls += 1
        if self.calls > 12 and (PROBE_DIRECTORY / "slow").exists():
            (PROBE_DIRECTORY / f"slowed-{{os.getpid()}}").touch()
            time.sleep(0.4)
        return WEIGHT * q.sum(1)

class Raising(mafqi.Mixer):
    def forward(self, q, state):
        raise RuntimeError("invalid <b>input</b>")

class Crashing(mafqi.Mixer):
    def forward(self, q, state):
        os.kill(os.getpid(), 9)
"""


def write_mixer(directory):
    (directory / "mixer.py").write_text(MIXER.format(directory=str(directory)))
    (directory / "helper.py").write_text("WEIGHT = 1.5\n")


def read_probes(directory):
    """What each run's mixer recorded when it was constructed."""
    return [json.loads(line) for line in (directory / "probes").read_text().splitlines()]


def read_results(directory):
    """Every run's weights, and its evaluations without their times."""
    found = {}
    for path in Path(directory).rglob("run.json"):
        run = Run.open(path.parent)
        history = [{k: v for k, v in row.items() if k != "seconds"} for row in run.history()]
        weights = (run.path / "policy.safetensors").read_bytes()
        found[run.path.relative_to(directory).as_posix()] = (run.info.status, run.config, history, weights)
    return found


def wait_until(condition, process=None):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "timeout"
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.05)


def find_marked_processes(mark):
    """The live processes that inherited `mark` from `start_python`, whoever their parent is now."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("MAFQI_TEST_MARK") == mark:
                found.append(process)
    return found


@contextlib.contextmanager
def start_python(mark, *args, **env):
    """Python in a process group of its own. Its remaining processes are killed on exit."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | env | {"MAFQI_TEST_MARK": mark}
    with subprocess.Popen([sys.executable, *args], text=True, env=env, process_group=0, **pipes) as process:
        try:
            yield process
        finally:
            children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
            for remaining in [*children, *find_marked_processes(mark)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    remaining.kill()
