"""A log read in chunks: its summary, its buffer, its held-out episodes and its coverage."""

import json

import numpy as np
import pytest
import torch
from learner_tools import make_agents, make_algorithm, make_inputs, make_spec
from pytest import approx

import mafqi
from mafqi.agents.algorithms.conservatism import compute_conservative_penalty, compute_team_penalty
from mafqi.agents.data import dataset as dataset_module
from mafqi.agents.data import log as log_module
from mafqi.agents.data.conversion import convert_to_rollout
from mafqi.agents.data.coverage import measure_coverage
from mafqi.agents.data.dataset import read_dataset, write_dataset
from mafqi.agents.data.log import Log
from mafqi.agents.data.replay import ReplayBuffer, get_row_layout
from mafqi.config.log_defaults import derive_conservatism
from mafqi.evaluation.fitted_q import _compute_utilities


def write_episodes(lengths, has_clock=False, **changes):
    """Two agents observe a unique number for each step. Each reward is 1."""
    steps = np.concatenate([np.arange(length) for length in lengths])
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    observations = np.tile((steps + 1000 * episodes * (not has_clock))[:, None, None], (1, 2, 1))
    arrays = {
        "observations": observations.astype(np.float32),
        "next_observations": observations.astype(np.float32) + 1,
        "actions": np.column_stack([steps % 2, steps % 3]),
        "rewards": np.ones(len(steps)),
        "terminated": np.zeros(len(steps), bool),
        "truncated": np.append(steps[1:] == 0, True),
    }
    write_dataset("log.npz", arrays | changes)
    return "log.npz"


def fill_buffer(log, holds_out):
    spec, capacity = log.infer_spec(), log.transition_count + log.episode_count
    buffer = ReplayBuffer(get_row_layout(spec, False), capacity, 1, 0.9, torch.device("cpu"))
    log.fill_buffer(buffer, spec, True, holds_out)
    return buffer.state_dict()


@pytest.mark.parametrize("chunk_bytes", [1, 100, 170, 10**6])
def test_the_chunk_size_changes_neither_the_summary_nor_the_buffer(chunk_bytes, monkeypatch):
    monkeypatch.setattr(dataset_module, "_CHUNK_BYTES", chunk_bytes)
    log = Log(write_episodes([3, 9, 2, 4]))
    assert (log.transition_count, log.episode_count, log.max_episode_length) == (18, 4, 9)
    assert (log.total_reward, log.min_return, log.max_return, log.is_ordered) == (18, 2, 9, True)
    assert log.infer_spec().action_counts == [2, 3]
    buffer = fill_buffer(log, holds_out=False)
    assert buffer["episode_step"].tolist() == [*range(4), *range(10), *range(3), *range(5)]
    assert buffer["has_next"].tolist() == [step < n for n in (3, 9, 2, 4) for step in range(n + 1)]
    assert (buffer["observations"][:, 0, 0] % 1000).tolist() == buffer["episode_step"].tolist()


def test_an_error_in_a_later_chunk_names_its_position_in_the_file(monkeypatch):
    monkeypatch.setattr(dataset_module, "_CHUNK_BYTES", 100)
    with pytest.raises(mafqi.InputError, match=r"log\.npz: rewards\[7\] is NaN"):
        Log(write_episodes([9], rewards=np.where(np.arange(9) == 7, np.nan, 0)))


def test_a_column_major_array_is_read_by_rows(monkeypatch):
    monkeypatch.setattr(dataset_module, "_CHUNK_BYTES", 100)
    expected = read_dataset(write_episodes([9]))
    path = write_episodes([9], actions=np.asfortranarray(expected["actions"]))
    np.testing.assert_equal(read_dataset(path), expected)


