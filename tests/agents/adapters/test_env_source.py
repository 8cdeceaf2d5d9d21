"""Every way to name an env, and the errors for unsupported envs."""

import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
import tiny_envs as tiny
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from pettingzoo.utils import BaseParallelWrapper
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper
from tiny_envs import ONE, SHORT_RUN_CONFIG, make_variant, train

import mafqi
from mafqi.agents.adapters.pickling import deserialize_factory, serialize_factory
from mafqi.config.env_source import open_env_source

FACTORY = """
import gymnasium, pettingzoo, tiny_envs

def make_env(length=3):
    return tiny_envs.make_variant(length=length)()

def make_sized_env(size):
    return 1 + "one"

pettingzoo.register("parallel", "own/tiny-v0", make_env)
gymnasium.register("Together", lambda length: gymnasium.wrappers.TimeLimit(tiny_envs.TupleSpaces(), length))
"""


@pytest.fixture(autouse=True)
def user_files(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("own_package").mkdir()
    for name in ("my env.py", "own_package/envs.py"):
        Path(name).write_text(FACTORY, encoding="utf-8-sig", newline="\r\n")
    yield
    for name in ("own_package", "own_package.envs"):
        sys.modules.pop(name, None)
    pettingzoo.parallel_registry.pop("own/tiny-v0", None)
    gymnasium.registry.pop("Together", None)


@pytest.mark.parametrize(
    "env",
    ["my env.py:make_env", "own_package.envs:make_env", "own_package.envs:own/tiny-v0", "my env.py:Together"],
)
def test_your_own_code_by_name(env):
    run = train(env, env_args={"length": 2}, **SHORT_RUN_CONFIG)
    with pytest.raises(mafqi.InputError, match="--trust-code"):
        mafqi.evaluate(run.path)
    assert mafqi.evaluate(run.path, episodes=3, trust_code=True)["length_mean"] == 2


def test_a_factory_from_python_is_passed_again_to_evaluate():
    env = make_variant(length=2)
    run = train(lambda: env(), **SHORT_RUN_CONFIG)
    with pytest.raises(mafqi.InputError, match="Pass it again"):
        mafqi.evaluate(run.path)
    with pytest.raises(mafqi.InputError, match="Give the env that it was trained on"):
        mafqi.evaluate(run.path, env=tiny.DynamicAgents)
    assert mafqi.evaluate(run.path, episodes=3, env=env)["return_mean"] == 2


@pytest.mark.parametrize(
    "env",
    [
        "matrix-v0",
        "mafqi:matrix-v0",
        "pettingzoo:matrix-v0",
        mafqi.make_game("matrix-v0"),
        partial(mafqi.make_game, "matrix-v0"),
    ],
)
def test_a_game_is_known_under_every_name(env):
    assert "regret" in train(env, gamma=None, **SHORT_RUN_CONFIG).history()[-1]


@pytest.mark.parametrize("name", ["mpe/simple_spread-v4", "mpe/simple_spread_v4", "mpe/simple_spread"])
def test_every_id_that_pettingzoo_accepts(name):
    assert open_env_source(f"mpe2:{name}", {"N": 2}).spec.names == ["agent_0", "agent_1"]


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "vmas", None)
    with pytest.raises(mafqi.InputError, match=r"pip install 'mafqi\[vmas\]'$"):
        open_env_source("vmas:navigation", {})


def test_workers_give_the_same_run():
    policies = [mafqi.load(train(tiny.DynamicAgents, workers=n, steps=120).path) for n in (0, 2)]
    assert policies[0].value({"b": ONE}) == policies[1].value({"b": ONE})


def test_editing_the_file_does_not_change_an_opened_env():
    make_env = open_env_source("my env.py:make_env", {}).make_env
    assert deserialize_factory(serialize_factory(make_env))().length == 3
    Path("my env.py").write_text("half an edit(")
    assert make_env().length == 3


def make_unsteppable(**members):
    return make_variant(step=lambda *_: pytest.fail("the env was stepped"), **members)


def make_turn_based():
    return pettingzoo.make("aec", "matrix-v0")


