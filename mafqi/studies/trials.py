"""What the studies share: training in memory, and the errors that the theorems speak of."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from mafqi import theory
from mafqi.agents.policy import Policy
from mafqi.config import Config
from mafqi.envs import Game
from mafqi.envs.game import Array
from mafqi.envs.scoring import Q_POINTS, QFunction
from mafqi.training.session import Session

_ROLLOUT_POINTS = 256


def learner(env: str, seed: int, gamma: float, iterations: int, n: int, updates: int, **more: Any) -> Session:
    """VDN on uniform data, unless `more` says otherwise. The seed also picks the game's instance."""
    settings = {"data": "uniform", "device": "cpu", **more}
    settings["env_args"] = {"instance": seed, **more.get("env_args", {})}
    sizes = {"steps": iterations * n, "collect_steps": n, "gradient_steps": updates}
    return Session(Config.of({"env": env, "seed": seed, "gamma": gamma, **sizes, **settings}))


def iterates(session: Session) -> Iterator[tuple[Policy, Policy]]:
    """Train, giving Q_{k-1} and Q_k after each iteration."""
    before = theory.snapshot(session.policy)
    for _ in session:
        after = theory.snapshot(session.policy)
        yield before, after
        before = after


def final_errors(session: Session) -> dict[str, float]:
    """Train to the end, and measure the last iterate in every norm."""
    game, errors = session.policy.game, {}
    for before, after in iterates(session):
        if session.is_finished:
            errors = {"one_step_error": theory.one_step_error(game, before, after, points=Q_POINTS)}
    errors |= q_errors(game, session.policy.q_total) | policy_losses(game, session.policy)
    return errors | {"r_max": game.reward_bound} | session.policy.agents.compute_metrics()


def exact_errors(game: Game, iterations: int, seed: int) -> list[dict[str, float]]:
    """The errors of exact projected iteration at the grid's points, and how far each step moves."""
    first, *rest = islice(theory.projected_iteration(game, seed=seed), iterations + 1)
    s, a = _points(game, Q_POINTS)
    s = first.grid.snap(s)
    values, best = np.array([q(s, a) for q in (first, *rest)]), game.q_star(s, a)
    moves = np.sqrt(np.mean(np.diff(values, axis=0) ** 2, axis=1))
    return [{"k": k, **_norms(values[k] - best), "move": float(move)} for k, move in enumerate(moves, 1)]


def q_errors(game: Game, q: QFunction) -> dict[str, float]:
    s, a = _points(game, Q_POINTS)
    return _norms(q(s, a) - game.q_star(s, a))


def policy_losses(game: Game, policy: Policy) -> dict[str, float]:
    """Q* - Q^pi, on average and at worst, with mu uniform."""
    s, a = _points(game, _ROLLOUT_POINTS)
    lost = game.q_star(s, a) - theory.q_pi(game, policy, draws=8)(s, a)
    return {"policy_mean_loss": float(lost.mean()), "policy_max_loss": float(lost.max())}


def reward_max(game: Game) -> float:
    """The largest sampled |R|. It is at most R_max, so a bound that holds with it holds as printed."""
    return float(np.abs(game.reward(*_points(game, Q_POINTS))).max())


def _norms(error: Array) -> dict[str, float]:
    return {"q_rmse": float(np.sqrt(np.mean(error**2))), "q_max_error": float(np.abs(error).max())}


def _points(game: Game, n: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(1)
    return game.sample_states(n, rng), game.sample_actions(n, rng)
