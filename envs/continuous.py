"""Base classes of the continuous games: V* is a sum of one landscape per agent, and the reward is derived.

Intermediate arrays have the batch axis last, (N, n), because NumPy is slow along short axes. With a batch of
one, the time of a step is proportional to its number of NumPy calls, so the code keeps that number low.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random import Generator

from mafqi.envs.checks import validate_integer
from mafqi.envs.game import Array, PlantedGame
from mafqi.envs.landscape import Basis, sample_reflected_normal

MAX_AGENTS = 64
MAX_STATE_DIM = 16
STEP_SIZE = 0.15
NOISE_STD = 0.05  # of an agent's next state around its target
V_STAR, GAP, EXPECTED_NEXT = range(3)  # the rows of `_compute_values`
_CHUNK_FEATURES = 1 << 20  # 4 MB of float32: a larger batch is evaluated in chunks of this size
_NOISE_STD = np.array(NOISE_STD, np.float32)


class LandscapeGame(PlantedGame):
    """V*(s) = sum_i V_i(s_i). A subclass implements the abstract methods, which get validated input."""

    def __init__(self, n_agents: int, state_dim: int, n_actions: int, /, **params: Any) -> None:
        super().__init__(
            validate_integer("n_agents", n_agents, 2, MAX_AGENTS), state_dim, n_actions, **params
        )
        self._basis = Basis(self.state_dim)
        self._coefficients = self._sample_coefficients()
        self._v_weights = self._basis.compute_unshifted_weights(self._coefficients)
        self._chunk_size = _CHUNK_FEATURES // (self.n_agents * self._basis.n_features)
        self._v_bound = float(np.abs(self._coefficients).sum())
        self._ones = np.ones(self.n_agents)  # `_ones.dot(x)` sums over agents in float64, faster than `sum`
        self._reward_weights = np.array([1, -1, -self.gamma])  # R = V* - gap - gamma E[V*(s')]

    @abstractmethod
    def _parameterize_kernel(self, s: Array, a: Array) -> Array:
        """Return the parameters of the next state's distribution. Sampling and the reward both use them."""

    @abstractmethod
    def _sample_kernel(self, kernel: Array, rng: Generator) -> Array:
        """Return next states, (n, N, d), given the result of `_parameterize_kernel`."""

    @abstractmethod
    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        """Return a (3, n) array with the rows V_STAR, GAP and EXPECTED_NEXT."""

    @abstractmethod
    def _compute_optimal_actions(self, s: Array) -> Array: ...

    def step(self, s: Array, a: Array, rng: Generator) -> tuple[Array, Array, Array]:
        if len(s) > self._chunk_size:
            return super().step(s, a, rng)
        kernel = self._parameterize_kernel(s, a)
        reward = self._reward_weights.dot(self._compute_values(s, a, kernel))
        return self._sample_kernel(kernel, rng), reward, self.terminal(s)

    def reward(self, s: Array, a: Array) -> Array:
        return self._reduce_values(self._reward_weights.dot, s, a)

    def gap(self, s: Array, a: Array) -> Array:
        return self._reduce_values(lambda values: values[GAP], s, a)

    def expected_next_value(self, s: Array, a: Array) -> Array:
        return self._reduce_values(lambda values: values[EXPECTED_NEXT], s, a)

    def transition(self, s: Array, a: Array, rng: Generator) -> Array:
        return self._map_chunks(
            lambda s, a: self._sample_kernel(self._parameterize_kernel(s, a), rng), *self._check_batch(s, a)
        )

    def v_star(self, s: Array) -> Array:
        return self._map_chunks(self._compute_v_star, self.check_states(s))

    def optimal_actions(self, s: Array) -> Array:
        return self._map_chunks(self._compute_optimal_actions, self.check_states(s))

    def _sample_coefficients(self) -> Array:
        return self._basis.sample_coefficients(self.n_agents, np.random.default_rng(self.instance))

    def _compute_reward_bound(self, gap_bound: float) -> float:
        return (1 + self.gamma) * self._v_bound + gap_bound

    def _compute_v_star(self, s: Array) -> Array:
        value: Array = self._ones.dot(self._basis.evaluate_unshifted(self._v_weights, s))
        return value

    def _reduce_values(self, reducer: Callable[[Array], Array], s: Array, a: Array) -> Array:
        return self._map_chunks(
            lambda s, a: reducer(self._compute_values(s, a, self._parameterize_kernel(s, a))),
            *self._check_batch(s, a),
        )

    def _map_chunks(self, function: Callable[..., Array], *arrays: Array) -> Array:
        n, size = len(arrays[0]), self._chunk_size
        if n <= size:
            return function(*arrays)
        return np.concatenate([function(*(x[i : i + size] for x in arrays)) for i in range(0, n, size)])


