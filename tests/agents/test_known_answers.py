"""Each kind of env, trained on and compared with values computed by hand."""

import numpy as np
import pytest
import tiny_envs as tiny
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from pytest import approx
from tiny_envs import EXAMPLES, ONE, make_variant, play_episode, train, train_policy

import mafqi

CONSTANT_OBSERVATIONS = {"a": ONE, "b": ONE}
# Values of 1 / (1 - 0.9) need 100 iterations.
LONG_RUN_CONFIG = {"steps": 2000, "collect_steps": 20, "gradient_steps": 8}


def make_observations(step, agents="ab"):
    return dict.fromkeys(agents, ONE * step)


def collect_returns(env, policy):
    return {sum(play_episode(env, policy, seed)) for seed in range(8)}


@pytest.mark.parametrize("algo", ["vdn", "qmix", "qplex", "iql"])
def test_a_reward_of_one_under_truncation_is_worth_ten(algo):
    assert train_policy(tiny.ConstantReward, algo, **LONG_RUN_CONFIG).value(CONSTANT_OBSERVATIONS) == approx(
        10, abs=0.3
    )


@pytest.mark.parametrize("settings", [{"td_lambda": 0.6, "double_q": True}, {"network": "gru"}], ids=str)
def test_lambda_returns_and_a_gru_bootstrap_at_truncation(settings):
    assert train_policy(tiny.ConstantReward, **LONG_RUN_CONFIG, **settings).value(
        CONSTANT_OBSERVATIONS
    ) == approx(10, abs=0.3)


def test_the_episode_limit_truncates_an_endless_env():
    run = train(make_variant(length=10**9), episode_limit=7, **LONG_RUN_CONFIG)
    assert run.history()[-1]["return_mean"] == 7
    assert mafqi.load(run.path).value(CONSTANT_OBSERVATIONS) == approx(10, abs=0.3)


@pytest.mark.parametrize("settings", [{}, {"td_lambda": 0.8}, {"network": "gru"}], ids=str)
def test_the_last_reward_counts_and_nothing_crosses_the_end(settings):
    policy = train_policy(tiny.FinalReward, **settings)
    for _ in range(2):
        policy.reset()
        for t, value in enumerate([0.81, 0.9, 1.0]):
            assert policy.value(make_observations(t)) == approx(value, abs=0.03)
            policy.act(make_observations(t))


def test_reused_arrays_are_copied():
    policy = train_policy(tiny.ReusedArrays, "qmix")
    assert [policy.value(make_observations(t), state=ONE * t) for t in range(3)] == approx(
        [0.81, 0.9, 1.0], abs=0.03
    )


@pytest.mark.parametrize("share", [False, True])
def test_a_padded_action_never_wins_over_negative_rewards(share):
    policy = train_policy(tiny.UnequalSpaces, gamma=0.5, share=share)
    observations = tiny.UnequalSpaces().reset(0)[0]
    assert policy.act(observations) == {"a": 1, "b": 4}
    assert policy.value(observations) == approx(-2 / (1 - 0.5), abs=0.2)


def test_offset_and_multidiscrete_actions():
    policy = train_policy(tiny.OffsetActions)
    assert collect_returns(tiny.OffsetActions(), policy) == {1}
    assert policy.value(make_observations(1), actions={"a": -1, "b": [2, 5]}) == approx(0.5, abs=0.1)


def test_nested_observations_and_ids_that_are_not_strings():
    assert collect_returns(tiny.NestedObservations(), train_policy(tiny.NestedObservations)) == {2}


def test_a_team_of_one():
    env = make_variant(tiny.CopyBit, possible_agents=[np.int64(3)])
    assert collect_returns(env(), train_policy(env, "qmix")) == {0.5}


MASK_AS_FEATURE = make_variant(
    tiny.MaskedInObservation,
    agent_observation_space=Dict(observation=Box(0, 1, (1,)), action_mask=MultiBinary(3)),
)


@pytest.mark.parametrize("env", [tiny.MaskedInInfo, tiny.MaskedInObservation, MASK_AS_FEATURE])
def test_masks_hold_in_exploration_in_greedy_play_and_in_targets(env):
    policy = train_policy(env)  # the env fails on a masked action
    assert play_episode(env(), policy) == [10, 1]
    if env is MASK_AS_FEATURE:  # the mask is then a feature, which identifies the step
        assert policy.value(*env().reset(0)) == approx(10 + 0.9 * 1, abs=0.3)
    else:  # action 1 mixes both steps, and is worth less than 2; an unmasked target would give 100
        assert 10.5 < policy.value(*env().reset(0)) < 12.5


@pytest.mark.parametrize("algo", ["vdn", "qplex"])
def test_an_all_zero_mask_keeps_the_targets_correct(algo):
    env = make_variant(
        tiny.FinalReward, get_info=lambda self, agent: {"action_mask": [self.step_count == 0] * 2}
    )
    policy = train_policy(env, algo)
    assert policy.value(*env().reset(0)) == approx(0.81, abs=0.03)
    assert policy.act(make_observations(1), {agent: {"action_mask": [0, 0]} for agent in "ab"}) == {
        "a": 0,
        "b": 0,
    }


@pytest.mark.parametrize(
    "algo", ["vdn", "qmix", f"{EXAMPLES}/my_mixer.py:MyMixer"], ids=["vdn", "qmix", "own"]
)
def test_agents_die_and_join_while_the_team_plays_on(algo):
    policy, rewards = train_policy(tiny.DynamicAgents, algo, steps=2400), [2, 2, 2, 2, 1]
    assert play_episode(tiny.DynamicAgents(), policy) == rewards
    assert policy.value(make_observations(0)) == approx(
        sum(r * 0.9**t for t, r in enumerate(rewards)), abs=0.3
    )
    assert policy.value(make_observations(4, "c")) == approx(1, abs=0.3)


