"""Invalid input raises a one-line InputError, and leaves the env unchanged."""

import tracemalloc

import gymnasium
import numpy as np
import pettingzoo
import pytest

from mafqi.envs import GAMES, Game, GameEnv, make_game, register_game, score
from mafqi.envs.errors import InputError

ZERO_ACTIONS = {"agent_0": 0, "agent_1": 0, "agent_2": 0}
INVALID_STATES = [
    (np.zeros((2, 3)), "shape"),
    (np.full((3, 2), 1.01), r"\[0, 1\]"),
    (np.full((3, 2), np.nan), r"\[0, 1\]"),
    ([[0, 0], [0], [0, 0]], "array of numbers"),
    ("middle", "array of numbers"),
]


def assert_input_error(message, function, *args, **kwargs):
    with pytest.raises(InputError, match=message) as error_info:
        function(*args, **kwargs)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("game_id", "params", "message"),
    [
        ("decomp", {}, "Did you mean 'decomp-v0'"),
        ("decomp-v0", {"agents": 3}, "Did you mean 'n_agents'"),
        ("decomp-v0", {"coupling": 1}, "Unknown decomp-v0 parameter 'coupling'"),
        ("matrix-v0", {"n_agents": 3}, "Unknown matrix-v0 parameter"),
        ("decomp-v0", {"n_agents": 1}, "from 2 to 64"),
        ("monotonic-v0", {"n_agents": 65}, "from 2 to 64"),
        ("decomp-v0", {"n_agents": 2.5}, "integer"),
        ("decomp-v0", {"state_dim": 17}, "from 1 to 16"),
        ("decomp-v0", {"state_dim": True}, "integer"),
        ("unstable-v0", {"state_dim": 2}, "state_dim must be 1,"),
        ("two-state-v0", {"gamma": 1}, r"\[0, 1\)"),
        ("decomp-v0", {"gamma": float("nan")}, "gamma"),
        ("decomp-v0", {"gamma": "0.9"}, "gamma must be a number"),
        ("decomp-v0", {"instance": -1}, "instance"),
        ("decomp-v0", {"max_cycles": 0}, "max_cycles"),
        ("decomp-v0", {"max_cycles": 100.5}, "max_cycles"),
        ("decomp-v0", {"max_cycles": float("inf")}, "max_cycles"),
        ("decomp-v0", {"observe": "globl"}, "Did you mean 'global'"),
        ("nondecomp-v0", {"coupling": -0.1}, "coupling"),
        ("matrix-v0", {"payoff": [[1, 2], [3]]}, "ragged"),
        ("matrix-v0", {"payoff": [[1, np.inf], [3, 4]]}, "finite"),
        ("matrix-v0", {"payoff": np.full((9, 9), np.nan)}, "finite"),
        ("matrix-v0", {"payoff": [1, 2]}, "table of numbers"),
        ("matrix-v0", {"payoff": [[]]}, "table of numbers"),
        ("matrix-v0", {"payoff": np.full((9, 9), "a")}, "table of numbers"),
    ],
)
def test_invalid_parameters(game_id, params, message):
    assert_input_error(message, make_game, game_id, **params)


@pytest.mark.parametrize(
    ("function", "params", "message"),
    [
        (make_game, {"payoff": np.zeros((20_000, 2))}, "1,024 actions per agent"),
        (make_game, {"payoff": [[[0] * 1000] * 1000] * 1000}, "1,048,576 entries"),
        (make_game, {"payoff": np.broadcast_to(0.0, (2,) * 31)}, "20 agents"),
        (make_game, {"max_cycles": 1_000_000_000}, "max_cycles must be an integer from 1 to 100000"),
        (gymnasium.make_vec, {"num_envs": 10**9}, "num_envs must be an integer from 1 to 4194304"),
        (score, {"policy": None, "episodes": 10**9}, "episodes must be an integer from 1 to 4194304"),
        (lambda game_id: score(make_game(game_id, max_cycles=1e5), None, episodes=1e5), {}, "steps"),
        (lambda game_id: make_game(game_id).start_states(10**10, None), {}, "n must be"),
        (lambda _: make_game("decomp-v0").sample_states(10**10, np.random.default_rng(0)), {}, "n must be"),
        (lambda _: gymnasium.make_vec("decomp-v0", 10**6, n_agents=64, state_dim=16), {}, "to 131072"),
        (lambda _: gymnasium.make("decomp-v0", n_agents=64, joint_actions=True), {}, "16,777,216 joint"),
    ],
)
def test_a_size_past_its_limit_raises_before_allocating(function, params, message):
    tracemalloc.start()
    try:
        assert_input_error(message, function, "matrix-v0", **params)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_sizes_at_their_limits_are_accepted():
    game = make_game("matrix-v0", payoff=np.arange(2**20).reshape(1024, 1024), max_cycles=100_000)
    assert score(game, lambda _: np.full((256, 2), 1023)).return_mean == 2**20 - 1


def test_a_whole_float_is_read_as_an_integer():
    game = make_game("decomp-v0", max_cycles=1e2, n_agents=np.float32(4))
    assert (repr(game.max_cycles), repr(game.n_agents)) == ("100", "4")


def test_invalid_joint_actions():
    assert_input_error("True or False", gymnasium.make, "decomp-v0", joint_actions="no")
    env = gymnasium.make("decomp-v0", joint_actions=True).unwrapped
    env.reset()
    for action in (125, -1, 1.0, [0, 0, 0], None):
        assert_input_error("integers from 0 to 124", env.step, action)


