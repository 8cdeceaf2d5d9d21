"""The example notebook, and then what users add to one, in one real kernel on loopback."""

import base64
import io
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

from mafqi.runs import Run

NOTEBOOK = Path(__file__).parents[2] / "examples/quickstart.ipynb"
DEFINITIONS = """
import copy, os, pickle, signal, torch
from tiny_envs import ONE, CopyBit

class CellEnv(CopyBit):
    length = 2

def make_env():
    return CellEnv()

class CellNetwork(torch.nn.Linear):
    def __init__(self, observation_space, n_actions):
        super().__init__(1, n_actions)

class CellMixer(mafqi.VDN):
    pass

def interrupt(info):
    if info.steps == 80:
        os.kill(os.getpid(), signal.SIGINT)  # as the kernel's stop button does
"""
INTERRUPTED = """
settings = {"steps": 160, "collect_steps": 40, "n_envs": 2, "gradient_steps": 2, "workers": 1}
mafqi.train(make_env, CellMixer, network=CellNetwork, run_dir="cell", callback=interrupt, **settings)
"""
RESUMED = """
assert mafqi.runs.Run.open("cell").info.steps == 80
run = mafqi.resume("cell", trust_code=True, workers=0)
policy, observations = mafqi.load(run, trust_code=True), {"a": ONE, "b": ONE}
assert pickle.loads(pickle.dumps(policy)).value(observations) == policy.value(observations)
mafqi.evaluate(run, episodes=2, trust_code=True)["episodes"]
"""
REDEFINED = """
class CellNetwork(CellNetwork):
    def forward(self, observations):
        return -super().forward(observations)

mafqi.load(run, trust_code=True)
"""


def get_text(cell, stream):
    return "".join(output.text for output in cell.outputs if output.get("name") == stream)


def test_the_example_runs_and_a_kernel_survives_an_interrupt(monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(Path(name.lower()).absolute()))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    training = next(cell for cell in notebook.cells if cell.cell_type == "code")
    added = [nbformat.v4.new_code_cell(source) for source in (DEFINITIONS, INTERRUPTED, RESUMED, REDEFINED)]
    _, interrupted, resumed, redefined = added
    interrupted.metadata.tags = redefined.metadata.tags = ["raises-exception"]
    notebook.cells += added
    NotebookClient(notebook, timeout=300).execute()

    assert "100%|" in get_text(training, "stdout") and "mafqi.evaluate(" in get_text(training, "stdout")
    assert not get_text(training, "stderr")
    curve = Image.open(io.BytesIO(base64.b64decode(training.outputs[-1].data["image/png"])))
    assert len(curve.getcolors(10**6)) > 100 and Path("policy.onnx").exists()

    assert interrupted.outputs[-1].traceback == ["KeyboardInterrupt: training was interrupted."]
    assert "mafqi.resume('cell'" in get_text(interrupted, "stderr")
    assert resumed.outputs[-1].data["text/plain"] == "2" and Run.open("cell").info.status == "finished"
    assert "Pass it again" in redefined.outputs[-1].evalue
