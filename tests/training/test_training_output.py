"""A run's output: TensorBoard's files, read back with its readers, and the console."""

import io
import shlex
import shutil
import sys
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image
from run_tools import WALK_ENV, make_flags, read_curve, read_events, train_short, train_until
from tensorboard.plugins.hparams import api_pb2, metadata

import mafqi
from mafqi.cli import main
from mafqi.envs.render import list_cells
from mafqi.runs import Run


def read_hparams(directory):
    content = read_events(directory).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    return metadata.parse_session_start_info_plugin_data(content).hparams


def test_tensorboard_has_the_tags_the_layout_and_the_figure(draws_figure):
    history, accumulator = train_short().history(), read_events("run")
    for tag in ("rollout/ep_rew_mean", "train/loss", "time/fps"):
        assert [step for step, _ in read_curve("run", tag)] == list(range(40, 401, 40))
    names = {f"oracle/{name}": name for name in ("regret", "normalized_regret", "q_rmse")}
    for tag, name in (names | {"eval/mean_reward": "return_mean"}).items():
        assert read_curve("run", tag) == [(row["step"], pytest.approx(row[name])) for row in history]
    assert accumulator.PluginTagToContent("custom_scalars")
    (figure,) = accumulator.Images("oracle/values_and_policy")
    assert len(Image.open(io.BytesIO(figure.encoded_image_string)).getcolors(10**6)) > 100


def test_the_one_step_error_is_logged_under_the_users_sigma():
    def sample_rewarded_action(n, rng):
        return game.states[:1].repeat(n, 0), np.zeros((n, 2), int)

    def record_table(session):
        assert not session.learner.buffer.state_dict()["actions"].any()
        tables.append(session.policy.q_total(*list_cells(game)))

    game, tables = mafqi.make_game("two-state-v0"), []
    train_short(env="two-state-v0", data="uniform", sigma=sample_rewarded_action, callback=record_table)
    expected = [abs(1 + game.gamma * before.max() - after[0]) for before, after in pairwise(tables)]
    logged = [value for _, value in read_curve("run", "train/one_step_error")]
    assert logged[1:] == pytest.approx(expected, abs=1e-4)


def test_hparams_have_the_same_keys_and_types_in_every_run():
    train_short("game", algo="qmix", steps=40)
    train_short("finite", "matrix-v0", data="uniform", steps=40)
    train_short("outside", WALK_ENV, workers=0, steps=40)
    kinds = [
        {k: v.WhichOneof("kind") for k, v in read_hparams(run).items()}
        for run in ("game", "finite", "outside")
    ]
    assert kinds[0] == kinds[1] == kinds[2]
    assert (read_hparams("game")["algo"].string_value, read_hparams("game")["n_agents"].number_value) == (
        "qmix",
        2,
    )


def test_points_after_the_last_checkpoint_are_replaced_on_resume():
    def copy_directory(session):
        if session.progress.steps == 360:  # the directory as a kill would leave it
            shutil.copytree("uninterrupted", "killed")

    train_short("uninterrupted", callback=copy_directory)
    assert Run.open("killed").info.steps == 0 < read_curve("killed", "train/loss")[-1][0]
    assert main(["train", "--resume", "killed"]) == 0
    for tag in ("train/loss", "rollout/ep_rew_mean", "oracle/regret"):
        assert read_curve("killed", tag) == read_curve("uninterrupted", tag)


def test_piped_output_is_plain_lines_whose_commands_work(capsys):
    assert main(["train", *make_flags(env="decomp-v0", run_dir="my run")]) == 0
    out, err = capsys.readouterr()
    assert not err and "\r" not in out and "\x1b" not in out
    regret = Run.open("my run").history()[-1]["normalized_regret"]
    assert "step 400 of 400: " in out and f"normalized regret  {regret:.4f}" in out
    evaluate, resume, accumulator = map(shlex.split, out.partition("Next:\n")[2].splitlines())
    assert main(evaluate[evaluate.index("evaluate") :]) == main(resume[resume.index("train") :]) == 0
    assert Run.open("my run").info.steps == 800
    assert accumulator[1:] == ["--logdir", "my run"]


def test_a_terminal_gets_a_bar_with_the_regret(capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    regret = train_short(quiet=False).history()[-1]["normalized_regret"]
    out, err = capsys.readouterr()
    assert "step 400 of" not in out
    assert "100%" in err and f"regret {regret:.4f}" in err.rpartition("\r")[2]


def test_quiet_prints_nothing(capsys):
    assert main(["train", "--quiet", *make_flags(env="decomp-v0")]) == 0
    assert capsys.readouterr() == ("", "")


def read_status(directory):
    content = read_events(directory).PluginTagToContent("hparams").get(metadata.SESSION_END_INFO_TAG)
    return (
        api_pb2.Status.Name(metadata.parse_session_end_info_plugin_data(content).status) if content else None
    )


def test_hparams_report_success_only_for_a_finished_run():
    def raise_error(session):
        raise RuntimeError("callback")

    train_until(80)
    assert read_status("run") is None
    for steps in (400, 480):  # the second pass extends a finished run
        with pytest.raises(RuntimeError, match="callback"):
            mafqi.resume("run", steps=steps, callback=raise_error, quiet=True)
        assert read_status("run") == "STATUS_FAILURE"
        mafqi.resume("run", quiet=True)
        assert read_status("run") == "STATUS_SUCCESS"
