"""What evaluate reports, draws and logs."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
from PIL import Image, ImageSequence
from tiny_envs import EXAMPLES, SHORT_RUN_CONFIG, make_variant, train

import mafqi
from mafqi.cli import main


def read_frames(path):
    with Image.open(path) as gif:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]


def test_short_episodes_are_not_oversampled():
    env_indices = count()
    env = make_variant(__init__=lambda self: setattr(self, "length", (1, 9)[next(env_indices) % 2]))
    result = mafqi.evaluate(train(env, **SHORT_RUN_CONFIG).path, episodes=10, env=env)
    assert (result["return_mean"], result["random_return"], result["episodes"]) == (5, 5, 10)


def test_a_gif_shows_every_step_of_an_env_that_reuses_its_canvas():
    canvas = np.zeros((4, 4, 3), np.uint8)
    env = make_variant(tiny.DynamicAgents, render=lambda self: canvas.fill(40 * self.step_count) or canvas)
    mafqi.evaluate(train(env, **SHORT_RUN_CONFIG).path, episodes=1, gif="new/a.gif", env=env)
    assert [frame[0, 0, 0] for frame in read_frames("new/a.gif")] == [0, 40, 80, 120, 160, 200]


def test_a_gif_of_a_tuple_env_whose_render_takes_the_mode():
    def render(self, mode="human"):
        return np.full((4, 4, 3), self.step_count, np.uint8) if mode == "rgb_array" else None

    env = make_variant(tiny.TupleSpaces, render=render)
    mafqi.evaluate(train(env, **SHORT_RUN_CONFIG).path, episodes=1, gif="a.gif", env=env)
    assert [frame[0, 0, 0] for frame in read_frames("a.gif")] == [0, 1, 2, 3, 4]


def test_a_gif_of_a_registered_env():
    run = train("mpe2:mpe/simple_spread-v4", env_args={"max_cycles": 2}, **SHORT_RUN_CONFIG)
    mafqi.evaluate(run.path, episodes=1, gif="a.gif")
    assert read_frames("a.gif")[0].std() > 0


@pytest.mark.parametrize(("game", "network"), [("decomp-v0", "mlp"), ("two-step-v0", "gru")])
def test_every_output_of_a_game(game, network):
    run = train(game, network=network, env_args={"max_cycles": 3}, gamma=None, **SHORT_RUN_CONFIG)
    result = mafqi.evaluate(run.path, episodes=4, gif="a.gif", plot="a.PNG", save_data="a.npz")
    assert result == mafqi.evaluate(run.path, episodes=4)
    assert len(read_frames("a.gif")) > 1
    assert read_frames("a.PNG")[0].std() > 0
    with np.load("a.npz") as file:
        assert (file["terminated"] | file["truncated"]).sum() == 4


def test_the_command_line(shell):
    run = train(f"{EXAMPLES}/my_env.py:make_env", **SHORT_RUN_CONFIG)
    process = shell("evaluate", run.path, "--trust-code", "--json", "--gif", "a.gif", "--save-data", "a.npz")
    with np.load("a.npz") as file:
        assert json.loads(process.stdout)["return_mean"] == pytest.approx(file["rewards"].sum() / 100)
    assert read_frames("a.gif")[0].shape == (32, 7 * 32, 3)


def test_rejected_outputs_create_no_files():
    run = train(tiny.ConstantReward, **SHORT_RUN_CONFIG)
    Path("kept.npz").write_text("kept")
    failing_env = make_variant(render=lambda _: 1 / 0)
    for options, message in [
        ({"plot": "a.png"}, "only a game knows"),
        ({"gif": "a.mp4"}, r"must end in \.gif"),
        ({"gif": "a.gif", "save_data": "a.npz"}, "render_mode"),
        ({"gif": "a.gif", "env": failing_env}, r"render\(\) failed \(ZeroDivisionError"),
        ({"gif": "new/a.gif", "save_data": "kept.npz"}, "never overwritten"),
        ({"save_data": "kept.npz/a.npz"}, "Cannot write"),
        ({"epsilon": 0.5}, "--save-data"),
        ({"episodes": 0}, "episodes"),
    ]:
        with pytest.raises(mafqi.InputError, match=message):
            mafqi.evaluate(run.path, trust_code=True, **options)
    assert sorted(path.name for path in Path().iterdir()) == ["kept.npz", "runs"]
    assert Path("kept.npz").read_text() == "kept"


def test_evaluation_names_the_env_that_it_played_and_keeps_the_mixer():
    path = train("decomp-v0", **SHORT_RUN_CONFIG).path
    assert mafqi.evaluate(path, episodes=2, env="independent-v0")["env"] == "independent-v0"
    with pytest.raises(mafqi.InputError, match="trained with vdn"):
        mafqi.evaluate(path, algo="iql")


@pytest.mark.parametrize(("option", "name"), [("plot", "a.png"), ("gif", "a.gif")])
def test_a_figure_replaces_an_earlier_one_but_never_a_users_file(option, name):
    run = train("two-step-v0", gamma=None, **SHORT_RUN_CONFIG)
    for _ in range(2):
        mafqi.evaluate(run.path, episodes=2, **{option: name})
    for path in (Path(name), Path(f"other-{name}")):
        path.write_text("the user's")
        with pytest.raises(mafqi.InputError, match="mafqi did not write it"):
            mafqi.evaluate(run.path, episodes=2, **{option: path})
        assert path.read_text() == "the user's"


def test_env_args_change_the_evaluated_env(capsys):
    run = train("decomp-v0", env_args={"n_agents": 2, "max_cycles": 3}, **SHORT_RUN_CONFIG)
    flags = ["evaluate", str(run.path), "--episodes", "2", "--save-data", "a.npz", "--env-arg"]
    assert main([*flags, "n_agents=3"]) == 2
    assert "was trained with" in capsys.readouterr().err
    assert main([*flags, "max_cycles=5"]) == 0
    with np.load("a.npz") as file:
        assert file["actions"].shape == (10, 2)


def test_successes_and_infos_are_averaged_over_the_last_steps():
    class Reporting(tiny.ConstantReward):
        length, episode_count = 2, 0

        def reset(self, seed=None, options=None):
            self.episode_count = self.episode_count + 1 if seed is None else 0
            return super().reset(seed)

        def get_info(self, agent):
            success = {"is_success": True} if self.episode_count % 4 == 1 else {}
            return {"score": self.step_count * {"a": 1, "b": 3}[agent], "label": "text"} | success

    run = train(Reporting, **SHORT_RUN_CONFIG | {"n_envs": 1})
    assert (run.history()[-1]["success_rate"], run.history()[-1]["info/score"]) == (0.25, 4)
    result = mafqi.evaluate(run.path, episodes=8, env=Reporting)
    # An info's mean is over the episodes that report it.
    assert (result["success_rate"], result["info"]) == (0.25, {"is_success": 1, "score": 4})


def test_an_env_without_infos_has_no_success_rate():
    result = mafqi.evaluate(train(tiny.CopyBit, **SHORT_RUN_CONFIG).path, episodes=2, trust_code=True)
    assert "success_rate" not in result and result["info"] == {}


def test_a_long_episode_gives_its_whole_return_and_a_cut_is_reported(capsys):
    env = make_variant(length=12_000)
    run = train(env, eval_episodes=1, **SHORT_RUN_CONFIG)
    assert run.history()[-1]["cut_episodes"] == 1 and "returns are partial" in capsys.readouterr().err
    result = mafqi.evaluate(run.path, episodes=1, env=env)
    assert result["return_mean"] == 12_000 and "cut_episodes" not in result and not capsys.readouterr().err


def test_evaluate_reports_episodes_that_reach_the_limit(capsys):
    env = make_variant(length=10**9)
    run = train(env, episode_limit=7, **SHORT_RUN_CONFIG)
    capsys.readouterr()
    result = mafqi.evaluate(run.path, episodes=2, env=env)
    assert (result["return_mean"], result["cut_episodes"]) == (7, 2)
    assert "2 of 2 episodes were cut" in capsys.readouterr().err


def test_an_endless_env_spends_most_of_its_steps_on_training():
    step_counter = count()
    env = make_variant(length=10**9, get_agents=lambda self: next(step_counter) * [] or ["a", "b"])
    mafqi.train(env, steps=20_000, collect_steps=2000, gradient_steps=1, workers=0, quiet=True)
    assert next(step_counter) < 1.3 * 20_000
