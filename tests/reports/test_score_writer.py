"""ScoreWriter's directories, and their rows and columns in a report."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from report_support import Page, list_cells, load_scorecard, read_table, write_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mafqi
from mafqi.runs import score_writer
from mafqi.runs.score_writer import ScoreWriter

SHORT_RUN = {"steps": 40, "gradient_steps": 1, "eval_episodes": 2, "eval_every": 40, "quiet": True}


def choose_action_zero(observations):
    return np.zeros(observations.shape[:2], dtype=int)


def write_scores(name, game="decomp-v0", algo="ppo", seed=0, step=200, **options):
    with ScoreWriter(f"runs/{name}", game, algo, seed, episodes=2, **options) as writer:
        writer.add_score(step, choose_action_zero)


def test_scores_reach_the_history_tensorboard_and_the_report():
    game = mafqi.make_game("decomp-v0")
    writer = ScoreWriter("runs/ppo", "decomp-v0", algo="ppo", seed=3, settings={"n_steps": 64})
    first = writer.add_score(0, choose_action_zero)
    writer.add_score(np.int64(500), choose_action_zero)
    writer.add_score(500, game.optimal_actions, lambda s, a: game.q_star(s, a) + 2)  # replaces that row
    writer.close()
    assert asdict(first) == asdict(mafqi.score(game, choose_action_zero, seed=3))
    rows = read_table("progress.csv", "runs/ppo")
    assert [(row["step"], float(row["regret"])) for row in rows] == [("0", first.regret), ("500", 0)]
    events = EventAccumulator("runs/ppo").Reload()
    assert events.Scalars("oracle/normalized_regret")[0].value == pytest.approx(first.normalized_regret)
    assert [(event.step, event.value) for event in events.Scalars("oracle/q_rmse")] == [(500, 2)]
    assert "n_steps=64" in Page(mafqi.report("runs")).text
    [line] = read_table("results.csv")
    expected = {"algo": "ppo", "seed": "3", "status": "finished", "env_steps": "500", "regret": "0.0"}
    assert line.items() >= (expected | {"learner.n_steps": "64"}).items()
    assert line.keys() & asdict(mafqi.Config()).keys() == {"env", "algo", "seed", "steps", "gamma"}


def test_scoring_and_closed_periods_do_not_count_as_training_time(monkeypatch):
    clocks = np.array([100.0, 50.0])
    monkeypatch.setattr(score_writer, "_read_clocks", clocks.copy)

    def choose_slowly(observations):
        clocks[:] += 1000
        return choose_action_zero(observations)

    writer = ScoreWriter("run", "matrix-v0")
    for step in (1, 2, 3):
        clocks += [2, 1]
        writer.add_score(step, choose_slowly)
        if step == 2:
            writer.close()
            clocks += 1000
            writer.reopen()
    assert [(row["seconds"], row["cpu_seconds"]) for row in writer.history] == [(2, 1), (4, 2), (6, 3)]


def test_only_a_closed_writer_with_a_score_counts_as_finished():
    ScoreWriter("runs/a", "matrix-v0", "ppo", 0).add_score(5, choose_action_zero)
    ScoreWriter("runs/b", "matrix-v0", "ppo", 1).close()
    for seed, error in ((2, RuntimeError("out of memory")), (3, KeyboardInterrupt())):
        with pytest.raises(type(error)), ScoreWriter(f"runs/c{seed}", "matrix-v0", "ppo", seed) as writer:
            writer.add_score(5, choose_action_zero)
            raise error
    write_scores("d", "matrix-v0", seed=4)
    [cell] = load_scorecard().cells
    assert [r.status for r in cell.results] == ["unfinished", "failed", "failed", "unfinished", "finished"]
    assert cell.results[2].error == "RuntimeError: out of memory"


def test_labels_show_only_what_differs_within_one_library():
    write_run("vdn", 0.1, learning_rate=0.5, derived={"gamma": 0.9, "batch_size": 8})
    write_run("qmix", 0.1, algo="qmix", learning_rate=0.5, derived={"gamma": 0.9, "batch_size": 8})
    for seed, step in enumerate((200, 204)):  # whole rollouts pass the budget
        write_scores(f"ppo{seed}", seed=seed, step=step, settings={"learning_rate": 1, "f": object()})
    write_scores("other qmix", algo="qmix", settings={"learning_rate": 2})
    for tau in (1, 2):
        write_scores(f"dqn{tau}", algo="dqn", settings={"learning_rate": 3, "tau": np.float32(tau)})
    write_scores("ppo elsewhere", "monotonic-v0", settings={"learning_rate": 4})
    columns = [("vdn", 1), ("qmix", 1), ("qmix (external)", 1), ("dqn tau=1.0", 1), ("dqn tau=2.0", 1)]
    assert list_cells() == [
        *(("decomp-v0", *column) for column in [*columns, ("ppo", 2)]),
        ("monotonic-v0", "ppo", 1),
    ]
    card = load_scorecard()
    assert card.list_differing_defaults() == []
    assert card.list_learner_settings()[-1] == ("monotonic-v0", "ppo", "learning_rate=4")


def test_unequal_budgets_and_discounts_show_in_the_labels():
    write_run("vdn", 0.1, derived={"gamma": 0.9})
    write_scores("a", step=400)
    write_scores("b", env_args={"gamma": 0.5})
    assert sorted(cell[:2] for cell in list_cells()) == [
        ("decomp-v0 gamma=0.5", "ppo steps=200"),
        ("decomp-v0 gamma=0.9", "ppo steps=400"),
        ("decomp-v0 gamma=0.9", "vdn steps=200"),
    ]


@pytest.mark.parametrize(
    ("game_id", "parameters"),
    [
        ("nondecomp-v0", {"n_agents": 3, "coupling": 2, "gamma": 0.5, "max_cycles": 3}),
        ("matrix-v0", {"payoff": [[1, 0], [0, 2]]}),
    ],
)
def test_every_way_to_name_a_game_gives_one_row(game_id, parameters):
    game = mafqi.make_game(game_id, **parameters)
    mafqi.train(game_id, env_args=parameters, run_dir="runs/by id", **SHORT_RUN)
    mafqi.train(game, seed=1, run_dir="runs/by object", **SHORT_RUN)
    write_scores("a", game, step=40)
    write_scores("b", f"mafqi:{game_id}", seed=1, step=40, env_args=parameters)
    [row] = load_scorecard().rows
    assert {column: len(cell.scored) for column, cell in row.cells.items()} == {"vdn": 2, "ppo": 2}
    game.max_cycles = 7
    game.reward_bound = 1000  # no parameter sets this, so the id no longer describes the game
    write_scores("c", game, step=40)
    assert load_scorecard().rows[1].label == f"<{type(game).__name__}>:python"


def test_runs_are_paired_by_instance_from_instance_zero():
    for seed in range(5):
        write_run(f"vdn{seed}", 0.0, seed=seed, env_args={"instance": seed}, derived={"gamma": 0.9})
        write_scores(f"ppo{seed}", mafqi.make_game("decomp-v0", instance=seed), seed=seed)
    assert list_cells() == [("decomp-v0", "vdn", 5), ("decomp-v0", "ppo", 5)]


def test_a_game_in_a_file_shares_the_row_of_its_training_runs():
    Path("mine.py").write_text("import mafqi\ndef make(): return mafqi.make_game('two-step-v0')\n")
    mafqi.train("mine.py:make", run_dir="runs/vdn", **SHORT_RUN)
    write_scores("ppo", "mine.py:make", step=40)
    assert list_cells() == [("mine.py:make", "vdn", 1), ("mine.py:make", "ppo", 1)]


def test_commands_that_need_a_policy_say_what_the_directory_is():
    write_scores("ppo")
    for function in (mafqi.load, mafqi.evaluate, mafqi.resume):
        with pytest.raises(mafqi.InputError, match=r"only the scores of another library's learner \('ppo'\)"):
            function("runs/ppo")


def test_invalid_input_changes_nothing():
    Path("notes").mkdir()
    Path("notes/progress.csv").write_text("mine")
    for options, message in [
        ({"run_dir": "notes"}, "not a new or empty directory"),
        ({"run_dir": "notes/progress.csv"}, "not a new or empty directory"),
        ({"game": "decomp"}, "Did you mean 'decomp-v0'"),
        ({"game": "mpe2:mpe/simple_spread-v4"}, "no known Q"),
        ({"game": mafqi.envs.GameEnv("decomp-v0")}, "env.unwrapped.game"),
        ({"algo": " "}, "algo must be"),
        ({"seed": -1}, "seed must be"),
        ({"episodes": 0}, "episodes must be"),
        ({"settings": [1]}, "settings must be a dict"),
    ]:
        with pytest.raises(mafqi.InputError, match=message):
            ScoreWriter(**{"run_dir": "run", "game": "decomp-v0"} | options)
    assert sorted(map(str, Path().rglob("*"))) == ["notes", "notes/progress.csv"]
    writer = ScoreWriter("run", "matrix-v0")
    writer.add_score(10, choose_action_zero)
    with pytest.raises(mafqi.InputError, match="step must be an integer of at least 10"):
        writer.add_score(9, choose_action_zero)
    with pytest.raises(mafqi.InputError, match="policy must be a function"):
        writer.add_score(11, object())
    writer.close()
    with pytest.raises(mafqi.InputError, match="is closed"):
        writer.add_score(11, choose_action_zero)
    assert [row["step"] for row in read_table("progress.csv", "run")] == ["10"]


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 2}, "Upgrade"), ({"seed": "a"}, "damaged")]
)
def test_an_unreadable_record_is_listed(change, message):
    write_scores("ppo")
    path = Path("runs/ppo/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    mafqi.report("runs")
    [line] = read_table("results.csv")
    assert line["status"] == "unreadable" and message in line["error"]


def test_writing_scores_does_not_import_torch():
    code = "import sys; from mafqi.runs.score_writer import ScoreWriter; w = ScoreWriter('run', 'decomp-v0')"
    code += "; w.add_score(1, w.game.optimal_actions); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
