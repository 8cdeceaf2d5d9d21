"""The interchange test, for a game that can be queried at chosen states.

For independent samples x and y, let G = f(x) - sum_i f(y with agent i from x) + (N - 1) f(y). G is zero for
an additive f, and for any f its mean over y is the non-additive part of f(x). So with two independent y,
each with its own noise, the mean of G G' is the variance of that part, however noisy f is.
"""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from mafqi.diagnosis import shares
from mafqi.diagnosis.shares import AdditivityResult, NoisyFunction, Share
from mafqi.envs import Game
from mafqi.envs.game import Array

_ALL_SAMPLES = "all samples"
_MAX_AGENT_SAMPLES = 2_000_000  # samples times agents, which bounds the memory


def run_interchange_test(
    game: Game, steps: int, rng: Generator
) -> tuple[AdditivityResult, AdditivityResult, str]:
    """The results for the reward and for the kernel, and a description of the data that they cover."""
    count = min(steps, max(min(4 * steps, _MAX_AGENT_SAMPLES) // game.n_agents, 1000))
    states = [game.sample_states(count, rng) for _ in range(3)]
    is_state_shared = bool((states[0] == states[0][:, :1]).all())
    if is_state_shared:  # it cannot be swapped for one agent alone
        states = states[:1] * 3
    samples = [np.dstack([s, game.sample_actions(count, rng)]).astype(np.float32) for s in states]
    noise_seed = int(rng.integers(2**31))

    def step_game(x: Array, seed: int) -> tuple[Array, Array, Array]:
        s, a = np.ascontiguousarray(x[..., :-1]), x[..., -1].astype(np.int64)
        return game.step(s, a, np.random.default_rng([noise_seed, seed]))

    def sample_reward(x: Array, seed: int) -> Array:
        return step_game(x, seed)[1][:, None].astype(float)

    def sample_next_features(x: Array, seed: int) -> Array:
        return compute_features(*step_game(x, seed)[::2])

    compute_features = shares.make_random_features(*step_game(samples[0], 0)[::2], rng)
    note = shares.describe_sparsity(sample_reward(samples[0], 0))
    remark = "The agents share one state, so only actions were swapped." if is_state_shared else ""
    return (
        AdditivityResult([Share(_ALL_SAMPLES, note=note)])
        if note
        else _measure_share(sample_reward, *samples),
        _measure_share(sample_next_features, *samples),
        f"Interchange test on {count:,} uniformly drawn states and actions. {remark}".strip(),
    )


def _measure_share(f: NoisyFunction, x: Array, *references: Array) -> AdditivityResult:
    changes, residuals = [], []
    for seed, y in enumerate(references):
        base = f(y, seed)
        changes.append(f(x, seed) - base)
        single_changes = (f(shares.swap_agents(y, x, i), seed) - base for i in range(x.shape[1]))
        residuals.append(changes[-1] - sum(single_changes))
    if not np.any(changes):  # no agent has any effect
        return AdditivityResult([Share(_ALL_SAMPLES, 0.0, 0.0, 0.0)])
    interaction, explainable = (np.prod(pair, axis=0, dtype=float).sum(1) for pair in (residuals, changes))
    result = AdditivityResult([shares.estimate_share(_ALL_SAMPLES, interaction, explainable)])
    if result.is_additive is False:
        return replace(result, pairs=shares.find_interacting_pairs(f, x, references[0]))
    return result
