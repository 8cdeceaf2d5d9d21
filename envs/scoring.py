"""Score any policy and Q-function against a game's exact optimal values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from mafqi.envs.checks import validate_integer
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array, Game
from mafqi.envs.registry import resolve_game
from mafqi.envs.stats import compute_ci95

PolicyFunction = Callable[[Array], Array]  # observations (n, N, obs_dim) -> actions (n, N)
QFunction = Callable[[Array, Array], Array]  # states (n, N, d), actions (n, N) -> values (n,)

Q_POINTS = 4096
MIN_RANDOM_EPISODES = 512  # the random policy's regret is a denominator, so it needs a low variance
MAX_SCORED_STEPS = 10**9  # episodes times max_cycles
_Q_BATCH_SIZE = 512


@dataclass(frozen=True)
class Score:
    """Returns are undiscounted sums over an episode. Intervals are half-widths, and NaN for one episode."""

    return_mean: float
    return_ci95: float
    regret: float  # the mean of sum_t gamma^t gap(s_t, a_t)
    regret_ci95: float
    normalized_regret: float  # 0 is optimal, 1 is the uniform random policy
    random_return: float
    optimal_return: float
    episodes: int
    q_rmse: float | None = None  # the q_* fields are measured on uniform states and actions
    q_max_error: float | None = None  # over the sampled points, so at most the true sup norm
    q_std: float | None = None  # of Q* itself, as a scale for the errors


def score(
    game: Game | str,
    policy: PolicyFunction,
    q: QFunction | None = None,
    *,
    episodes: int = 256,
    seed: int = 0,
) -> Score:
    """Run `episodes` episodes in parallel, and compare `policy`, and `q` if given, with the optimum.

    `policy` is called once per time step with every episode's observations, so it may keep a hidden state.
    If it has a `reset` method, that is called first. Actions for episodes that have ended are ignored.
    """
    game = resolve_game(game)
    episodes, seed = (
        game.check_batch_size("episodes", episodes, game.obs_dim),
        validate_integer("seed", seed, 0),
    )
    if episodes * game.max_cycles > MAX_SCORED_STEPS:
        raise InputError(
            f"episodes={episodes} times max_cycles={game.max_cycles} exceeds the limit of "
            f"{MAX_SCORED_STEPS:,} steps. Lower either."
        )
    if not callable(policy):
        raise InputError(
            f"policy must be a function from observations to actions, not a {type(policy).__name__}. Use "
            "mafqi.from_sb3(model), mafqi.from_dict_policy(act), or batched() of a loaded mafqi policy."
        )
    if hasattr(policy, "reset"):
        policy.reset()
    returns, regrets = _run_episodes(game, lambda s: policy(game.observations(s)), episodes, seed)
    random_return, random_regret, optimal_return = _compute_baselines(game, episodes, seed)
    regret = float(regrets.mean())
    return Score(
        return_mean=float(returns.mean()),
        return_ci95=compute_ci95(returns),
        regret=regret,
        regret_ci95=compute_ci95(regrets),
        normalized_regret=regret / random_regret if random_regret else 0.0,  # else every action is optimal
        random_return=random_return,
        optimal_return=optimal_return,
        episodes=episodes,
        **({} if q is None else _compute_q_errors(game, q, seed)),
    )


def _run_episodes(game: Game, act: Callable[[Array], Array], episodes: int, seed: int) -> tuple[Array, Array]:
    """Return each episode's return and regret. `act` maps states to actions."""
    rng = np.random.default_rng(seed)
    s = game.start_states(episodes, rng)
    returns, regrets = np.zeros(episodes), np.zeros(episodes)
    active = np.ones(episodes, dtype=bool)
    for t in range(game.max_cycles):
        s = s.astype(np.float32, copy=False)  # as in the envs, so that observations equal states exactly
        a = game.check_actions(act(s), (episodes,))
        regrets += active * game.gamma**t * game.gap(s, a)
        next_s, reward, terminated = game.step(s, a, rng)
        returns += active * reward
        active &= ~terminated
        if not active.any():
            break
        s = np.where(active[:, None, None], next_s, s)  # an ended episode keeps its last valid state
    return returns, regrets


@lru_cache(maxsize=32)
def _compute_baselines(game: Game, episodes: int, seed: int) -> tuple[float, float, float]:
    """Return the random policy's return and regret, and the optimal policy's return with the same noise."""
    rng = np.random.default_rng([seed, 1])
    random_episodes = max(episodes, MIN_RANDOM_EPISODES)
    returns, regrets = _run_episodes(game, lambda s: game.sample_actions(len(s), rng), random_episodes, seed)
    optimal_returns, _ = _run_episodes(game, game.optimal_actions, episodes, seed)
    return float(returns.mean()), float(regrets.mean()), float(optimal_returns.mean())


def _compute_q_errors(game: Game, q: QFunction, seed: int) -> dict[str, float]:
    rng = np.random.default_rng([seed, 2])
    exact, learned = np.empty((2, Q_POINTS // _Q_BATCH_SIZE, _Q_BATCH_SIZE))
    for i in range(len(exact)):  # in batches, to bound the memory that `q` needs with many agents
        s, a = game.sample_states(_Q_BATCH_SIZE, rng), game.sample_actions(_Q_BATCH_SIZE, rng)
        exact[i] = game.q_star(s, a)
        values = np.asarray(q(s, a))
        if values.shape != (_Q_BATCH_SIZE,):
            raise InputError(f"q must return one value per state, shape {(len(s),)}, not {values.shape}.")
        learned[i] = values
    error = np.abs(learned - exact)
    return {
        "q_rmse": float(np.sqrt(np.mean(error**2))),
        "q_max_error": float(error.max()),
        "q_std": float(exact.std()),
    }
