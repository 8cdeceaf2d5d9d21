"""Regret against a log's exploration, with and without conservatism: the concentration assumption."""

import contextlib
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mafqi.agents.data.actor import Rollout
from mafqi.agents.data.conversion import convert_to_dataset
from mafqi.agents.data.dataset import write_dataset
from mafqi.agents.policy import Policy
from mafqi.config import Config
from mafqi.envs import score
from mafqi.envs.game import Array
from mafqi.evaluation.episodes import play_episodes, score_policy
from mafqi.studies.table import Report, Row, Table, make_log_axes
from mafqi.training.session import Session

SEED_COUNT = 4
_GAME = "decomp-v0"
_METHODS = {"logging": "the logging policy", "plain": "--conservatism 0", "default": "the default"}


def list_trials(quick: bool) -> list[Row]:
    if quick:
        sizes = {"steps": 8000, "collect_steps": 1000, "gradient_steps": 10, "hidden_sizes": (32, 32)}
        return [{"epsilons": (0.0, 1.0), "episodes": 40, **sizes}]
    return [{"epsilons": (0.0, 0.1, 0.5, 1.0), "episodes": 1000}]


def run_trial(seed: int, epsilons: tuple[float, ...], episodes: int, **sizes: Any) -> list[Row]:
    def train(**settings: Any) -> Session:
        common = {"env": _GAME, "seed": seed, "env_args": {"instance": seed}, "device": "cpu"}
        session = Session(Config.of(common | sizes | settings))
        for _ in session:
            pass
        return session

    online, rows = train(), []
    with tempfile.TemporaryDirectory() as directory:
        for epsilon in epsilons:
            path = Path(directory, "log.npz")
            _write_episodes(online, path, episodes, epsilon)
            default = train(data=str(path))
            plain = train(data=str(path), conservatism=0) if default.config.conservatism else default
            common: Row = {"epsilon": epsilon, "seed": seed}
            regret = score_exploring_policy(online.policy, epsilon, episodes, seed)
            rows.append(common | {"method": "logging", "normalized_regret": regret})
            for method, session in (("plain", plain), ("default", default)):
                regret = score_policy(session.policy, episodes, seed)["normalized_regret"]
                results = {"normalized_regret": regret, "conservatism": session.config.conservatism}
                rows.append(common | {"method": method} | results)
    return rows


def score_exploring_policy(policy: Policy, epsilon: float, episodes: int, seed: int) -> float:
    """The normalized regret of `policy` when each agent acts at random with probability `epsilon`."""
    game, act_greedily, rng = policy.game, policy.batched(), np.random.default_rng([seed, 3])

    def act(observations: Array) -> Array:
        explores = rng.random(observations.shape[:2]) < epsilon
        return np.where(explores, game.sample_actions(len(observations), rng), act_greedily(observations))

    return score(game, act, episodes=episodes, seed=seed).normalized_regret


def _write_episodes(session: Session, path: Path, count: int, epsilon: float) -> None:
    rollouts: list[Rollout] = []
    limit, seed = session.policy.game.max_cycles, session.evaluation_seed
    with contextlib.closing(session.make_env(count, with_state=False)) as env:
        play_episodes(env, session.policy.agents, count, limit, seed, epsilon, rollouts)
    write_dataset(path, convert_to_dataset(rollouts, session.spec))


def make_report(table: Table) -> Report:
    figure, (ax,) = make_log_axes(1, 1)
    for method, label in _METHODS.items():
        style = {"color": "grey", "linestyle": "--"} if method == "logging" else {"marker": "o"}
        table.select_rows(method=method).plot(ax, "epsilon", "normalized_regret", label=label, **style)
    epsilons = [epsilon for epsilon, _ in table.group_by("epsilon")]
    ax.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
    ax.set(xlabel="the log's epsilon", ylabel="normalized regret", title=f"VDN on a log of {_GAME}")
    ax.legend()
    findings = []
    for epsilon, rows in table.group_by("epsilon"):
        regrets = ", ".join(
            f"{label} {rows.select_rows(method=method).compute_geomean('normalized_regret'):.3f}"
            for method, label in _METHODS.items()
        )
        weight = rows.select_rows(method="default").get_column("conservatism").mean()
        findings.append(f"Normalized regret at epsilon {epsilon:g}: {regrets} (conservatism {weight:.2g}).")
    return figure, findings