@pytest.mark.parametrize("game_id", GAMES)
def test_every_game_takes_the_common_parameters(game_id):
    game = make_game(game_id, gamma=0.5, max_cycles=7, observe="global", instance=2)
    assert (game.gamma, game.max_cycles, game.instance) == (0.5, 7, 2)
    observations = game.observations(game.start_states(4, np.random.default_rng(0)))
    assert (observations.shape, observations.dtype) == (
        (4, game.n_agents, game.n_agents * game.state_dim),
        np.float32,
    )


def test_parallel_env_is_unchanged_by_invalid_input():
    env, control_env = GameEnv("decomp-v0", max_cycles=1), GameEnv("decomp-v0", max_cycles=1)
    assert_input_error("has not started", env.step, ZERO_ACTIONS)
    assert_input_error("has not started", env.state)
    env.reset(seed=0), control_env.reset(seed=0)
    for action in (5, -1, 1.0, None, True, "0", np.array([1, 2])):
        assert_input_error(
            "action of agent_1 must be an integer from 0 to 4", env.step, ZERO_ACTIONS | {"agent_1": action}
        )
    assert_input_error("No action for agent_1, agent_2", env.step, {"agent_0": 0})
    assert_input_error("Unknown agent 'agent_3'", env.step, ZERO_ACTIONS | {"agent_3": 0})
    assert_input_error("dict", env.step, [0, 0, 0])
    assert_input_error("seed", env.reset, seed=-1)
    assert_input_error("render_mode", env.render)
    for state, message in INVALID_STATES:
        assert_input_error(message, env.reset, seed=1, options={"state": state})
    np.testing.assert_equal(
        env.step(ZERO_ACTIONS | {"agent_0": np.array(0, np.int32)}), control_env.step(ZERO_ACTIONS)
    )
    assert_input_error("has ended", env.step, ZERO_ACTIONS)


def test_aec_env_rejects_an_invalid_action_immediately():
    env = pettingzoo.make("aec", "matrix-v0", payoff=[[1, 2, 3], [4, 5, 6]])
    assert_input_error("reset", env.step, 0)
    assert_input_error("reset", env.last)
    env.reset()
    assert_input_error("agent_0 must be an integer from 0 to 1", env.step, 2)
    env.step(1), env.step(2)
    assert env.rewards == {"agent_0": 6, "agent_1": 6}
    assert_input_error("Step it with None", env.step, 0)
    env.step(None), env.step(None)
    assert_input_error("reset", env.step, None)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_gymnasium_envs_are_unchanged_by_invalid_input(batch):
    env, control_env = (
        gymnasium.make_vec("decomp-v0", 2, max_cycles=1, autoreset_mode="Disabled")
        if batch
        else gymnasium.make("decomp-v0", max_cycles=1).unwrapped
        for _ in range(2)
    )
    zero_actions = np.zeros((*batch, 3), dtype=int)
    assert_input_error("reset", env.step, zero_actions)
    env.reset(seed=0), control_env.reset(seed=0)
    assert_input_error(
        "agent_2 must be an integer from 0 to 4, not 5", env.step, zero_actions + np.array([0, 0, 5])
    )
    assert_input_error("agent_0", env.step, zero_actions - 1)
    assert_input_error("integers", env.step, zero_actions + 0.5)
    assert_input_error("shape", env.step, zero_actions[..., :2])
    for state, message in INVALID_STATES:
        assert_input_error(message, env.reset, seed=1, options={"state": [state] * 2 if batch else state})
    np.testing.assert_equal(env.step(zero_actions), control_env.step(zero_actions))
    assert_input_error("ended", env.step, zero_actions)


def test_vector_env_options():
    assert_input_error("Did you mean 'SameStep'", gymnasium.make_vec, "decomp-v0", autoreset_mode="same_step")
    assert_input_error("num_envs", gymnasium.make_vec, "decomp-v0", num_envs=0)
    env = gymnasium.make_vec("decomp-v0", num_envs=2)
    assert_input_error("boolean array", env.reset, options={"reset_mask": [0, 1]})
    assert_input_error("every env", env.reset, options={"reset_mask": np.array([True, False])})


def test_a_finite_game_starts_only_in_non_terminal_states():
    env = GameEnv("two-step-v0")
    assert_input_error("one-hot", env.reset, options={"state": [[1, 0, 0], [0, 1, 0]]})
    assert_input_error("terminal", env.reset, options={"state": np.zeros((2, 3))})
    env.reset(options={"state": [[0, 0, 1], [0, 0, 1]]})
    assert env.step({"agent_0": 1, "agent_1": 1})[1]["agent_0"] == 8


@pytest.mark.parametrize("game_id", ["decomp-v0", "matrix-v0"])
def test_game_methods_check_their_input(game_id):
    game, rng = make_game(game_id), np.random.default_rng(0)
    s, a = game.sample_states(4, rng), game.sample_actions(4, rng)
    assert_input_error(r"shape \(n, ", game.v_star, s[0])
    assert_input_error(r"shape \(4, ", game.q_star, s, a[:3])
    assert_input_error("action", game.reward, s, a - 9)


def test_registration():
    class AbstractGame(Game):
        pass

    assert_input_error("subclass of Game", register_game, "mine-v0", make_game("decomp-v0"))
    assert_input_error("must also define: gap, ", register_game, "mine-v0", AbstractGame)
    assert_input_error("belongs to Decomp", register_game, "decomp-v0", GAMES["matrix-v0"])
    assert_input_error("existing Game object", GameEnv, make_game("decomp-v0"), gamma=0.5)
