"""The distance of TQ from the additive class, in every game: Proposition 3.1."""

import numpy as np

from mafqi import make_game, theory
from mafqi.envs import GAMES, Game, compute_ci95
from mafqi.envs.game import Array
from mafqi.envs.scoring import QFunction
from mafqi.studies.table import Report, Row, Table, format_interval, make_log_axes

SEED_COUNT = 5
_CRITICS = {"zero": "Q = 0, so TQ = R", "additive": "a random additive Q", "general": "a random general Q"}
_TOLERANCE = 1e-5  # the games compute in float32


def list_trials(quick: bool) -> list[Row]:
    games = ("decomp-v0", "independent-v0", "two-state-v0") if quick else GAMES
    return [{"env": env, "points": 256 if quick else 2048, "draws": 2 if quick else 4} for env in games]


def run_trial(seed: int, env: str, points: int, draws: int) -> list[Row]:
    game, rows = make_game(env, instance=seed), []
    for kind in _CRITICS:
        q = _make_random_critic(game, kind, np.random.default_rng(seed))
        first, second = (theory.bellman(game, q, draws=draws, seed=2 * seed + i) for i in (1, 2))
        distance = theory.distance_from_additive(game, first, second, points=points, seed=seed)
        rows.append({"game": env, "critic": kind, "seed": seed, "distance": distance})
    return rows


def _make_random_critic(game: Game, kind: str, rng: np.random.Generator) -> QFunction:
    """Each agent's term is a plane wave with a phase per action. The terms are summed or multiplied."""
    waves = np.pi * rng.standard_normal((game.n_agents, game.state_dim))
    phases = rng.uniform(0, 2 * np.pi, (game.n_agents, 1)) + rng.uniform(
        0, 0.5, (game.n_agents, game.n_actions)
    )
    waves, phases = waves.astype(np.float32), phases.astype(np.float32)

    def q(s: Array, a: Array) -> Array:
        terms = [np.sqrt(2) * np.cos(s[:, i] @ waves[i] + phases[i, a[:, i]]) for i in range(game.n_agents)]
        return np.asarray(np.prod(terms, axis=0) if kind == "general" else np.sum(terms, axis=0))

    return (lambda s, a: np.zeros(len(s))) if kind == "zero" else q


def make_report(table: Table) -> Report:
    figure, (ax,) = make_log_axes(1, 1)
    games = table.group_by("game")
    for i, (kind, label) in enumerate(_CRITICS.items()):
        distances = [game_rows.select_rows(critic=kind).get_column("distance") for _, game_rows in games]
        means = np.mean(distances, axis=1)
        bars = ax.bar(
            np.arange(len(games)) + 0.27 * (i - 1),
            means,
            0.27,
            yerr=[*map(compute_ci95, distances)],
            label=label,
        )
        ax.bar_label(bars, ["0" if mean < _TOLERANCE else "" for mean in means], color=f"C{i}")
    ax.set_xticks(range(len(games)), [env.removesuffix("-v0") for env, _ in games], fontsize=9)
    ax.set_yscale("symlog", linthresh=0.1)
    ax.set(ylabel=r"$\Vert TQ - \mathrm{Proj}\, TQ \Vert_\sigma$", ylim=(0, 10))
    ax.legend(loc="upper left")
    findings = []
    for env, game_rows in games:
        summary = ", ".join(
            f"{kind} {format_interval(critic_rows.get_column('distance'), '.3f')}"
            for kind, critic_rows in game_rows.group_by("critic")
        )
        is_additive = game_rows.get_column("distance").max() < _TOLERANCE
        findings.append(f"{env}: {summary}.{' TQ was additive for every Q.' if is_additive else ''}")
    return figure, findings
