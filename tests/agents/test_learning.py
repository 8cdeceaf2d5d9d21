"""Short runs that learn games whose Q* is known."""

import numpy as np
import pytest

import mafqi
from mafqi.envs import Decomp
from mafqi.training.session import Session

SHORT_RUN_CONFIG = {"steps": 200_000, "collect_steps": 4000, "gradient_steps": 40}


def train_and_score(env, algo, **settings):
    session = Session(mafqi.Config(env=env, algo=algo, seed=100, **(SHORT_RUN_CONFIG | settings)))
    for _ in session:
        pass
    policy = session.policy
    return mafqi.score(policy.game, policy.batched(), policy.q_total)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("vdn", {}),
        ("qmix", {}),
        ("vdn", {"td_lambda": 0.3, "double_q": True, "optimizer": "adam", "share": True}),
    ],
)
def test_decomp_is_learned(algo, settings):
    score = train_and_score("decomp-v0", algo, **settings)
    assert score.normalized_regret < 0.12
    assert score.q_rmse < 0.5 * score.q_std


def test_only_qplex_finds_the_risky_optimum():
    assert train_and_score("nonmonotonic-v0", "qplex").normalized_regret < 0.05
    assert train_and_score("nonmonotonic-v0", "vdn", steps=80_000).normalized_regret > 0.3


def test_a_gru_learns_episodes_longer_than_its_sequences():
    score = train_and_score(
        "independent-v0", "vdn", network="gru", sequence_length=10, steps=80_000, gradient_steps=30
    )
    assert score.normalized_regret < 0.2


def test_learning_never_reads_q_star():
    class HiddenSolution(Decomp):
        def q_star(self, *args):
            raise AssertionError("the learner read the exact solution")

        v_star = gap = optimal_actions = q_star

    session = Session(mafqi.Config(steps=200, collect_steps=20), env=HiddenSolution())
    losses = [iteration.metrics["loss"] for iteration in session]
    assert len(losses) == 10
    assert np.isfinite(losses).all()
