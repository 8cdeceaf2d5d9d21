"""The conventions of real envs, and the exact transitions that they must produce."""

import gymnasium
import numpy as np
import pytest
import tiny_envs as tiny
from env_rollouts import get_ending, record_episode
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import BaseParallelWrapper
from tiny_envs import EXAMPLES, ONE, SHORT_RUN_CONFIG, make_variant, train

import mafqi
from mafqi.config.env_source import open_env_source


@pytest.mark.parametrize(
    "reward", [100, np.float32(100), np.int8(100), np.array(100.0), 100 * ONE, [100]], ids=repr
)
def test_a_reward_may_be_any_single_number(reward):
    assert record_episode(make_variant(compute_reward=lambda *_: reward))["reward"].tolist() == [200] * 5


@pytest.mark.parametrize("repeats", [False, True])
def test_agents_that_stay_listed_after_they_are_done(repeats):
    class KeepsDoneAgents(tiny.ConstantReward):
        def step(self, actions):
            observations, rewards, *_ = super().step(actions)  # which requires an action from each
            self.agents = ["a", "b"]
            last = {"a": 2, "b": 4}
            return (
                observations,
                rewards,
                {a: self.step_count >= t for a, t in last.items() if repeats or self.step_count <= t},
                {},
                {},
            )

    rows = record_episode(KeepsDoneAgents)
    assert rows["agent_mask"].tolist() == [[1, 1], [0, 1], [0, 1], [0, 0]]
    assert get_ending(rows) == (4, "terminated")


def test_the_time_limit_does_not_restore_terminated_agents():
    class TruncatesEveryAgent(tiny.DynamicAgents):
        def step(self, actions):
            result = super().step(actions)
            return (
                result if self.agents else (dict.fromkeys("abc", ONE), {}, {}, dict.fromkeys("abc", True), {})
            )

    rows = record_episode(TruncatesEveryAgent)
    assert get_ending(rows) == (5, "truncated")
    assert rows["agent_mask"][-1].tolist() == [0, 0, 1]


def test_an_env_needs_no_metadata():
    class NoMetadata(ParallelEnv):
        possible_agents = agents = ("a",)
        observation_space = action_space = staticmethod(lambda agent: Discrete(2))

        def reset(self, seed=None, options=None):
            return {"a": 0}, {}

    assert open_env_source(NoMetadata, {}).spec.state_size == 0


def test_a_state_that_fails_after_the_end():
    env = make_variant(
        tiny.FinalReward, state=lambda self: np.concatenate([ONE * self.step_count for _ in self.agents])
    )
    assert record_episode(env)["state"][:, 0].tolist() == [1, 2, 0]
    with pytest.warns(UserWarning, match=r"no state\(\) at its time limit"):
        assert record_episode(make_variant(env, terminates=False))["state"][:, 0].tolist() == [1, 2, 2]


def test_truncation_without_a_last_observation_still_bootstraps():
    class DropsLastObservation(tiny.FinalReward):
        terminates = False

        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    with pytest.warns(UserWarning, match="no observation at its time limit"):
        rows = record_episode(DropsLastObservation)
    assert get_ending(rows) == (3, "truncated")
    assert rows["observations"][-1].tolist() == [[2], [2]]
    assert rows["agent_mask"][-1].all()


@pytest.mark.parametrize("wrap", [lambda env: env, BaseParallelWrapper])
def test_an_attribute_named_state_is_no_state(wrap):
    assert open_env_source(lambda: wrap(make_variant(state={"a": 0})()), {}).spec.state_size == 0


@pytest.mark.parametrize(
    ("space", "observation", "stored", "dtype"),
    [
        (Box(0, 9, (2,), np.int64), np.array([-1, 300]), [-1, 300], "float32"),  # beyond its bounds
        (Box(0, 255, (1, 2), np.uint8), np.array([[0, 255]], np.uint8), [0, 255], "uint8"),
        (Box(0, 1, (2,), np.bool_), [True, False], [1, 0], "int8"),
        (Box(0, 9, (2, 2)), np.array([[1.0, 3], [2, 4]]).T, [1, 2, 3, 4], "float32"),
        (Box(0, 2e9, (1,), np.float64), np.array([1e9 + 1]), [1e9 + 1], "float64"),
        (Box(0, 2**30, (1,), np.int64), np.array([2**24 + 1]), [2**24 + 1], "float64"),
        (Box(0, 9, (1,), np.int64), np.array([0.5]), [0.5], "float32"),
        (Discrete(3, start=-1), np.int64(0), [0, 1, 0], "int8"),
        (
            Dict([("z", Box(0, 255, (1,), np.uint8)), ("a", Box(0, 1, ()))]),
            {"a": 0.5, "z": [255]},
            [255, 0.5],
            "float32",
        ),
    ],
)
def test_observations_are_stored_without_loss(space, observation, stored, dtype):
    observations = record_episode(
        make_variant(agent_observation_space=space, get_observation=lambda *_: observation)
    )["observations"]
    assert (observations[0, 0].tolist(), observations.dtype) == (stored, dtype)


