"""What the learner relies on, in every kind of vector env."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import tiny_envs as tiny
import torch
from env_rollouts import convert_to_lists, iterate_random_steps, record_random_play

from mafqi.config.env_source import open_env_source

NUM_ENVS = 3
SMAX = ("jaxmarl:smax/3m", {"max_steps": 20})
JAX_TAG = ("jaxmarl:MPE_simple_tag_v3", {"max_steps": 3})
# Each case is the env, its arguments, the team, the worker count, and whether its start depends on the seed.
CASES = {
    "game": ("decomp-v0", {"max_cycles": 4}, None, 0, True),
    "pettingzoo": ("mpe2:mpe/simple_speaker_listener-v4", {"max_cycles": 4}, None, 0, True),
    "workers": (f"{tiny.EXAMPLES}/my_env.py:make_env", {"length": 4}, None, 2, True),
    "team": ("mpe2:mpe/simple_tag", {"max_cycles": 4}, "agent_*", 0, True),
    "dynamic agents": (tiny.DynamicAgents, {}, None, 0, False),
    "tuple": ("lbforaging:Foraging-5x5-2p-1f-v3", {"max_episode_steps": 4}, None, 0, True),
    "dict": (tiny.DictSpaces, {}, None, 0, False),
    "smac": (tiny.SmacStyle, {}, None, 0, False),
    "vmas": ("vmas:navigation", {"max_steps": 4, "n_agents": 2}, None, 0, True),
    "vmas team": ("vmas:simple_tag", {"max_steps": 4}, "agent_*", 0, True),
    "smax": (*SMAX, None, 0, True),
    "jaxmarl team": (*JAX_TAG, "agent_*", 0, True),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


def check_time_step(step, spec):
    layouts = [
        ((spec.n_agents, spec.observation_size), spec.observation_dtype),
        ((spec.n_agents, spec.n_actions), "bool"),
        ((spec.n_agents,), "bool"),
        ((spec.state_size,), spec.state_dtype),
        ((), "float64"),
        ((), "bool"),
        ((), "bool"),
        ((spec.n_agents,), "float64"),
    ]
    assert [(t.shape, t.numpy().dtype.name) for t in step[:-1]] == [((NUM_ENVS, *s), d) for s, d in layouts]
    assert not (step.terminated & step.truncated).any()
    assert step.action_mask.any(2).all()
    assert not (step.action_mask.numpy() & ~spec.action_mask).any()
    assert step.agent_mask.any(1)[~step.terminated].all()
    assert not step.observations[~step.agent_mask].any()
    assert not step.action_mask[~step.agent_mask][:, 1:].any()
    for index, size in enumerate(spec.observation_sizes):
        assert not step.observations[:, index, size:].any()
    for values in step.info.values():
        assert values.dtype == torch.float64
        assert values[~(step.terminated | step.truncated)].isnan().all()


@pytest.mark.parametrize("case", CASES)
def test_the_contract(case):
    env, env_args, team, workers, is_random = CASES[case]
    source = open_env_source(env, env_args, team=team)
    with contextlib.closing(source.make_vector_env(NUM_ENVS, with_state=True, workers=workers)) as vector_env:
        assert (vector_env.spec, vector_env.num_envs) == (source.spec, NUM_ENVS)
        steps, copies, reset_count = [], [], 0
        for step, reset_mask in iterate_random_steps(vector_env, 24):
            check_time_step(step, source.spec)
            if reset_mask is not None:
                assert not (step.reward.any() or step.terminated.any() or step.truncated.any())
                reset_count += int(reset_mask.sum())
            steps.append(step)
            copies.append(convert_to_lists(step))
        assert reset_count >= 2 * NUM_ENVS
        assert [*map(convert_to_lists, steps)] == copies  # the env did not write to them again
        assert [convert_to_lists(step) for step, _ in iterate_random_steps(vector_env, 24)] == copies

        first = vector_env.reset(1)
        partly_reset = vector_env.reset_envs(torch.tensor([True, False, True]))
        assert all(old[1].equal(new[1]) for old, new in zip(first[:4], partly_reset[:4], strict=True))
        starts = [steps[0].observations, first.observations, partly_reset.observations[::2]]
        if is_random and case != "workers":  # which has only 12 start states
            assert len(torch.cat(starts).unique(dim=0)) == 3 * NUM_ENVS - 1
    # Neither the worker count nor another vector env that is seeded and stepped meanwhile has any effect.
    with contextlib.closing(source.make_vector_env(NUM_ENVS, with_state=True)) as second:
        steps = iterate_random_steps(second, 24)
        repeated = [convert_to_lists(next(steps)[0])]
        record_random_play(source, NUM_ENVS, 1, seed=2)
        assert repeated + [convert_to_lists(step) for step, _ in steps] == copies


def test_vmas_steps_equal_those_of_vmas_itself():
    import vmas

    source = open_env_source("vmas:navigation", {"max_steps": 2})
    actions = torch.randint(9, (NUM_ENVS, 4), generator=torch.Generator().manual_seed(0))
    vector_env = source.make_vector_env(NUM_ENVS, team_reward="mean")
    vector_env.reset(5)
    step = [vector_env.step(actions) for _ in range(2)][-1]
    reference = vmas.make_env("navigation", NUM_ENVS, continuous_actions=False)
    reference.reset(seed=5)
    observations, rewards, _, infos = [reference.step([*actions.T.clone()]) for _ in range(2)][-1]
    assert step.observations.equal(torch.stack(observations, 1))
    assert step.reward == pytest.approx(torch.stack(rewards).mean(0))
    assert step.info["pos_rew"] == pytest.approx(torch.stack([info["pos_rew"] for info in infos]).mean(0))
    assert step.truncated.all()


def test_jaxmarl_bootstraps_from_the_true_last_observation():
    vector_env = open_env_source(*JAX_TAG, team="*").make_vector_env(NUM_ENVS)
    step = vector_env.reset(0)
    while not step.truncated.any():
        previous, step = step, vector_env.step(torch.ones((NUM_ENVS, 4), dtype=torch.int64))
        assert not step.terminated.any()
    assert step.truncated.all() and step.agent_mask.all()
    # An observation starts with the agent's velocity and position, and a step lasts 0.1.
    velocity, displacement = step.observations[..., :2], (step.observations - previous.observations)[..., 2:4]
    assert velocity.abs().sum(2).all()
    assert displacement.abs().max() <= 0.1 * 1.3 + 1e-6


def play_smax(select_actions):
    """The return and the last TimeStep of env 0's first episode."""
    vector_env = open_env_source(*SMAX).make_vector_env(NUM_ENVS)
    step, total_reward = vector_env.reset(0), 0
    while not (step.terminated | step.truncated)[0]:
        step = vector_env.step(select_actions(vector_env._simulator))
        total_reward += step.reward[0].item()
    return total_reward, step


