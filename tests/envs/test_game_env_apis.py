"""The PettingZoo and Gymnasium envs: the libraries' conformance tests, then the documented behaviour."""

import itertools
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from pettingzoo import test as conformance

from mafqi.envs import GAMES, LADDER

pytestmark = pytest.mark.filterwarnings("ignore:.*(Observation|State).*(all zeros|single number)")


@pytest.fixture(autouse=True)
def use_dummy_video_driver(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr("mafqi.envs.episode.RENDER_FPS", 1000)


@pytest.mark.parametrize("game_id", GAMES)
def test_pettingzoo_conformance(game_id):
    parallel, aec = (partial(pettingzoo.make, kind, game_id) for kind in ("parallel", "aec"))
    conformance.parallel_api_test(parallel(), num_cycles=60)
    conformance.parallel_api_test(parallel(observe="global"), num_cycles=5)
    conformance.api_test(aec(), num_cycles=60)
    conformance.parallel_seed_test(parallel, num_cycles=60)
    conformance.seed_test(aec, num_cycles=60)
    conformance.state_test(aec(), parallel())
    conformance.render_test(aec)
    if game_id in LADDER:  # a finite game may terminate before max_cycles
        conformance.max_cycles_test(SimpleNamespace(env=aec, parallel_env=parallel))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("game_id", GAMES)
def test_gymnasium_conformance(game_id):
    check_env(gymnasium.make(f"mafqi:{game_id}").unwrapped)


@pytest.mark.parametrize("game_id", GAMES)
def test_all_env_apis_give_the_same_episode(game_id):
    parallel, aec = (pettingzoo.make(kind, game_id, max_cycles=5) for kind in ("parallel", "aec"))
    single, vector = gymnasium.make(game_id, max_cycles=5), gymnasium.make_vec(game_id, max_cycles=5)
    for env in (parallel, aec, single, vector):
        env.reset(seed=3)
    game, rng = parallel.game, np.random.default_rng(0)
    while parallel.agents:
        s, a = parallel.state().reshape(1, game.n_agents, -1), game.sample_actions(1, rng)
        observations, rewards, terminated, truncated, _ = parallel.step(
            dict(zip(parallel.agents, a[0], strict=True))
        )
        assert set(rewards.values()) == {game.reward(s, a)[0]}
        expected = (parallel.state(), rewards["agent_0"], terminated["agent_0"], truncated["agent_0"])
        for action in a[0]:
            aec.step(action)
        np.testing.assert_equal(np.concatenate(list(observations.values())), parallel.state())
        np.testing.assert_equal((aec.state(), *aec.last()[1:4]), expected)
        np.testing.assert_equal(single.step(a[0])[:4], expected)
        np.testing.assert_equal(tuple(x[0] for x in vector.step(a)[:4]), expected)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_autoreset_matches_sync_vector_env(mode):
    # A deterministic game whose envs both terminate and truncate, at different times.
    make = partial(gymnasium.make_vec, "two-state-v0", num_envs=6, max_cycles=3)
    native, reference = (
        make(autoreset_mode=mode),
        make(vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}),
    )
    assert native.metadata["autoreset_mode"] is mode
    assert (native.observation_space, native.action_space) == (
        reference.observation_space,
        reference.action_space,
    )
    assert data_equivalence(native.reset(seed=0), reference.reset(seed=0))
    native.action_space.seed(0)
    for _ in range(30):
        actions = native.action_space.sample()
        result = native.step(actions)
        assert data_equivalence(result, reference.step(actions))
        ended = result[2] | result[3]
        if mode is AutoresetMode.DISABLED and ended.any():
            assert data_equivalence(
                *(env.reset(options={"reset_mask": ended}) for env in (native, reference))
            )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("game_id", ["decomp-v0", "two-step-v0"])
def test_joint_actions_conformance(game_id):
    check_env(gymnasium.make(game_id, joint_actions=True).unwrapped)


def test_joint_actions_index_the_payoff_table_in_row_major_order():
    params = {"payoff": np.arange(24).reshape(2, 3, 4), "joint_actions": True}
    single, vector = gymnasium.make("matrix-v0", **params), gymnasium.make_vec("matrix-v0", 24, **params)
    assert single.action_space == vector.single_action_space == gymnasium.spaces.Discrete(24)
    assert np.arange(24) in vector.action_space
    for action in range(24):
        single.reset()
        assert single.step(action)[1] == action
    vector.reset()
    assert vector.step(np.arange(24))[1].tolist() == list(range(24))


def test_joint_actions_give_the_same_episode_as_multi_discrete_actions():
    joint, multi_discrete = (gymnasium.make("decomp-v0", joint_actions=flag) for flag in (True, False))
    joint.reset(seed=0), multi_discrete.reset(seed=0)
    for index, action in list(enumerate(itertools.product(range(5), repeat=3)))[::7]:
        np.testing.assert_equal(joint.step(index), multi_discrete.step(np.array(action)))


def test_sub_environments_differ_and_truncate_at_the_lower_limit():
    env = gymnasium.make_vec("decomp-v0", num_envs=4, max_episode_steps=1)
    env.reset(seed=0, options={"state": np.full((4, 3, 2), 0.5)})
    observations, rewards, _, truncated, _ = env.step(np.zeros((4, 3), dtype=int))
    assert np.ptp(rewards) < 1e-5
    assert len(np.unique(observations, axis=0)) == 4
    assert truncated.all()


def test_start_state_and_observations_are_copies():
    env, start = (
        pettingzoo.make("parallel", "entangled-v0", observe="global"),
        np.full((3, 2), 0.25, np.float32),
    )
    observations, _ = env.reset(options={"state": start})
    assert all(np.array_equal(observation, start.ravel()) for observation in observations.values())
    start[:] = observations["agent_0"][:] = env.state()[:] = 0
    assert (env.state() == 0.25).all()
    assert (observations["agent_1"] == 0.25).all()


def test_unpickled_envs_have_independent_noise():
    pickled = pickle.dumps(pettingzoo.make("parallel", "decomp-v0"))
    first, second = (pickle.loads(pickled).reset()[0]["agent_0"] for _ in range(2))
    assert not np.array_equal(first, second)


def test_importing_the_games_imports_no_large_library():
    code = (
        "import sys, mafqi.envs; print(*{'torch', 'scipy', 'matplotlib', 'pygame', 'PIL'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip() == b""