@pytest.mark.parametrize(
    "mask", [([0, 1], [1, 0, 1]), [0, 1, 1, 0, 1], np.array([0, 0, 0, 1, 0, 1], np.int8)]
)
def test_the_forms_of_a_multidiscrete_mask(mask):
    rows = record_episode(
        make_variant(agent_action_space=MultiDiscrete([2, 3]), get_info=lambda *_: {"action_mask": mask})
    )
    assert rows["action_mask"][0, 0].tolist() == [0, 0, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (lambda env: (np.bool_(env.step_count == 2), np.bool_(False)), "terminated"),
        (lambda env: (env.step_count == 2, env.step_count == 2), "terminated"),
        (lambda env: ([True, env.step_count == 2], False), "terminated"),
        (lambda env: ([True, False], env.step_count == 2), "truncated"),
        (lambda env: (np.array([True, False]), [False, env.step_count == 2]), "truncated"),
    ],
)
def test_a_tuple_env_ends_when_every_agent_is_done(flags, expected):
    assert get_ending(record_episode(make_variant(tiny.TupleSpaces, get_flags=flags))) == (2, expected)


@pytest.mark.parametrize("reward", [3, np.float32(3), (1, 2), np.array([[1], [2]]), [ONE, 2 * ONE]], ids=repr)
def test_the_forms_of_a_tuple_env_reward(reward):
    assert (
        record_episode(make_variant(tiny.TupleSpaces, compute_reward=lambda *_: reward))["reward"].tolist()
        == [3] * 4
    )


@pytest.mark.parametrize(
    "info", [{"action_mask": [[1, 0], [0, 1, 1]]}, [{"action_mask": [1, 0]}, {"action_mask": [0, 1, 1]}]]
)
def test_the_masks_of_a_tuple_env(info):
    assert record_episode(make_variant(tiny.TupleSpaces, get_info=lambda _: info))["action_mask"][
        0
    ].tolist() == [
        [1, 0, 0],
        [0, 1, 1],
    ]


FORAGING = "lbforaging:Foraging-5x5-2p-1f-v3"


@pytest.mark.parametrize(
    ("env", "args", "steps"),
    [
        (FORAGING, {}, 50),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 9}, 9),
        ("rware:rware-tiny-2ag-v2", {"max_inactivity_steps": 6}, 6),
    ],
)
def test_time_limits_reported_as_termination_bootstrap(env, args, steps):
    rows = record_episode(env, **args)
    assert get_ending(rows) == (steps, "truncated")
    assert rows["agent_mask"][-1].all()


@pytest.mark.parametrize("step", [3, 50])
def test_the_last_food_ends_foraging_even_at_the_limit(step):
    class FoodRemoved(gymnasium.Wrapper):
        def step(self, actions):
            self.unwrapped.field *= self.unwrapped.current_step + 1 < step
            return self.env.step(actions)

    assert get_ending(
        record_episode(lambda: FoodRemoved(gymnasium.make(FORAGING, disable_env_checker=True)))
    ) == (
        step,
        "terminated",
    )


@pytest.mark.parametrize(
    ("env", "args", "length"),
    [
        ("pettingzoo:sisl/pursuit-v6", {"max_cycles": 5}, 5),
        ("rware:rware-tiny-2ag-v2", {"max_steps": 10, "msg_bits": 1}, 10),
        ("mpe2:mpe/simple_speaker_listener-v4", {}, 25),
        ("lbforaging:Foraging-8x8-2p-2f-coop-v3", {}, 50),
    ],
)
def test_published_envs_train(env, args, length):
    run = train(env, "qmix", env_args=args, **SHORT_RUN_CONFIG, eval_episodes=1)
    assert run.info.status == "finished"
    assert mafqi.evaluate(run.path, episodes=1)["length_mean"] == length


@pytest.mark.parametrize("example", ["my_env", "cue_recall"])
def test_the_examples_follow_the_parallel_api(example, capsys):
    parallel_api_test(open_env_source(f"{EXAMPLES}/{example}.py:make_env", {}).make_env(), num_cycles=30)
    assert "Passed" in capsys.readouterr().out


def test_an_empty_mask_at_the_time_limit_keeps_the_previous_one():
    env = make_variant(get_info=lambda self, agent: {"action_mask": [0, self.step_count < self.length]})
    assert record_episode(env, action=1)["action_mask"][-1].tolist() == [[0, 1], [0, 1]]


def test_an_env_may_mutate_its_arguments():
    def make_env(tasks):
        tasks.remove("fetch")
        return tiny.ConstantReward()

    assert train(make_env, env_args={"tasks": ["fetch"]}, **SHORT_RUN_CONFIG).config.env_args == {
        "tasks": ["fetch"]
    }


@pytest.mark.parametrize("network", ["mlp", "gru"])
def test_the_smallest_sample_holds_a_step(network):
    run = train(
        tiny.ConstantReward,
        network=network,
        steps=200,
        collect_steps=5,
        n_envs=1,
        sample_size=1,
        gradient_steps=1,
    )
    assert run.info.status == "finished"


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"reset": lambda self: None}, "takes no seed"),
        ({"step": lambda self, actions: ({}, {}, False, False, {})}, "must be dicts"),
    ],
)
def test_a_single_agent_convention_is_named(members, message):
    with pytest.raises(mafqi.InputError, match=message):
        record_episode(make_variant(**members))


