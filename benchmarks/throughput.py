"""Collection beside each env's own rate, and how time and memory grow with the job.

python benchmarks/throughput.py [jaxmarl] [vmas] [pettingzoo] [growth]
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch
from commands import time_command

from mafqi.agents.data.actor import Actor
from mafqi.config.env_source import open_env_source

STEP_COUNT, REPEAT_COUNT = 100, 5


def compare_rates(env: str, num_envs: int, step_natively: Callable[[], object], workers: int = 0) -> None:
    """Random play in `num_envs` envs, by the actor and by `step_natively` in turn."""
    source = open_env_source(env, {})
    vector_env = source.make_vector_env(num_envs, with_state=source.spec.state_size > 0, workers=workers)
    actor, generator = Actor(vector_env, 10**9), torch.Generator()
    players = [
        lambda: actor.run(None, STEP_COUNT, 1.0, generator),
        lambda: [step_natively() for _ in range(STEP_COUNT)],
    ]
    rates: list[list[float]] = [[], []]
    with contextlib.closing(vector_env):
        for _ in range(REPEAT_COUNT + 1):  # the first round compiles
            for play, own_rates in zip(players, rates, strict=True):
                start = time.perf_counter()
                play()
                own_rates.append(STEP_COUNT * num_envs / (time.perf_counter() - start))
    ours, native = (median(own_rates[1:]) for own_rates in rates)
    print(
        f"| {env}, {num_envs} envs, {workers} workers | {ours:,.0f} | {native:,.0f} | {ours / native:.0%} |",
        flush=True,
    )


def measure_jaxmarl(num_envs: int = 64) -> None:
    import jax
    import jaxmarl
    from jaxmarl.environments.smax import map_name_to_scenario

    options = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
    env = jaxmarl.make("HeuristicEnemySMAX", scenario=map_name_to_scenario("2s3z"), **options)

    @jax.jit
    @jax.vmap
    def step(key, state):
        key, step_key, *action_keys = jax.random.split(key, 2 + env.num_agents)
        masks = env.get_avail_actions(state)
        actions = {
            agent: jax.random.categorical(action_key, jax.numpy.log(masks[agent]))
            for agent, action_key in zip(env.agents, action_keys, strict=True)
        }
        observations, state, *outcome = env.step(step_key, state, actions)
        return key, state, observations, outcome

    keys = jax.random.split(jax.random.key(0), num_envs)
    carry = [keys, jax.vmap(env.reset)(keys)[1]]

    def step_natively() -> None:
        carry[:] = jax.block_until_ready(step(*carry))[:2]

    compare_rates("jaxmarl:smax/2s3z", num_envs, step_natively)


def measure_vmas(num_envs: int = 64) -> None:
    import vmas

    env = vmas.make_env("navigation", num_envs, continuous_actions=False, max_steps=100, seed=0)

    def step_natively() -> None:
        dones = env.step([torch.randint(9, (num_envs, 1)) for _ in env.agents])[2]
        if dones.all():
            env.reset()
        else:
            for index in dones.nonzero()[:, 0].tolist():
                env.reset_at(index)

    compare_rates("vmas:navigation", num_envs, step_natively)


def measure_pettingzoo(num_envs: int = 20) -> None:
    import mpe2  # noqa: F401
    import pettingzoo

    env, rng = pettingzoo.make("parallel", "mpe/simple_spread-v4"), np.random.default_rng(0)
    env.reset(seed=0)

    def step_natively() -> None:
        for actions in rng.integers(5, size=(num_envs, 3)).tolist():
            env.step(dict(zip(env.agents, actions, strict=True)))
            if not env.agents:
                env.reset()

    for workers in (0, 2):
        compare_rates("mpe2:mpe/simple_spread-v4", num_envs, step_natively, workers)


def measure_growth() -> None:
    command = ["train.py", "--env", "decomp-v0", "--algo", "qmix", "--collect-steps", 20_000]
    cases = {
        "6 to 60 agents": [["--steps", 200_000, "--env-arg", f"n_agents={n}"] for n in (6, 60)],
        "a buffer of 200k to 2M rows": [
            ["--steps", 2_000_000, "--gradient-steps", 8, "--buffer-size", n] for n in (200_000, 2_000_000)
        ],
        "200k to 2M steps": [["--steps", n] for n in (200_000, 2_000_000)],
    }
    for label, (small, large) in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            before = time_command(*command, *small, "--run-dir", f"{directory}/small")
            after = time_command(*command, *large, "--run-dir", f"{directory}/large")
        cells = [
            f"{a:.3g} to {b:.3g} {unit} ({b / a:.1f}x)"
            for a, b, unit in zip(before, after, ("s", "MB"), strict=True)
        ]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {
        "jaxmarl": measure_jaxmarl,
        "vmas": measure_vmas,
        "pettingzoo": measure_pettingzoo,
        "growth": measure_growth,
    }
    for name in sys.argv[1:] or parts:
        parts[name]()