@pytest.mark.parametrize(("lengths", "sample_size"), [([5] * 100, 10**6), ([500], 10**6), ([5] * 100, 200)])
def test_each_transition_is_either_held_out_or_trained_on(lengths, sample_size, monkeypatch):
    monkeypatch.setattr(dataset_module, "_CHUNK_BYTES", 1000)
    monkeypatch.setattr(log_module, "_MAX_SAMPLE_TRANSITIONS", sample_size)
    log = Log(write_episodes(lengths))
    buffer, held_out = fill_buffer(log, holds_out=True), log.held_out["observations"][:, 0, 0].tolist()
    trained = buffer["observations"][buffer["has_next"], 0, 0].tolist()
    assert sorted(trained + held_out) == read_dataset("log.npz")["observations"][:, 0, 0].tolist()
    assert len(log.sample["rewards"]) == approx(min(sample_size, 500), rel=0.1)
    assert len(held_out) == approx(0.1 * len(log.sample["rewards"]), rel=0.5)
    if len(lengths) > 1:
        assert not {x // 1000 for x in trained} & {x // 1000 for x in held_out}


@pytest.mark.parametrize("has_clock", [False, True])
def test_the_statistics_of_the_env_are_read_from_the_log(has_clock):
    statistics = Log(write_episodes([3, 7, 5], has_clock)).compute_statistics()
    assert (statistics.episode_length, statistics.terminates, statistics.reward_density) == (7, False, 1)
    assert statistics.observes_time == has_clock


@pytest.mark.parametrize(("lengths", "terminates"), [([8, 8, 8], False), ([8, 5, 6], True)])
def test_a_time_limit_that_is_logged_as_a_termination_is_no_outcome(lengths, terminates):
    ends = read_dataset(write_episodes(lengths))["truncated"]
    log = Log(write_episodes(lengths, terminated=ends, truncated=0 * ends))
    assert log.compute_statistics().terminates == terminates


@pytest.mark.parametrize("text", ["not json", json.dumps({"names": []}), json.dumps([1]), [1, 2]])
def test_a_damaged_description_of_the_team_is_named(text):
    with pytest.raises(mafqi.InputError, match="mafqi_team does not describe a team"):
        Log(write_episodes([3], mafqi_team=text)).infer_spec()


def test_coverage_is_the_epsilon_of_a_policy_that_uses_all_actions_equally_often():
    rng, epsilons = np.random.default_rng(100), np.array([0, 0.3, 1])
    observations = rng.random((8000, 3, 1), np.float32)
    explores = rng.random((8000, 3)) < epsilons
    actions = np.where(explores, rng.integers(4, size=(8000, 3)), (4 * observations[..., 0]).astype(int))
    arrays = {"observations": observations, "next_observations": observations, "actions": actions}
    log = Log(write_episodes([8000], **arrays))
    coverage = measure_coverage(log.sample, log.infer_spec())
    assert coverage.ratios == approx(epsilons, abs=0.07)
    assert derive_conservatism(coverage) > 0.25


def test_uniform_play_among_the_allowed_actions_needs_no_conservatism():
    rng = np.random.default_rng(100)
    masks = rng.random((2000, 2, 4)) < [1, 0.1, 0.5, 0.9]
    actions = (masks * rng.random(masks.shape)).argmax(2)
    log = Log(write_episodes([2000], actions=actions, masks=masks, next_masks=masks))
    assert derive_conservatism(measure_coverage(log.sample, log.infer_spec())) == 0


def test_the_penalty_is_the_gap_to_the_best_allowed_action():
    spec = Log(write_episodes([3])).infer_spec()  # the agents have 2 and 3 actions
    utilities = torch.tensor([[[5.0, 2.0, 99.0], [1.0, 8.0, 4.0]], [[0.0, 50.0, 0.0], [0.0, 50.0, 0.0]]])
    inputs, actions = make_inputs(spec, torch.zeros(1, 2, 2, 1)), torch.tensor([[[1, 2], [0, 0]]])
    batch = mafqi.Batch(inputs, actions, None, None, None, valid_mask=torch.tensor([[True, False]]))
    assert compute_conservative_penalty(utilities[None], batch) == approx((5 - 2) + (8 - 4))


def test_fitted_q_evaluation_replays_each_episode_for_recurrent_agents():
    log = Log(write_episodes([3, 5, 2], has_clock=True))
    spec = log.infer_spec()
    agents = make_agents(spec, "gru", network_args={"previous_action": True})
    rows = convert_to_rollout(log.sample, spec, with_state=False).rows
    previous_actions = rows.actions.masked_fill(rows.episode_step[..., None] == 0, -1)
    episodes = zip(*(x.split([4, 6, 3], 1) for x in (rows.observations, previous_actions)), strict=True)
    with torch.no_grad():
        expected = [agents(make_inputs(spec, x)._replace(previous_actions=a)) for x, a in episodes]
        torch.testing.assert_close(_compute_utilities(agents, rows), torch.cat(expected, 1))


class ScaledSum(mafqi.VDN):
    def forward(self, q, state):
        return 7 * q.sum(1)


@pytest.mark.parametrize(("algo", "weight"), [("vdn", 1), ("iql", 1), (ScaledSum, 7)])
def test_the_penalty_follows_the_mixers_weight_on_the_utilities(algo, weight):
    spec = make_spec()
    algorithm, inputs = make_algorithm(make_agents(spec), algo), make_inputs(spec, torch.ones(4, 1, 3, 2))
    algorithm.value_normalizer.scale.fill_(30)
    batch = mafqi.Batch(inputs, torch.ones(4, 1, 3).long(), None, None, None, torch.ones(4, 1).bool())
    expected = weight * compute_conservative_penalty(algorithm.agents(inputs), batch)
    torch.testing.assert_close(compute_team_penalty(algorithm, batch), expected)