SHARED = tiny.ConstantReward()
UNSUPPORTED_ENVS = [
    (
        make_unsteppable(action_space=lambda _, a: Box(-1, 1, (2,)) if a == "b" else Discrete(2)),
        r"b acts in Box\(-1",
    ),
    (make_variant(tiny.TupleSpaces, action_space=Tuple([Discrete(2), Box(0, 1)])), "agent_1 acts in Box"),
    (make_unsteppable(agent_action_space=Box(np.arange(40.0), 99, dtype=np.float64)), "a acts in Box"),
    (make_turn_based, r"turn-based: agent_0 acts alone in Discrete\(3\)"),
    (lambda: turn_based_aec_to_parallel_wrapper(make_turn_based()), "turn-based: agent_0"),
    (
        lambda: BaseParallelWrapper(
            BaseParallelWrapper(turn_based_aec_to_parallel_wrapper(make_turn_based()))
        ),
        "is turn-based",
    ),
    (
        make_unsteppable(observation_space=pettingzoo.ParallelEnv.observation_space),
        "Define observation_space",
    ),
    (make_variant(tiny.TupleSpaces, observation_space=None), "needs an observation_space"),
    (make_unsteppable(agent_action_space=Dict(x=Discrete(2), y=Box(0, 1))), "a acts in Dict"),
    (make_unsteppable(agent_action_space=MultiBinary(14)), "a has 16,384 actions"),
    ("vmas:navigatoin", "Did you mean 'navigation'"),
    ("gymnasium:CartPole-v1", r"one agent, in Discrete\(2\)"),
    (make_unsteppable(agent_observation_space=Text(5)), "observation space of a: Text"),
    (make_unsteppable(agent_observation_space=Box(0, 1, (3,))), "observation of a does not match"),
    (
        make_unsteppable(agent_observation_space=Discrete(3, start=1), get_observation=lambda *_: 0),
        "observation of a does not match",
    ),
    (make_unsteppable(agent_observation_space=Box(0, 1, (1001, 1000))), "a observes 1,001,000 numbers"),
    (make_unsteppable(agent_action_space=MultiDiscrete([10] * 30)), "a has 1,000,000.* the limit is 10,000"),
    (make_unsteppable(possible_agents=[1, "1"]), "ids that differ"),
    (make_unsteppable(possible_agents=list(range(1025))), "1 to 1024"),
    (make_unsteppable(get_agents=lambda _: ["a", "z"]), "'z' is not in its possible_agents"),
    (make_unsteppable(get_agents=lambda _: []), "no agents after reset"),
    (make_unsteppable(get_info=lambda *_: {"action_mask": [1, 1, 1]}), "action_mask of a does not match"),
    (
        make_unsteppable(
            agent_action_space=MultiDiscrete([2, 2]), get_info=lambda *_: {"action_mask": [1, 0, 1, 0]}
        ),
        "a tuple of masks",
    ),
    (make_unsteppable(state=lambda _: "text"), r"state\(\) must be numbers"),
    (make_unsteppable(reset=lambda *_, seed: {"a": ONE, "b": ONE}), "old Gym API"),
    (lambda: SHARED, "same env every time"),
    (SHARED, "Pass a function that makes it"),
    (lambda: None, "returned NoneType"),
    ("my env.py", "my env.py:make_env"),
    ("my env.py:make_evn", "Did you mean 'make_env'"),
    ("my env.py:make_sized_env", "missing a required argument: 'size'. Give it with --env-arg"),
    ("lost.py:make_env", "no file"),
    ("not_installed:make_env", "no module 'not_installed'"),
    ("mpe2:simple_spread_v4", "Did you mean 'mpe/simple_spread-v4'"),
    ("lbforaging:Foraging-8x8-2p-2f-coop-v2", "Did you mean 'Foraging-8x8-2p-2f-coop-v3'"),
    ("mpe2:qqq-zzz", "neither defines nor registers"),
    ("rware-tiny-2ag-v2", "MODULE:rware-tiny-2ag-v2"),
]


@pytest.mark.parametrize(
    ("env", "message"), UNSUPPORTED_ENVS, ids=[message for _, message in UNSUPPORTED_ENVS]
)
def test_an_unsupported_env_gets_one_line_and_no_run_directory(env, message):
    with pytest.raises(mafqi.InputError, match=message) as error:
        train(env, **SHORT_RUN_CONFIG)
    assert "\n" not in str(error.value)
    assert not Path("runs").exists()


def test_a_wrong_parameter_is_named_and_the_envs_own_error_is_kept():
    with pytest.raises(mafqi.InputError, match="Did you mean 'length'"):
        open_env_source("my env.py:make_env", {"lenght": 2})
    with pytest.raises(mafqi.InputError, match="n_agnets"):
        open_env_source("vmas:navigation", {"n_agnets": 2})
    with pytest.raises(TypeError, match="unsupported operand"):
        open_env_source("my env.py:make_sized_env", {"size": 2})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (make_variant(compute_reward=lambda *_: np.ones(2)), "expected a dict of scalars"),
        (make_variant(compute_reward=lambda *_: np.nan), "non-finite reward"),
        (make_variant(tiny.TupleSpaces, compute_reward=lambda *_: [1, 2, 3]), "3 rewards for 2 agents"),
        (make_variant(tiny.TupleSpaces, get_flags=lambda _: [False]), "old Gym API"),
        (
            make_variant(state=lambda self: np.zeros(self.step_count + 1)),
            r"state\(\) does not match Box.*\(1,\)",
        ),
    ],
)
def test_errors_that_appear_only_in_a_step(env, message):
    with pytest.raises(mafqi.InputError, match=message):
        train(env, "qmix", **SHORT_RUN_CONFIG)


def test_the_policy_names_bad_input():
    policy, observations = tiny.train_policy(tiny.ConstantReward, **SHORT_RUN_CONFIG), {"a": ONE, "b": ONE}
    assert set(policy.act({"b": ONE, "common": None})) == {"b"}
    for call, message in [
        (lambda: policy.act({"z": ONE}), "Unknown agent 'z'"),
        (lambda: policy.act({"a": ONE, "z": ONE}), "Unknown agent 'z'"),
        (lambda: policy.act({"a": np.ones(2)}), "observation of a"),
        (lambda: policy.act({"a": ONE * np.nan}), "NaN"),
        (lambda: policy.act((ONE,) * 3), "3 observations for 2 agents"),
        (lambda: policy.value(observations, actions={"a": 0, "b": 2}), r"give b an action in Discrete\(2\)"),
        (lambda: policy.q_total(np.zeros((1, 2, 1)), np.zeros((1, 2), int)), "policy.value"),
    ]:
        with pytest.raises(mafqi.InputError, match=message):
            call()
