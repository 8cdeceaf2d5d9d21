"""Callbacks, the best policy, the behaviour metrics and the closing assessment."""

import math

import numpy as np
import pytest
import tiny_envs as tiny
from run_tools import assert_input_error, read_curve, read_events, read_tensors, train_short, train_until

import mafqi
from mafqi.cli import main
from mafqi.runs import Run
from mafqi.training.assessment import format_assessment


def test_a_callback_sees_each_iteration_and_its_evaluation():
    infos = []
    run = train_short(callback=lambda info: infos.append(info) or 0)  # only False stops a run
    assert [(info.steps, info.total_steps) for info in infos] == [(step, 400) for step in range(40, 401, 40)]
    assert [info.evaluation for info in infos if info.evaluation] == run.history()
    for tag, values in {
        "train/q_mean": [info.metrics["q_mean"] for info in infos],
        "rollout/ep_rew_mean": [info.episode_return for info in infos],
    }.items():
        assert [value for _, value in read_curve("run", tag)] == pytest.approx(values)
    assert infos[0].run_dir == run.path and infos[0].progress.steps == 400  # the session's own attribute


@pytest.mark.parametrize("result", [False, np.False_])
def test_returning_false_stops_the_run_and_a_resume_completes_it(result, capsys):
    run = train_short(callback=lambda info: result if info.steps == 120 else None, quiet=False)
    assert (run.info.status, run.info.steps, run.history()[-1]["step"]) == ("stopped", 120, 120)
    assert "Stopped after 120 steps" in capsys.readouterr().out
    assert mafqi.resume(run, quiet=True).info.status == "finished"
    assert read_tensors("run") == read_tensors(train_short("uninterrupted"))


class CollapsingBit(tiny.CopyBit):
    length = 4


def corrupt_at_the_end(info):
    """Swap the two actions' utilities before the last iteration."""
    if info.steps == info.total_steps - 40:
        for parameter in info.policy.agents.networks[0].layers[-1].parameters():
            parameter.data.copy_(parameter.data.flip(0))


def test_the_best_policy_outlives_a_collapse(capsys):
    settings = {"workers": 0, "eval_every": 80, "eval_episodes": 20, "learning_rate": 0.03, "gamma": 0.0}
    run = train_short(env=CollapsingBit, callback=corrupt_at_the_end, quiet=False, **settings)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("The policy")]
    assert "no better than random" in line and "fell well below its best" in line and "--which best" in line
    assert run.info.best_step == 320 and read_curve("run", "eval/random_return")[0][1] == pytest.approx(
        2, abs=0.5
    )
    assert sum(tiny.play_episode(CollapsingBit(), mafqi.load(run, which="best"))) == 4
    assert sum(tiny.play_episode(CollapsingBit(), mafqi.load(run))) == 0
    assert main(["evaluate", "run", "--which", "best", "--trust-code", "--episodes", "2"]) == 0
    assert "after 320 steps" in capsys.readouterr().out


def test_a_game_keeps_the_policy_with_the_least_regret_across_a_resume(capsys):
    train_until(40, eval_every=80)
    assert "no best policy" in assert_input_error(capsys, "evaluate", "run", "--which", "best")
    with pytest.raises(mafqi.InputError, match="best"):
        mafqi.load("run", which="bets")
    run, uninterrupted = mafqi.resume("run", quiet=True), train_short("uninterrupted", eval_every=80)
    assert run.info.best_step == min(reversed(run.history()), key=lambda row: row["regret"])["step"]
    assert read_tensors(run, "best") == read_tensors(uninterrupted, "best")


class UnequalRewards(tiny.MaskedInInfo):
    """a earns 1 per step and b 3. Only action 1 is allowed. Every other episode is truncated."""

    episode_count = 0

    def reset(self, seed=None, options=None):
        self.episode_count += 1
        self.terminates = self.episode_count % 2 == 0
        return super().reset(seed)

    def get_info(self, agent):
        return {"action_mask": [0, 1, agent == "b"]}

    def compute_reward(self, agent, action):
        return 1 if agent == "a" else 3


def test_each_agents_return_and_actions_are_logged():
    train_short(env=UnequalRewards, workers=0, steps=160, log_every=160, exploration_final_eps=1)
    expected = {"agent_return/a": 2, "agent_return/b": 6, "rollout/truncated_fraction": 0.5}
    expected |= {"action_entropy/a": 0, "action_entropy/b": math.log(2)}
    assert {tag: read_curve("run", tag)[0][1] for tag in expected} == pytest.approx(expected, abs=0.02)
    (event,) = read_events("run").Histograms("actions/a")
    assert event.histogram_value.bucket == [0, 160, 0]


def make_rows(returns, ci95):
    return [{"return_mean": value, "return_ci95": ci95, "random_return": 0} for value in returns]


def make_game_rows(regrets):
    return [{"regret": 4 * value, "regret_ci95": 0.1, "normalized_regret": value} for value in regrets]


@pytest.mark.parametrize(
    ("rows", "is_random", "has_fallen"),
    [
        (make_rows([0, 5, 10], 1), False, False),
        (make_rows([0, 10, 9], 0.1), False, False),  # a small drop
        (make_rows([0, 10, 6], 4), False, False),  # a drop within the noise
        (make_rows([0, 10, 6], 1), False, True),
        (make_rows([0, 0.2, 0.5], 1), True, False),
        (make_rows([-1, -5, -9], 1), True, False),  # the best is of no use either
        (make_rows([0, 0, 0], math.nan), True, False),
        (make_game_rows([0.9, 0.1, 0.05]), False, False),
        (make_game_rows([0.9, 0.1, 0.6]), False, True),
        (make_game_rows([1.2, 1.1, 0.99]), True, False),
        (make_game_rows([0.0]), False, False),
        ([{"td_error": 1}], False, False),
    ],
)
def test_the_assessment_names_only_real_problems(rows, is_random, has_fallen, tmp_path):
    run = Run(tmp_path, mafqi.Config(), mafqi.runs.directory.Info({}, {}, []))
    run.write_history([{"step": step, **row} for step, row in enumerate(rows)])
    line = format_assessment(run) or ""
    assert ("no better than random" in line, "below its best" in line) == (is_random, has_fallen)


def test_an_endless_env_is_evaluated_over_equally_long_episodes():
    env = tiny.make_variant(length=10**9, compute_reward=lambda self, agent, action: -1)
    settings = {"steps": 6000, "collect_steps": 2000, "gradient_steps": 1, "eval_every": 2000}
    history = tiny.train(env, eval_episodes=1, **settings).history()
    assert {(row["return_mean"], row["random_return"]) for row in history} == {(-240, -240)}


def test_a_recurrent_network_needs_replay():
    with pytest.raises(mafqi.InputError, match="needs its episodes from their start"):
        train_short(algo="pqn", network="gru")
