"""Additive functions (sums over agents), and the projection of Lemma D.5 onto them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.finite import FiniteGame
from mafqi.envs.game import Array, Game
from mafqi.envs.render import list_cells
from mafqi.envs.scoring import QFunction

if TYPE_CHECKING:
    from mafqi.agents.policy import Policy

# A Policy or an Additive is maximized per agent. Any other function needs a search over joint actions.
type Critic = "Policy | QFunction"

_DEFAULT_CELLS = {1: 64, 2: 16}  # cells per axis, by state_dim
_DEFAULT_SAMPLES = 1 << 17  # grid points times draws
MAX_SAMPLES = 1 << 23  # of `draws`, of `points`, and of their product


def get_q_function(q: Critic) -> QFunction:
    return q if callable(q) else q.q_total


def project(table: ArrayLike, marginals: Sequence[ArrayLike] | None = None) -> Array:
    """Project `table` onto the sums over its axes. By Lemma D.5 this is sum_i E[f | x_i] - (N - 1) E[f].

    It minimizes the mean squared error under the product of `marginals`: one per axis, uniform by default.
    """
    nearest: Array = reduce(np.add.outer, _compute_components(np.asarray(table, dtype=float), marginals))
    return nearest


def _compute_components(table: Array, marginals: Sequence[ArrayLike] | None = None) -> list[Array]:
    marginals = [np.ones(size) for size in table.shape] if marginals is None else marginals
    weights = [np.asarray(marginal, dtype=float) for marginal in marginals]
    shapes_match = [w.shape for w in weights] == [(size,) for size in table.shape]
    if not (weights and shapes_match and all(0 < w.sum() < np.inf and w.min() >= 0 for w in weights)):
        raise InputError(
            f"Give one marginal per axis of the table, {table.shape}, with non-negative weights."
        )
    weights = [w / w.sum() for w in weights]
    means = [
        reduce(np.matmul, (weights[:i] + weights[i + 1 :])[::-1], np.moveaxis(table, i, 0))
        for i in range(table.ndim)
    ]
    return [mean - (1 - 1 / table.ndim) * (means[0] @ weights[0]) for mean in means]


class Grid:
    """The states that index an agent's table: those of a finite game, or the centres of equal cells."""

    def __init__(self, game: Game, cells: int | None = None, draws: int | None = None) -> None:
        self.game, dim = game, game.state_dim
        if isinstance(game, FiniteGame):
            self.points = game.states[:, 0]
            return
        if cells is None and dim not in _DEFAULT_CELLS:
            raise InputError(
                f"There is no default grid for state_dim={dim}. Pass cells=, the count per axis."
            )
        self.cells = (
            _DEFAULT_CELLS[dim] if cells is None else validate_integer("cells", cells, 1, MAX_SAMPLES)
        )
        size = self.cells**dim
        self.draws = (
            max(1, _DEFAULT_SAMPLES // size) if draws is None else validate_integer("draws", draws, 1)
        )
        if size * self.draws > MAX_SAMPLES:
            raise InputError(
                f"{size:,} grid points with {self.draws:,} draws each exceed {MAX_SAMPLES:,} samples. "
                "Lower cells= or draws=."
            )
        self.points = ((np.indices([self.cells] * dim).reshape(dim, -1).T + 0.5) / self.cells).astype("f4")

    def find_indices(self, s: Array) -> Array:
        """Return the index of each agent's nearest point, (n, N)."""
        if isinstance(self.game, FiniteGame):
            return np.asarray(s.argmax(axis=2))
        coordinates = np.minimum(s * self.cells, self.cells - 1).astype(np.intp)
        return np.asarray(coordinates @ self.cells ** np.arange(s.shape[2])[::-1])

    def snap(self, s: Array) -> Array:
        """Return the nearest states on the grid."""
        return np.asarray(self.points[self.find_indices(s)])

    def compute_components(self, compute_mean: Callable[[Array, Array, int], Array], seed: int) -> Array:
        """Apply Lemma D.5 in a continuous game, and return each agent's term as (agent, point, action, ...).

        `compute_mean(s, a, block)` averages f over each group of `draws` rows. The other agents take the same
        quasi-random values in every group, so an additive f is recovered exactly.
        """
        from scipy.stats import qmc

        game, n, size = self.game, self.game.n_agents, len(self.points)
        uniform = (
            qmc.Halton(n * (game.state_dim + 1), seed=seed).random(self.draws).reshape(self.draws, n, -1)
        )
        states = np.tile(uniform[..., 1:].astype(np.float32), (size, 1, 1))
        actions = np.tile((uniform[..., 0] * game.action_counts).astype(np.int64), (size, 1))
        overall_mean = compute_mean(states, actions, n).mean(axis=0)
        components = np.zeros((n, size, game.n_actions, *overall_mean.shape))
        for i, count in enumerate(game.action_counts):
            s, a = states.copy(), actions.copy()
            s[:, i] = self.points.repeat(self.draws, axis=0)
            for action in range(count):
                a[:, i] = action
                components[i, :, action] = compute_mean(s, a, i) - (1 - 1 / n) * overall_mean
        return components


@dataclass(frozen=True)
class Additive:
    """Q(s, a) = sum_i tables[i, the grid point nearest s_i, a_i]. It is callable as a Q-function."""

    grid: Grid
    tables: Array  # (agent, point, action)

    def __call__(self, s: Array, a: Array) -> Array:
        game = self.grid.game
        indices = self.grid.find_indices(game.check_states(s))
        utilities = self.tables[np.arange(game.n_agents), indices, game.check_actions(a, (len(indices),))]
        return np.asarray(utilities.sum(axis=1))

    def get_masked_tables(self) -> Array:
        """Return the tables with -inf for each action outside an agent's action space."""
        counts = np.reshape(self.grid.game.action_counts, (-1, 1, 1))
        return np.where(np.arange(self.tables.shape[2]) < counts, self.tables, -np.inf)

    def greedy(self, s: Array) -> Array:
        """Return each agent's greedy action, (n, N)."""
        indices = self.grid.find_indices(self.grid.game.check_states(s))
        return np.asarray(self.get_masked_tables().argmax(axis=2)[np.arange(len(self.tables)), indices])


def nearest_additive(
    game: Game, q: Critic, *, cells: int | None = None, draws: int | None = None, seed: int = 0
) -> Additive:
    """Project `q` under the uniform sigma: exactly in a finite game, and otherwise on a grid.

    The grid has `cells` along each axis, and each entry averages over `draws` values of the other agents.
    """
    grid, f = Grid(game, cells, draws), get_q_function(q)
    if not isinstance(game, FiniteGame):
        return Additive(
            grid, grid.compute_components(lambda s, a, _: f(s, a).reshape(-1, grid.draws).mean(1), seed)
        )
    # The agents share their state, so sigma is a product only within each state.
    tables = np.zeros((game.n_agents, len(grid.points), game.n_actions))
    for state, table in enumerate(np.reshape(f(*list_cells(game)), (-1, *game.action_counts))):
        for i, component in enumerate(_compute_components(table)):
            tables[i, state, : len(component)] = component
    return Additive(grid, tables)


def distance_from_additive(
    game: Game, q: Critic, again: "Critic | None" = None, *, points: int = 4096, seed: int = 0
) -> float:
    """Estimate the root mean square of `q` minus its projection under the uniform sigma, without a grid.

    If `q` is itself a noisy estimate, pass an independent estimate as `again` to remove the bias.
    """
    rng, points = np.random.default_rng(seed), validate_integer("points", points, 1, MAX_SAMPLES)
    s, a = game.sample_states(points, rng), game.sample_actions(points, rng)

    def estimate_residual(f: QFunction) -> Array:
        """Return an unbiased one-sample estimate of f - Proj f, which is exactly 0 for an additive f."""
        other_s = s if isinstance(game, FiniteGame) else game.sample_states(points, rng)
        other_a = game.sample_actions(points, rng)
        total: Array = f(s, a) + (game.n_agents - 1) * f(other_s, other_a)
        for agent_mask in np.eye(game.n_agents, dtype=bool):
            total = total - f(np.where(agent_mask[:, None], s, other_s), np.where(agent_mask, a, other_a))
        return total

    return float(
        np.sqrt(
            max(
                np.mean(estimate_residual(get_q_function(q)) * estimate_residual(get_q_function(again or q))),
                0,
            )
        )
    )