class MovingGame(LandscapeGame):
    """Each agent stays or steps along an axis to a target y_i, and its next state is y_i plus noise.

    W_i(y) is agent i's term of E[V*(s')] when its target is y, and the local gap of a move is
    g_i = gamma (max_b W_i(s_i + step_b) - W_i(y_i)). Unless a subclass overrides it, gap = sum_i g_i.
    A stance is a second component of the action that affects only the gap: action a is move
    a % (2d + 1) in stance a // (2d + 1). The kernel's parameters are the targets.
    """

    n_stances = 1

    def __init__(self, *, n_agents: int = 3, state_dim: int = 2, **params: Any) -> None:
        dim = validate_integer("state_dim", state_dim, 1, MAX_STATE_DIM)
        self.n_moves = 2 * dim + 1
        super().__init__(n_agents, dim, self.n_stances * self.n_moves, **params)
        moves = STEP_SIZE * np.vstack([np.zeros(dim), np.kron(np.eye(dim), [[1], [-1]])])
        self.displacements = np.tile(moves, (self.n_stances, 1)).astype(np.float32)  # (action, axis)
        w_coefficients = self._compute_w_coefficients()
        w_weights = self._basis.compute_weights(w_coefficients, moves)
        v_weights = self._basis.compute_weights(self._coefficients, moves[:1])
        self._table_weights = np.concatenate([w_weights, v_weights], axis=1)
        self._sum_weights = np.kron(np.diag([1, self.gamma, 1]), self._ones)  # (3, 3 N)
        self._neighbour_indices = np.roll(np.arange(self.n_agents), -1)
        self._local_gaps_bound = 2 * self.gamma * float(np.abs(w_coefficients).sum())
        self.reward_bound = self._compute_reward_bound(self._local_gaps_bound)

    def action_name(self, action: int) -> str:
        stance, move = divmod(action, self.n_moves)
        name = f"{'+' if move % 2 else '-'}x{(move - 1) // 2}" if move else "stay"
        return f"{name}, stance {stance}" if self.n_stances > 1 else name

    def _parameterize_kernel(self, s: Array, a: Array) -> Array:
        targets: Array = s + self.displacements.take(a, 0)
        return targets

    def _sample_kernel(self, kernel: Array, rng: Generator) -> Array:
        return sample_reflected_normal(kernel, _NOISE_STD, rng)

    def _compute_values(self, s: Array, a: Array, kernel: Array) -> Array:
        table = self._compute_table(s)
        return self._sum_over_agents(table, table, self._select_moves(table, a))

    def _compute_optimal_actions(self, s: Array) -> Array:
        # The gap uses the same matrix product, so rounding cannot give the best move a positive gap.
        return np.ascontiguousarray(self._compute_table(s)[:, :-1].argmax(axis=1).T)

    def _compute_w_coefficients(self) -> Array:
        damped: Array = self._coefficients * self._basis.compute_damping(NOISE_STD)
        return damped

    def _compute_table(self, s: Array) -> Array:
        """Return (N, move + 1, n): W_i after each move, then V_i."""
        table: Array = self._table_weights @ self._basis.compute_features(s)
        return table

    def _select_moves(self, table: Array, a: Array) -> Array:
        """Return (N, n): the entry of `table` for each agent's move."""
        move_offsets, agent_offsets = _get_table_offsets(table.shape, self.n_stances)
        selected: Array = table.take(move_offsets.take(a.T) + agent_offsets)
        return selected

    def _sum_over_agents(
        self, table: Array, gap_table: Array, selected: Array, expected_next: Array | None = None
    ) -> Array:
        """Return the rows of `_compute_values`. `selected` holds the chosen moves' entries of `gap_table`."""
        shortfall = np.maximum.reduce(gap_table[:, :-1], 1) - selected
        terms = (table[:, -1], shortfall, selected if expected_next is None else expected_next)
        values: Array = self._sum_weights.dot(np.concatenate(terms))
        return values

    def _interpolate_neighbours(self, x: Array, fraction: Array) -> Array:
        """Move each x_i by `fraction` of the way to x_{i+1}. The last agent's neighbour is the first."""
        interpolated: Array = x + fraction * (x.take(self._neighbour_indices, 1) - x)
        return interpolated


@lru_cache(maxsize=16)
def _get_table_offsets(shape: tuple[int, int, int], n_stances: int) -> tuple[Array, Array]:
    """Return the flat offsets in a table of each action's move, (action,), and of each move 0, (N, n)."""
    n_agents, row_count, n = shape
    move_offsets = np.tile(np.arange(row_count - 1) * n, n_stances)
    return move_offsets, np.arange(n_agents)[:, None] * row_count * n + np.arange(n)
