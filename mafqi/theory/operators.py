"""The Bellman operator, the value of a policy, and the one-step error of Algorithm 1."""

import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array, Game
from mafqi.envs.scoring import QFunction
from mafqi.theory.additive import MAX_SAMPLES, Additive, Critic, get_q_function

if TYPE_CHECKING:
    from mafqi.agents.data.collectors import Sigma
    from mafqi.agents.policy import Policy

_MAX_JOINT_ACTIONS = 100_000
_MIN_DISCOUNT = 1e-3  # a rollout ends when gamma^t falls to this value


def bellman(game: Game, q: Critic, *, draws: int = 32, seed: int = 0) -> QFunction:
    """Return TQ(s, a) = R(s, a) + gamma E[max Q(s', .)], with the mean over `draws` next states.

    Every call reuses the same noise, so differences between calls are far more precise than the values.
    """
    value, draws = _make_max_q(game, q), validate_integer("draws", draws, 1, MAX_SAMPLES)

    def compute_backup(s: Array, a: Array) -> Array:
        rng = np.random.default_rng(seed)
        total = sum(value(game.transition(s, a, rng)) for _ in range(draws))
        return np.asarray(game.reward(s, a) + game.gamma * total / draws)

    return compute_backup


def q_pi(game: Game, q: Critic, *, draws: int = 16, seed: int = 0) -> QFunction:
    """Return the Q-function of the greedy policy of `q`, without a time limit.

    It is Q* minus the discounted gaps along `draws` rollouts, so only suboptimal actions add variance.
    """
    greedy, draws = _make_greedy_policy(game, q), validate_integer("draws", draws, 1, MAX_SAMPLES)
    horizon = math.ceil(math.log(_MIN_DISCOUNT, game.gamma)) if game.gamma else 0

    def compute_value(s: Array, a: Array) -> Array:
        rng, optimal_values = np.random.default_rng(seed), game.q_star(s, a)
        s, a = np.repeat(s, draws, axis=0), np.repeat(a, draws, axis=0)
        regrets, active_indices = np.zeros(len(s)), np.arange(len(s))
        for t in range(1, horizon + 1):
            s = game.transition(s, a, rng)
            non_terminal = ~game.terminal(s)
            s, active_indices = s[non_terminal], active_indices[non_terminal]
            if not len(active_indices):
                break
            a = greedy(s)
            regrets[active_indices] += game.gamma**t * game.gap(s, a)
        return np.asarray(optimal_values - regrets.reshape(-1, draws).mean(axis=1))

    return compute_value


def one_step_error(
    game: Game,
    before: Critic,
    after: Critic,
    *,
    sigma: "Sigma | None" = None,
    points: int = 512,
    draws: int = 4,
    seed: int = 0,
) -> float:
    """epsilon_k = ||T before - after|| of Theorem 4.1, a root mean square under `sigma` (uniform if None).

    Unlike the training loss it excludes the variance of the transitions, which no fit could remove.
    """
    rng, points = np.random.default_rng(seed), validate_integer("points", points, 1, MAX_SAMPLES // 2)
    draws = validate_integer("draws", draws, 2, MAX_SAMPLES // points)
    s, a = (
        sigma(points, rng) if sigma else (game.sample_states(points, rng), game.sample_actions(points, rng))
    )
    next_s = game.transition(np.repeat(s, draws, axis=0), np.repeat(a, draws, axis=0), rng)
    reward = game.reward(s, a)[:, None]
    targets = reward + game.gamma * _make_max_q(game, before)(next_s).reshape(-1, draws)
    # The targets of Q* have the known mean Q*, so they serve as a control variate.
    noise = reward + game.gamma * game.v_star(next_s).reshape(-1, draws) - game.q_star(s, a)[:, None]
    centred = noise - noise.mean(axis=1, keepdims=True)
    coefficient = np.sum(centred * (targets - targets[:, :1])) / (np.sum(centred**2) or 1.0)
    errors = targets - coefficient * noise - get_q_function(after)(s, a)[:, None]
    return math.sqrt(max(np.mean(errors.mean(axis=1) ** 2 - errors.var(axis=1, ddof=1) / draws), 0))


def snapshot(policy: "Policy") -> "Policy":
    """A copy that further training leaves alone, to serve as Q_{k-1}."""
    return policy.snapshot()


def _make_greedy_policy(game: Game, q: Critic) -> Callable[[Array], Array]:
    if isinstance(q, Additive):
        return q.greedy
    if not callable(q):
        if q.agents.hidden_size:
            raise InputError("Agents with memory have no Q-function of the state. Train with --network mlp.")
        act = q.batched()
        return lambda s: act(game.observations(s))
    if (count := math.prod(game.action_counts)) > _MAX_JOINT_ACTIONS:
        raise InputError(
            f"{count:,} joint actions exceed {_MAX_JOINT_ACTIONS:,}. Pass a policy or an Additive."
        )
    joint_actions = np.array(list(itertools.product(*map(range, game.action_counts))))

    def search_actions(s: Array) -> Array:
        best_indices, max_values = np.zeros(len(s), np.intp), np.full(len(s), -np.inf)
        for index, action in enumerate(joint_actions):
            values = q(s, np.tile(action, (len(s), 1)))
            best_indices, max_values = (
                np.where(values > max_values, index, best_indices),
                np.maximum(values, max_values),
            )
        return joint_actions[best_indices]

    return search_actions


def _make_max_q(game: Game, q: Critic) -> Callable[[Array], Array]:
    values, greedy = get_q_function(q), _make_greedy_policy(game, q)
    return lambda s: np.where(game.terminal(s), 0.0, values(s, greedy(s)))