@pytest.mark.parametrize("keeps_agents", [False, True])
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_flags_and_rewards_under_the_team_key(ending, keeps_agents):
    class TeamKeys(tiny.ConstantReward):
        def step(self, actions):
            observations, rewards, _, _, infos = super().step(actions)
            flags = [{"__all__": not self.agents and name == ending} for name in ("terminated", "truncated")]
            self.agents = self.agents or ["a", "b"] * keeps_agents
            return observations, rewards | {"__all__": 1.0}, *flags, infos

    rows = record_episode(TeamKeys)
    assert get_ending(rows) == (5, ending)
    assert rows["reward"].tolist() == [1] * 5


def test_gym_spaces_are_converted():
    spaces = pytest.importorskip("gym").spaces
    observation_space = spaces.Dict(x=spaces.Box(0, 1, (1,)), y=spaces.MultiDiscrete([2]))
    env = make_variant(
        agent_observation_space=observation_space,
        agent_action_space=spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(1)]),
        get_observation=lambda *_: {"x": ONE / 2, "y": [1]},
    )
    rows = record_episode(env, action=3)
    assert (rows["observations"][0, 0].tolist(), rows["action_mask"].shape[-1]) == ([0.5, 0, 1], 4)


def test_a_dict_env_omits_absent_agents():
    class Leaves(tiny.DictSpaces):
        def step(self, actions):
            observations, rewards, *_ = super().step(actions)
            return {1: observations[1]}, rewards, False, self.step_count == 3, {}

    rows = record_episode(Leaves, action=1)
    assert rows["agent_mask"].tolist() == [[False, True]] * 3
    assert rows["reward"].tolist() == [1, 0.5, 0.5]
    assert get_ending(rows) == (3, "truncated")


@pytest.mark.parametrize(
    ("members", "action", "ending", "success"),
    [
        ({}, 1, (2, "terminated"), 1),
        ({}, 0, (4, "truncated"), 0),
        ({"episode_limit": 2}, 1, (2, "terminated"), 1),
        ({"get_avail_actions": lambda self: [[1, self.step_count < 4, 0]] * 2}, 0, (4, "terminated"), 0),
        (
            {"step": lambda self, actions: (0, True, {"episode_limit": True, "battle_won": 0})},
            0,
            (1, "truncated"),
            0,
        ),
        (
            {"step": lambda self, actions: (None, [1, 1], False, True, {"battle_won": 0})},
            0,
            (1, "truncated"),
            0,
        ),
    ],
)
def test_a_smac_env_bootstraps_only_at_its_time_limit(members, action, ending, success):
    rows = record_episode(make_variant(tiny.SmacStyle, **members), action)
    assert (get_ending(rows), rows["info"]["success"]) == (ending, success)


def test_a_smac_env_gives_masks_a_state_and_one_reward():
    rows = record_episode(tiny.SmacStyle, action=1)
    assert rows["action_mask"][0].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert (rows["state"][0].tolist(), rows["reward"].tolist()) == ([1, 2], [2, 2])


def test_a_gymnasium_env_with_smac_methods():
    env = make_variant(
        tiny.TupleSpaces,
        get_obs=lambda self: (ONE, ONE),
        get_state=lambda self: ONE * self.step_count,
        get_avail_actions=lambda self: [[1, 0], [0, 1, 1]],
    )
    rows = record_episode(lambda: gymnasium.Wrapper(env()))
    assert rows["action_mask"][0].tolist() == [[1, 0, 0], [0, 1, 1]]
    assert rows["state"][:, 0].tolist() == [1, 2, 3, 4]


def test_the_last_infos_are_averaged_over_agents():
    def get_info(self, agent):
        return {"is_success": np.bool_(agent == "a"), "steps": self.step_count, "text": "3", "vector": ONE}

    info = record_episode(make_variant(get_info=get_info))["info"]
    assert info == {"is_success": 0.5, "success": 0.5, "steps": 5}


@pytest.mark.parametrize(
    ("env", "mask_note", "state_note"),
    [
        (tiny.ConstantReward, "none found.", "none found."),
        (tiny.MaskedInInfo, ": found.", "none found."),
        (tiny.MaskedInObservation, ": found.", "none found."),
        (tiny.SmacStyle, ": found.", "2 features"),
        (
            make_variant(get_info=lambda *_: {"action_masks": [1, 0]}),
            "'action_masks' is not used",
            "none found.",
        ),
        (make_variant(action_masks=None, get_state=None), "'action_masks()'", "'get_state()' is not used"),
    ],
)
def test_the_notes_name_what_was_found_and_near_misses(env, mask_note, state_note):
    notes = open_env_source(env, {}).notes
    assert mask_note in notes[0]
    assert state_note in notes[1]
