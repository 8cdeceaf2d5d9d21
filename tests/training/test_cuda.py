"""The CUDA path. These tests skip where there is no GPU."""

import pytest
import torch
from run_tools import WALK_ENV

import mafqi
from mafqi.agents import graphs
from mafqi.config.settings import ALGOS
from mafqi.training.session import Session

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("algo", ["vdn", "qmix"])
def test_a_game_is_learned_on_the_gpu(algo):
    run = mafqi.train("independent-v0", algo, steps=100_000, device="cuda", quiet=True)
    assert mafqi.evaluate(run.path)["normalized_regret"] < 0.2


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "gru"},
        {"data": "uniform", "network": "sparse"},
        {"env": WALK_ENV, "algo": "qmix", "double_q": True},
    ],
    ids=["gru", "uniform", "outside"],
)
def test_a_run_resumes_on_either_device(settings):
    run = mafqi.train(**{"env": "decomp-v0"} | settings, steps=400, device="cuda", quiet=True)
    for steps, device in ((500, "cpu"), (600, "cuda")):
        assert (
            mafqi.resume(run.path, steps=steps, device=device, trust_code=True, quiet=True).info.steps
            == steps
        )


def train_weights(algorithm_class=None, **settings):
    config = {"env": "decomp-v0", "steps": 1200, "collect_steps": 200, "gradient_steps": 3, "device": "cuda"}
    session = Session(mafqi.Config(**config | settings), algo=algorithm_class)
    list(session)
    return session.learner.algorithm.state_dict()


def train_eagerly(monkeypatch, **settings):
    monkeypatch.setattr(graphs, "_WARM_UP_CALLS", 10**9)
    return train_weights(**settings)


@pytest.mark.filterwarnings("error:No CUDA graph")
@pytest.mark.parametrize(
    "settings",
    [
        *({"algo": algo} for algo in ALGOS),
        {"network": "gru", "network_args": {"previous_action": True}},
        {"optimizer": "adam", "max_grad_norm": 0.1, "double_q": True, "td_lambda": 0.5},
        {"optimizer": "rmsprop"},
    ],
    ids=str,
)
def test_graphs_compute_the_eager_weights(monkeypatch, settings):
    torch.testing.assert_close(
        train_weights(**settings), train_eagerly(monkeypatch, **settings), atol=1e-3, rtol=1e-3
    )


class ReadingAlgorithm(mafqi.Algorithm):
    def compute_loss(self, batch, targets):
        loss, metrics = super().compute_loss(batch, targets)
        return loss / max(1, loss.item()), metrics


class CountingAlgorithm(mafqi.Algorithm):
    call_count = 0

    def compute_loss(self, batch, targets):
        self.call_count += 1
        return super().compute_loss(batch, {"value": targets["value"] + self.call_count})


@pytest.mark.parametrize(
    ("algo", "cause"), [(ReadingAlgorithm, "waits for the GPU"), (CountingAlgorithm, "call_count")]
)
def test_an_algorithm_that_no_graph_can_hold_runs_eagerly(monkeypatch, algo, cause):
    with pytest.warns(UserWarning, match=f"No CUDA graph is used for the gradient step.*{cause}"):
        weights = train_weights(algorithm_class=algo)
    torch.testing.assert_close(
        weights, train_eagerly(monkeypatch, algorithm_class=algo), atol=1e-3, rtol=1e-3
    )
