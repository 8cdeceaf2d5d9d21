"""The base classes of all games: batched dynamics and their exact optimal values.

Axes are always (batch, agent, ...): states `s` are (n, N, d) in [0, 1], joint actions `a` are (n, N).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from mafqi.envs.checks import format_briefly, validate_integer, validate_real
from mafqi.envs.errors import InputError, make_unknown_error

Array = NDArray[Any]

MAX_CYCLES = 100_000
MAX_DIMENSION = 100_000  # of n_agents, state_dim and n_actions
MAX_BATCH_SIZE = 1 << 22  # of num_envs and episodes
MAX_BATCH_VALUES = 1 << 27  # in the observations of one step of such a batch: 512 MB of float32
MAX_SAMPLE_VALUES = 1 << 30  # in the states that one call samples


@dataclass(frozen=True)
class Structure:
    """Which parts of a game are sums over the agents. It is decomposable if reward and kernel both are."""

    reward_additive: bool
    transition_additive: bool
    q_class: str  # the smallest class containing Q*: "additive", "monotone", "IGM only" or "no local IGM"


class Game(ABC):
    """A cooperative Markov game whose Q* is known. It holds no mutable state.

    A subclass implements `reward`, `transition`, `v_star`, `gap` and `optimal_actions`, and then works with
    every env API and with `score`. The arguments of its constructor are the game's parameters.
    """

    question: str = ""
    structure: Structure | None = None
    reward_bound: float = np.inf  # an upper bound on |R|

    def __init__(
        self,
        n_agents: int,
        state_dim: int,
        n_actions: int | Sequence[int],
        /,
        *,
        gamma: float = 0.9,
        max_cycles: int = 50,
        observe: str = "local",
        instance: int = 0,
    ) -> None:
        self.n_agents = validate_integer("n_agents", n_agents, 1, MAX_DIMENSION)
        self.state_dim = validate_integer("state_dim", state_dim, 1, MAX_DIMENSION)
        counts = n_actions if isinstance(n_actions, Sequence) else [n_actions] * self.n_agents
        self.action_counts = tuple(validate_integer("n_actions", count, 1, MAX_DIMENSION) for count in counts)
        if len(counts) != self.n_agents:
            raise InputError(f"n_actions must be one count, or one for each of the {n_agents} agents.")
        self.n_actions = max(self.action_counts)
        self.gamma = validate_real("gamma", gamma, 0, 1, below=True)
        self.max_cycles = validate_integer("max_cycles", max_cycles, 1, MAX_CYCLES)
        self.instance = validate_integer("instance", instance, 0)
        if not isinstance(observe, str) or observe not in ("local", "global"):
            raise make_unknown_error("value of observe", observe, ("local", "global"))
        self.observe = observe
        self.obs_dim = self.state_dim * (self.n_agents if observe == "global" else 1)

    @abstractmethod
    def reward(self, s: Array, a: Array) -> Array:
        """Return the team's reward, (n,)."""

    @abstractmethod
    def transition(self, s: Array, a: Array, rng: Generator) -> Array:
        """Sample the next states, (n, N, d)."""

    @abstractmethod
    def v_star(self, s: Array) -> Array:
        """Return the optimal value, (n,)."""

    @abstractmethod
    def gap(self, s: Array, a: Array) -> Array:
        """Return V*(s) - Q*(s, a), (n,): never negative, and exactly zero at the optimal actions."""

    @abstractmethod
    def optimal_actions(self, s: Array) -> Array:
        """Return an optimal joint action, (n, N)."""

    def q_star(self, s: Array, a: Array) -> Array:
        """Return the optimal action value, (n,)."""
        value: Array = self.v_star(s) - self.gap(s, a)
        return value

    def terminal(self, s: Array) -> Array:
        """Return a mask of the terminal states, (n,). Their V* is zero."""
        return np.zeros(len(s), dtype=bool)

    def step(self, s: Array, a: Array, rng: Generator) -> tuple[Array, Array, Array]:
        """Return next states, rewards and termination flags. For speed, it may skip input validation."""
        next_s = self.transition(s, a, rng)
        return next_s, self.reward(s, a), self.terminal(next_s)

    def sample_states(self, n: int, rng: Generator) -> Array:
        """Sample `n` non-terminal states uniformly: the distribution sigma of Algorithm 1."""
        return rng.random((self._check_sample_count(n), self.n_agents, self.state_dim), dtype=np.float32)

    def sample_actions(self, n: int, rng: Generator) -> Array:
        """Sample `n` joint actions uniformly."""
        return rng.integers(self.action_counts, size=(self._check_sample_count(n), self.n_agents))

    def start_states(self, n: int, rng: Generator) -> Array:
        """Sample the initial states of `n` episodes."""
        return self.sample_states(n, rng)

    def observations(self, s: Array) -> Array:
        """Return a new float32 array (n, N, obs_dim) with each agent's own state, or the whole state."""
        observations = np.array(s, dtype=np.float32)
        if self.observe == "local":
            return observations
        return observations.reshape(len(observations), 1, self.obs_dim).repeat(self.n_agents, axis=1)

    def action_name(self, action: int) -> str:
        """Return the label of `action` in rendered frames."""
        return f"action {action}"

    def check_states(self, s: ArrayLike, batch: tuple[int, ...] | None = None) -> Array:
        """Validate the states `s`, and return them as float32. `batch` is the leading shape, or any (n,)."""
        states = _to_array("States", s, batch, (self.n_agents, self.state_dim))
        if states.size and not (states.min() >= 0 and states.max() <= 1):  # NaN fails too
            raise InputError(f"States must lie in [0, 1]; these range from {states.min()} to {states.max()}.")
        return states.astype(np.float32, copy=False)

    def check_actions(self, a: ArrayLike, batch: tuple[int, ...] | None = None) -> Array:
        """Validate the joint actions `a`, and return them as int64. `batch` is as in `check_states`."""
        actions = _to_array("Actions", a, batch, (self.n_agents,))
        if actions.dtype.kind not in "iu":
            raise InputError(f"Actions must be integers, not {actions.dtype}.")
        if actions.size and (actions.min() < 0 or actions.max() >= min(self.action_counts)):
            for index in np.argwhere((actions < 0) | (actions >= self.action_counts))[:1]:
                max_action = self.action_counts[index[-1]] - 1
                validate_integer(
                    f"The action of agent_{index[-1]}", actions[tuple(index)].item(), 0, max_action
                )
        return actions.astype(np.int64, copy=False)

    def check_batch_size(self, name: str, size: object, values_per_agent: int) -> int:
        """Validate the number of episodes that run in parallel, before any array is allocated for them."""
        limit = min(MAX_BATCH_SIZE, MAX_BATCH_VALUES // (self.n_agents * values_per_agent))
        return validate_integer(name, size, 1, max(limit, 1))

    def _check_sample_count(self, n: int) -> int:
        return validate_integer("n", n, 0, MAX_SAMPLE_VALUES // (self.n_agents * self.state_dim))

    def _check_batch(self, s: ArrayLike, a: ArrayLike) -> tuple[Array, Array]:
        states = self.check_states(s)
        return states, self.check_actions(a, (len(states),))


class PlantedGame(Game):
    """A game with a planted solution: a subclass defines V*, the gap and the dynamics, but no reward.

    With R = V* - gap - gamma E[V*(s')], Q* = V* - gap solves the Bellman equation, and no solver is needed.
    """

    @abstractmethod
    def expected_next_value(self, s: Array, a: Array) -> Array:
        """Return E[V*(s') | s, a], (n,)."""

    def reward(self, s: Array, a: Array) -> Array:
        reward: Array = self.q_star(s, a) - self.gamma * self.expected_next_value(s, a)
        return reward


def _to_array(
    name: str, values: ArrayLike, batch: tuple[int, ...] | None, item_shape: tuple[int, ...]
) -> Array:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        array = np.empty(0, dtype=object)
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must be an array of numbers, not {format_briefly(values)}.")
    if array.shape != (array.shape[:1] if batch is None else batch) + item_shape:
        expected = str((("n",) if batch is None else batch) + item_shape).replace("'", "")
        raise InputError(f"{name} must have shape {expected}, not {array.shape}.")
    return array