@pytest.mark.parametrize(
    "members",
    [
        {},
        {"state": lambda self: {"z": [0.5, 2], "coin": {"side": self.bit}}},
        {"state": lambda self: {"coin": self.bit + 3}, "state_space": Dict(coin=Discrete(2, start=3))},
    ],
    ids=["array", "dict", "declared dict"],
)
def test_the_mixer_reads_the_state(members):
    env = make_variant(tiny.StateOnlyReward, **members)()
    run = train(type(env), "qmix")
    assert "The mixer reads the env's state()." in run.info.notes
    policy = mafqi.load(run.path)
    for env.bit in (0, 1):
        assert policy.value(CONSTANT_OBSERVATIONS, state=env.state()) == approx(2 * env.bit, abs=0.1)
    with pytest.raises(mafqi.InputError, match="Pass state="):
        policy.value(CONSTANT_OBSERVATIONS)


def test_without_a_state_the_mixer_reads_the_concatenated_observations(capsys):
    """The reward is 1 if the two observations differ, which no sum of utilities can express."""

    class Xor(tiny.CopyBit):
        def get_observation(self, agent):
            self.observed = {**getattr(self, "observed", {}), agent: int(self.rng.integers(2))}
            return ONE * self.observed[agent]

        def compute_reward(self, agent, action):
            return 0.5 * (self.observed["a"] != self.observed["b"])

    policy = train_policy(Xor, "qmix", quiet=False)
    assert "the mixer reads the agents' concatenated observations" in "".join(capsys.readouterr())
    values = [policy.value({"a": ONE * a, "b": ONE * b}) for a in (0, 1) for b in (0, 1)]
    assert values == approx([0, 1, 1, 0], abs=0.1)


@pytest.mark.parametrize(("rule", "value"), [(None, 4), ("mean", 2)])
def test_the_team_reward_is_the_sum_or_the_mean(rule, value):
    run = train(
        make_variant(tiny.CopyBit, compute_reward=lambda self, agent, _: {"a": 1, "b": 3}[agent]),
        team_reward=rule,
    )
    assert f"the {rule or 'sum'} of the agents' rewards" in run.info.notes[0]
    assert "undiscounted" in run.info.notes[0]
    assert run.history()[-1]["return_mean"] == value
    assert mafqi.load(run.path).value(make_observations(0)) == approx(value, abs=0.05)


@pytest.mark.parametrize("algo", ["vdn", "qmix"])
@pytest.mark.parametrize(("rewards", "observations"), [(100, 100), (0.01, 0.01), (100, 0.01), (0.01, 100)])
def test_the_defaults_learn_in_any_units(algo, rewards, observations):
    class Scaled(tiny.CopyBit):
        length, terminates = 5, False

        def get_observation(self, agent):
            return observations * (1 + super().get_observation(agent))

        def compute_reward(self, agent, action):
            return rewards * super().compute_reward(agent, action)

    run = mafqi.train(Scaled, algo, steps=2000, seed=100, workers=0, quiet=True)
    policy = mafqi.load(run.path)
    assert play_episode(Scaled(), policy) == approx([rewards] * 5)
    assert policy.value(Scaled().reset(0)[0]) == approx(rewards / (1 - run.config.gamma), rel=0.1)


def test_the_tuple_convention():
    policy = train_policy(tiny.TupleSpaces, **LONG_RUN_CONFIG)
    observations, info = tiny.TupleSpaces().reset()
    assert policy.act(observations, info) == policy.act(np.array(observations)) == (1, 2)
    assert policy.act(observations, {"action_mask": [[1, 0], [0, 1, 0]]}) == (0, 1)
    assert policy.value(observations) == approx(10, abs=0.3)
    assert policy.value(observations, actions=(0, 2)) == approx(9.5, abs=0.3)


def test_the_example_mixer_learns_values_that_depend_on_the_state():
    run = train(tiny.StateOnlyReward, f"{EXAMPLES}/my_mixer.py:MyMixer")
    policy = mafqi.load(run.path, trust_code=True)
    assert [policy.value(CONSTANT_OBSERVATIONS, state=[coin]) for coin in (0, 1)] == approx([0, 2], abs=0.1)
    untrusted = mafqi.load(run.path)
    assert untrusted.act(CONSTANT_OBSERVATIONS) == policy.act(CONSTANT_OBSERVATIONS)
    with pytest.raises(mafqi.InputError, match="trust"):
        untrusted.value(CONSTANT_OBSERVATIONS, state=[0])


def test_the_example_env_is_solved():
    policy = train_policy(f"{EXAMPLES}/my_env.py:make_env", steps=4000, env_args={"length": 5})
    env = mafqi.config.usercode.load_object(f"{EXAMPLES}/my_env.py:make_env")(length=5)
    for seed in range(20):
        red, blue = env.reset(seed=seed)[0]["red"]
        assert sum(play_episode(env, policy, seed)) == -np.ceil(abs(red - blue) / 2)


@pytest.mark.parametrize(("network", "low", "high"), [("gru", 0.98, 1), ("mlp", 0.2, 0.45)])
def test_only_a_gru_solves_cue_and_recall(network, low, high):
    run = train(f"{EXAMPLES}/cue_recall.py:make_env", network=network, steps=6000, collect_steps=120)
    assert low <= mafqi.evaluate(run.path, episodes=200, trust_code=True)["return_mean"] <= high
