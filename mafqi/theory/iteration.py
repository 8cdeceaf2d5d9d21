"""Algorithm 1 without networks or resampling: Q_{k+1} = Proj(T Q_k) under the uniform sigma."""

from collections.abc import Callable, Iterator

import numpy as np

from mafqi.envs.errors import InputError
from mafqi.envs.finite import FiniteGame
from mafqi.envs.game import Array, Game
from mafqi.theory.additive import Additive, Grid, nearest_additive
from mafqi.theory.operators import bellman

_MAX_KERNEL_ENTRIES = 10**8


def projected_iteration(
    game: Game, *, cells: int | None = None, draws: int | None = None, seed: int = 0
) -> Iterator[Additive]:
    """Yield the infinite sequence Q_0 = 0, Q_1, Q_2, ... In a finite game they are exact.

    A continuous game is discretized on a grid, as in `nearest_additive`, and its kernel is estimated once,
    from `draws` transitions per entry. Up to rounding, an additive Q* remains a fixed point on the grid.
    """
    grid = Grid(game, cells, draws)
    step = _step_finite_game if isinstance(game, FiniteGame) else _make_grid_step(grid, seed)
    q = Additive(grid, np.zeros((game.n_agents, len(grid.points), game.n_actions)))
    while True:
        yield q
        q = step(q)


def _step_finite_game(q: Additive) -> Additive:
    return nearest_additive(q.grid.game, bellman(q.grid.game, q, draws=1))


def _make_grid_step(grid: Grid, seed: int) -> Callable[[Additive], Additive]:
    """TQ = Q* + gamma E[V(s') - V*(s')], whose projection is affine in the agents' tables of V."""
    game, size = grid.game, len(grid.points)
    column_count = game.n_agents * size
    if column_count * column_count * game.n_actions > _MAX_KERNEL_ENTRIES:
        raise InputError(
            f"{game.n_agents} agents on {size:,} grid points need more than "
            f"{_MAX_KERNEL_ENTRIES:,} kernel entries. Lower cells=."
        )
    point_indices = np.arange(size).repeat(grid.draws)[:, None]

    def compute_mean(s: Array, a: Array, block: int) -> Array:
        # An agent's actions use the same noise, which would otherwise bias the maximum over them.
        next_s = game.transition(s, a, np.random.default_rng([seed, block]))
        non_terminal, next_indices = ~game.terminal(next_s), grid.find_indices(next_s)
        offset = game.q_star(s, a) - game.gamma * non_terminal * game.v_star(grid.points[next_indices])
        entries = point_indices * column_count + size * np.arange(game.n_agents) + next_indices
        visit_counts = np.bincount(entries[non_terminal].ravel(), minlength=size * column_count).reshape(
            size, column_count
        )
        return np.column_stack([offset.reshape(size, -1).sum(axis=1), game.gamma * visit_counts]) / grid.draws

    affine = grid.compute_components(compute_mean, seed)  # (agent, point, action, 1 + agent * point)
    return lambda q: Additive(grid, affine @ np.append(1.0, q.get_masked_tables().max(axis=2)))