def change_battle(simulator, **changes):
    """Edit the state of every env, and return actions that stop all units."""
    state, *rest = simulator._carry
    battle = state.state.replace(**{name: edit(getattr(state.state, name)) for name, edit in changes.items()})
    simulator._carry = (state.replace(state=battle), *rest)
    return torch.full((NUM_ENVS, 3), 4)


def test_smax_counts_a_win_once_and_tells_a_loss_from_the_time_limit():
    def kill(units):
        return lambda simulator: change_battle(simulator, unit_health=lambda h: h.at[:, units].set(0))

    total_reward, step = play_smax(kill(slice(3, 6)))
    assert (total_reward, step.terminated[0], step.info["success"][0]) == (1, True, 1)
    _, step = play_smax(kill(slice(0, 3)))
    assert (step.terminated[0], step.info["success"][0]) == (True, 0)
    _, step = play_smax(
        lambda s: change_battle(s, step=lambda t: t + 20, unit_health=lambda h: h.at[:, 0].set(0))
    )
    assert (step.truncated[0], step.info["success"][0]) == (True, 0)
    assert step.agent_mask[0].tolist() == [False, True, True]


def test_jaxmarl_compiles_once_for_vector_envs_of_one_size(caplog):
    import jax

    record_random_play(open_env_source(*JAX_TAG, team="*"))
    with jax.log_compiles():
        record_random_play(open_env_source(*JAX_TAG, team="*"), seed=1)
    assert not caplog.records


@pytest.mark.parametrize("env", [SMAX, JAX_TAG], ids=["smax", "mpe"])
def test_jaxmarl_renders(env):
    vector_env = open_env_source(*env).make_vector_env(NUM_ENVS, render=True)
    vector_env.reset(0)
    frame = vector_env.render()
    assert (frame.shape[2], frame.dtype) == (3, np.uint8) and frame.std() > 0


def test_opening_jaxmarl_prints_nothing():
    script = "from mafqi.config.env_source import open_env_source as o; o('jaxmarl:switch_riddle', {})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b""
