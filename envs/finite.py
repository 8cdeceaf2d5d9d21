"""Small deterministic games defined by tables, and solved exactly in the constructor."""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from mafqi.envs.errors import InputError
from mafqi.envs.game import Array, Game, Structure

TERMINAL_INDEX = -1  # the index of the terminal state


class FiniteGame(Game):
    """`rewards` and `successors` are tables (state, a_0, ..., a_{N-1}). Episodes start in state 0.

    Every agent observes the same one-hot state, or all zeros in the terminal state. `instance` is unused.
    """

    state_names: tuple[str, ...]

    def __init__(self, rewards: Array, successors: Array, /, **params: Any) -> None:
        n_states, *counts = rewards.shape
        super().__init__(len(counts), n_states, counts, **params)
        # Append a row for the terminal state, which is absorbing and has reward 0.
        self._rewards = np.concatenate([rewards, np.zeros((1, *counts))])
        self._successors = np.concatenate([successors, np.full((1, *counts), TERMINAL_INDEX)])
        one_hot = np.eye(n_states + 1, n_states, dtype=np.float32)
        self._states = one_hot[:, None].repeat(self.n_agents, axis=1)
        self.states = self._states[:TERMINAL_INDEX]  # (state, N, d): the non-terminal states
        self._q = self._solve_q_star()
        by_joint_action = self._q.reshape(n_states + 1, -1)
        self._v = by_joint_action.max(axis=1)
        self._optimal_actions = np.stack(np.unravel_index(by_joint_action.argmax(axis=1), counts), axis=1)
        self.reward_bound = float(np.abs(rewards).max())
        self.structure = Structure(
            reward_additive=_is_additive(rewards),
            transition_additive=all(
                _is_additive(1.0 * (successors == i)) for i in range(TERMINAL_INDEX, n_states)
            ),
            q_class="additive" if _is_additive(self._q) else _classify_nonadditive_q(self._q),
        )

    def _solve_q_star(self) -> Array:
        """Compute Q* by policy iteration. Value iteration would be slow for gamma near 1."""
        n = len(self._rewards)
        rewards, successors = self._rewards.reshape(n, -1), self._successors.reshape(n, -1)
        rows, identity = np.arange(n), np.eye(n)
        q, visited_policies = rewards, set()
        while (policy := tuple(q.argmax(axis=1))) not in visited_policies:
            visited_policies.add(policy)
            kernel = identity[successors[rows, policy]]
            v = np.linalg.solve(identity - self.gamma * kernel, rewards[rows, policy])
            q = rewards + self.gamma * v[successors]
        return q.reshape(self._rewards.shape)

    def _get_state_indices(self, s: Array) -> Array:
        return np.where(self.terminal(s), TERMINAL_INDEX, s[:, 0].argmax(axis=1))

    def _get_table_indices(self, s: Array, a: Array) -> tuple[Array, ...]:
        return (self._get_state_indices(s), *a.T)

    def check_states(self, s: ArrayLike, batch: tuple[int, ...] | None = None) -> Array:
        states = super().check_states(s, batch)
        flat = states.reshape(-1, self.n_agents, self.state_dim)
        if not np.array_equal(flat, self._states[self._get_state_indices(flat)]):
            raise InputError("In a finite game, every agent's state must be the same one-hot vector.")
        return states

    def terminal(self, s: Array) -> Array:
        return np.logical_not(s[:, 0].any(axis=1))

    def sample_states(self, n: int, rng: Generator) -> Array:
        return self.states.take(rng.integers(len(self.states), size=self._check_sample_count(n)), axis=0)

    def start_states(self, n: int, rng: Generator) -> Array:
        return self.states[:1].repeat(self._check_sample_count(n), axis=0)

    def step(self, s: Array, a: Array, rng: Generator) -> tuple[Array, Array, Array]:
        indices = self._get_table_indices(s, a)
        successors = self._successors[indices]
        return self._states[successors], self._rewards[indices], successors == TERMINAL_INDEX

    def reward(self, s: Array, a: Array) -> Array:
        rewards: Array = self._rewards[self._get_table_indices(*self._check_batch(s, a))]
        return rewards

    def transition(self, s: Array, a: Array, rng: Generator) -> Array:
        return self.step(*self._check_batch(s, a), rng)[0]

    def q_star(self, s: Array, a: Array) -> Array:
        values: Array = self._q[self._get_table_indices(*self._check_batch(s, a))]
        return values

    def v_star(self, s: Array) -> Array:
        values: Array = self._v[self._get_state_indices(self.check_states(s))]
        return values

    def gap(self, s: Array, a: Array) -> Array:
        gaps: Array = self.v_star(s) - self.q_star(s, a)
        return gaps

    def optimal_actions(self, s: Array) -> Array:
        return self._optimal_actions[self._get_state_indices(self.check_states(s))]


def _is_additive(table: Array) -> bool:
    """Return whether, in every state, `table` equals its least-squares additive fit."""
    agents = set(range(1, table.ndim))
    fit = sum(table.mean(axis=tuple(agents - {i}), keepdims=True) for i in agents)
    fit -= (len(agents) - 1) * table.mean(axis=tuple(agents), keepdims=True)
    return bool(np.abs(table - fit).max() <= 1e-12 * np.abs(table).max())


def _classify_nonadditive_q(q: Array) -> str:
    """`q` is monotone if no agent's ranking of its own actions depends on the other agents' actions."""
    for table in q:
        for agent, count in enumerate(table.shape):
            rows = np.moveaxis(table, agent, 0).reshape(count, -1)
            if (np.diff(rows[rows.sum(axis=1).argsort()], axis=0) < 0).any():
                return "IGM only"
    return "monotone"
