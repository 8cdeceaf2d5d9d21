"""`mafqi diagnose` from end to end."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from PIL import Image

import mafqi
from mafqi.cli import main
from mafqi.diagnosis import core, trials
from mafqi.diagnosis.shares import AdditivityResult, Share
from mafqi.diagnosis.text import format_diagnosis
from mafqi.envs.errors import InputError

ENV = f"{__file__}:Lights"


class Lights(ParallelEnv):
    """Each agent observes a bit, and earns 1 for repeating its own or, if `crossed`, the next agent's.

    Action 2 is masked, and the last of three agents leaves after one step.
    """

    def __init__(self, n=2, crossed=False):
        print("an env may print")
        self.metadata = {"name": "lights"}
        self.possible_agents, self.crossed = [f"lamp {i}" for i in range(n)], crossed

    def observation_space(self, agent):
        return Box(0, 1, (1,))

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.episode_step = self.possible_agents[:], 0
        return self._get_observations(self.agents)

    def _get_observations(self, agents):
        self.bits = dict(zip(agents, self.rng.integers(2, size=len(agents)), strict=True))
        infos = {agent: {"action_mask": np.array([1, 1, 0], np.int8)} for agent in agents}
        return {agent: np.array([bit], np.float32) for agent, bit in self.bits.items()}, infos

    def step(self, actions):
        assert set(actions) == set(self.agents) and 2 not in actions.values()
        acting_agents, self.episode_step = self.agents, self.episode_step + 1
        expected = np.roll([self.bits[agent] for agent in acting_agents], int(self.crossed))
        rewards = {
            agent: float(actions[agent] == bit) for agent, bit in zip(acting_agents, expected, strict=True)
        }
        self.agents = acting_agents[:2] if self.episode_step == 1 else []
        observations, infos = self._get_observations(acting_agents)
        terminated = {agent: agent not in self.agents for agent in acting_agents}
        return observations, rewards, terminated, dict.fromkeys(acting_agents, False), infos


@pytest.fixture
def no_retry(monkeypatch):
    monkeypatch.setattr(AdditivityResult, "needs_more_data", False)


@pytest.fixture
def minimal_budget(monkeypatch, no_retry):
    """For the tests that do not depend on what is learned: two updates per trial run."""

    def make_trial_config(*arguments):
        return replace(trials.make_trial_config(*arguments), steps=40, gradient_steps=1)

    monkeypatch.setattr(core, "make_trial_config", make_trial_config)
    monkeypatch.setattr(trials, "_MAX_RESTARTS", 0)


@pytest.fixture
def short_trials(monkeypatch, no_retry):
    """A fifth or less of the usual updates, which suffices for a table of a few states."""

    def make_trial_config(*arguments):
        return replace(trials.make_trial_config(*arguments), steps=1000, collect_steps=100, gradient_steps=12)

    monkeypatch.setattr(core, "make_trial_config", make_trial_config)


def run_diagnose(capsys, *args):
    assert main(["diagnose", "--json", *map(str, args)]) == 0
    return json.loads(capsys.readouterr().out)


def test_masks_absent_agents_and_prints_leave_one_json_object(capsys, short_trials):
    result = run_diagnose(
        capsys, "--env", ENV, "--env-arg", "n=3", "--steps", 3000, "--plot", "new/lights.png"
    )
    assert (result["reward_additive"], result["recommended"]) == (True, "vdn")
    assert shlex.split(result["command"])[2:] == ["--env", ENV, "--algo", "vdn", "--env-arg", "n=3"]
    assert Image.open("new/lights.png").width > 600


def test_an_agent_that_needs_anothers_observation_gets_none(short_trials):
    result = mafqi.diagnose(Lights, env_args={"crossed": True}, steps=2000)
    assert (result["reward_additive"], result["decomposable"], result["recommended"]) == (
        False,
        False,
        "none",
    )
    text = " ".join(format_diagnosis(result).split())
    assert "Local observations are not enough" in text
    assert "lamp 0 & lamp 1 100%" in text


def test_logged_data_alone_shows_that_vdn_is_suboptimal_in_the_two_step_game(capsys, short_trials):
    game, rng = mafqi.make_game("two-step-v0"), np.random.default_rng(0)
    actions, start = game.sample_actions(4000, rng).reshape(2000, 2, 2), game.start_states(2000, rng)
    observations = np.stack([start, game.transition(start, actions[:, 0], rng)], 1).reshape(4000, 2, 3)
    next_observations, rewards, terminated = game.step(observations, actions := actions.reshape(4000, 2), rng)
    steps = {
        "actions": actions,
        "rewards": rewards,
        "terminated": terminated,
        "truncated": np.zeros(4000, bool),
    }
    np.savez(
        "log.npz", format_version=1, observations=observations, next_observations=next_observations, **steps
    )
    result = run_diagnose(capsys, "--data", "log.npz", "--steps", 1600, "--gamma", 0.99)
    assert (result["reward_additive"], result["transition_additive"]) == (False, True)
    assert result["recommended"] in ("qmix", "hysteretic-qplex")
    values = {trial["name"]: trial["discounted_return"] for trial in result["pilots"]}
    assert [values["vdn"], values[result["recommended"]]] == pytest.approx([0.99 * 7, 0.99 * 8], abs=0.2)

    assert main(["diagnose", "--data", "log.npz", "--env", "decomp-v0"]) == 2
    assert "the env's" in capsys.readouterr().err


def test_a_policy_needs_trust_and_then_supplies_the_env(capsys, minimal_budget):
    mafqi.train(ENV, steps=40, workers=0, eval_episodes=2, run_dir="run", quiet=True)
    assert main(["diagnose", "--policy", "run"]) == 2
    assert "--trust-code" in capsys.readouterr().err
    result = run_diagnose(capsys, "--policy", "run", "--trust-code", "--steps", 1000)
    assert "trained policy" in result["covers"]
    assert result["env"] == ENV


def test_a_game_is_diagnosed_without_its_known_optimum_and_repeatably(short_trials):
    def diagnose_game():
        game = mafqi.make_game("two-state-v0", gamma=0.5)
        game.structure = game.q_star = game.v_star = game.gap = game.optimal_actions = None
        return mafqi.diagnose(game, steps=1000, seed=3)

    result = diagnose_game()
    assert (result["reward_additive"], result["transition_additive"]) == (False, False)
    assert result["pilots"][1]["discounted_return"] == pytest.approx(2, abs=0.05)  # 1 / (1 - gamma)
    assert result == diagnose_game()


@pytest.mark.parametrize(
    ("first_share", "row_counts", "verdict"),
    [((0.0, 0.0, 0.02), [1000, 4000], True), ((0.3, 0.2, 0.4), [1000], False), ((), [1000], None)],
)
def test_only_a_wide_interval_gets_more_data(monkeypatch, first_share, row_counts, verdict):
    measured_counts, additive = [], AdditivityResult([Share("all", 0.0, 0.0, 0.005)])

    def measure_kernel(comparison):
        measured_counts.append(len(comparison.x))
        return additive if len(measured_counts) > 1 else AdditivityResult([Share("all", *first_share)])

    monkeypatch.setattr(core.FitComparison, "measure_kernel", measure_kernel)
    monkeypatch.setattr(core.FitComparison, "measure_reward", lambda _: additive)
    monkeypatch.setattr(core, "_run_trials", lambda *_: (core.Advice("vdn", "vdn", "", []), ""))
    result = mafqi.diagnose(Lights, steps=1000, workers=0)
    assert (result["transition_additive"], measured_counts) == (verdict, row_counts)
    assert ("4,000 new" in result["covers"]) == (len(row_counts) == 2)


def test_one_agent_is_trivially_decomposable(shell):
    process = shell("diagnose", "--env", ENV, "--env-arg", "n=1", "--plot", "one.svg")
    assert process.stdout.startswith("Decomposable: yes")
    assert "--algo vdn" in process.stdout
    assert Path("one.svg").exists()


@pytest.mark.parametrize(
    ("args", "expected_text"),
    [
        ("", "--env"),
        ("--env decomp-v1", "decomp-v0"),
        ("--env decomp-v0 --steps 5", "steps"),
        ("--env decomp-v0 --steps 4000000000", "to 10000000,"),
        ("--env decomp-v0 --workers -1", "workers"),
        ("--env decomp-v0 --gamma 2", "gamma"),
        ("--env decomp-v0 --seed -1", "seed"),
        ("--env decomp-v0 --plot out.txt", ".png"),
        (f"--env decomp-v0 --plot {shlex.quote(__file__)}/out.png", "cannot be written"),
        ("--data log.csv", ".npz"),
        ("--data missing.npz", "missing.npz"),
        ("--data log.npz --env-arg n=2", "--env"),
        ("--data log.npz --policy run", "Give one"),
        ("--policy run --gamma 0.5", "--gamma"),
        ("--policy nowhere", "nowhere"),
    ],
)
def test_an_input_error_is_one_line_and_writes_no_file(capsys, args, expected_text):
    assert main(["diagnose", *shlex.split(args)]) == 2
    out, err = capsys.readouterr()
    assert expected_text in err
    assert (out, err.count("\n"), list(Path().iterdir())) == ("", 1, [])


def test_prints_of_worker_processes_stay_out_of_the_json(capfd, minimal_budget):
    assert main(["diagnose", "--env", ENV, "--steps", "1000", "--workers", "1", "--json"]) == 0
    out, err = capfd.readouterr()
    assert "an env may print" in err
    assert json.loads(out) == mafqi.diagnose(ENV, steps=1000, workers=0)


def test_a_policy_with_a_users_network_needs_trust(capsys, minimal_budget):
    network = f"{Path(__file__).parents[2]}/examples/my_network.py:MyNetwork"
    mafqi.train("two-state-v0", network=network, steps=40, run_dir="run", quiet=True)
    assert main(["diagnose", "--policy", "run"]) == 2
    assert "--trust-code" in capsys.readouterr().err
    result = run_diagnose(capsys, "--policy", "run", "--trust-code", "--steps", 1000)
    assert "trained policy" in result["covers"]


def test_the_plot_expands_the_home_directory_and_replaces_only_its_own_file(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    path = tmp_path / "home/plot.PNG"
    for _ in range(2):
        mafqi.diagnose(Lights, env_args={"n": 1}, plot="~/plot.PNG")
    assert path.read_bytes().startswith(b"\x89PNG")
    path.write_text("the user's file")
    with pytest.raises(InputError, match="did not write it"):
        mafqi.diagnose("an env that is never opened", plot="~/plot.PNG")
    assert path.read_text() == "the user's file"
