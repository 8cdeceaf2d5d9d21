"""`mafqi study --quick`, and the statistics of its tables."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mafqi.cli import main
from mafqi.studies import closure
from mafqi.studies.table import Table


def run_study(name):
    assert main(["study", name, "--quick", "--out", "out"]) == 0
    assert np.ptp(Image.open(f"out/{name}.png")) > 0
    assert "--quick run" in Path(f"out/{name}.txt").read_text()
    with Path(f"out/{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    text_columns = ("game", "method", "critic")
    table = Table([{k: v if k in text_columns else float(v) for k, v in row.items() if v} for row in rows])
    assert set(table.get_column("seed")) == {100, 101}
    return table


def test_iterations():
    table = run_study("iterations")
    learned, exact = table.select_rows(method="networks"), table.select_rows(game="unstable-v0", k=14)
    assert learned.select_rows(k=4).compute_geomean("q_rmse") < learned.select_rows(k=1).compute_geomean(
        "q_rmse"
    )
    assert (learned.get_column("policy_mean_loss") < learned.get_column("theorem_4_1_bound")).all()
    assert (learned.get_column("policy_max_loss") < learned.get_column("lemma_5_1_bound")).all()
    assert (exact.get_column("q_max_error") > 10 * exact.get_column("lemma_5_2_bound")).all()


def test_samples():
    table = run_study("samples")
    assert table.select_rows(n=2048).compute_geomean("one_step_error") < table.select_rows(
        n=16
    ).compute_geomean("one_step_error")


def test_agents():
    table = run_study("agents")
    assert table.select_rows(n_agents=2).compute_geomean("q_rmse") < table.select_rows(
        n_agents=4
    ).compute_geomean("q_rmse")


def test_width():
    table = run_study("width")
    best = table.select_rows(width=64, n=1024).compute_geomean("q_rmse")
    assert best < min(
        table.select_rows(width=2).compute_geomean("q_rmse"),
        table.select_rows(n=16).compute_geomean("q_rmse"),
    )


def test_discount():
    table = run_study("discount")
    for game, factor in (("unstable-v0", 1.702), ("two-state-v0", 1.25)):
        exact = table.select_rows(game=game, method="exact")
        assert exact.get_column("rate") == pytest.approx(factor * exact.get_column("gamma"), rel=0.02)
    assert set(table.get_column("method")) == {"exact", "uniform", "replay"}


def test_closure():
    table = run_study("closure")
    assert table.select_rows(game="decomp-v0").get_column("distance").max() < 1e-5
    assert table.select_rows(game="independent-v0", critic="additive").get_column("distance").max() < 1e-5
    assert table.select_rows(game="independent-v0", critic="general").get_column("distance").min() > 0.03
    # The reward [[1, 0], [0, 0]] is 1/4 from its projection in every cell.
    assert table.select_rows(game="two-state-v0", critic="zero").compute_geomean("distance") == pytest.approx(
        0.25, rel=0.3
    )


def test_coverage():
    table = run_study("coverage")
    narrow, broad = table.select_rows(epsilon=0), table.select_rows(epsilon=1, method="default")
    plain, default = (narrow.select_rows(method=method) for method in ("plain", "default"))
    assert default.compute_geomean("normalized_regret") < plain.compute_geomean("normalized_regret")
    assert default.get_column("conservatism").min() > 0.1 > broad.get_column("conservatism").max()


def test_exponents_are_fitted_per_seed():
    rows = [
        {"seed": seed, "n": n, "y": (1 + seed) * n**-power}
        for seed, power in enumerate((0.4, 0.6))
        for n in (2, 8)
    ]
    assert Table(rows).fit_exponent("n", "y") == "-0.50 +- 1.27"  # Student's t is 12.7 for two values


def test_workers_write_the_same_table_to_a_new_directory(shell):
    assert main(["study", "closure", "--quick"]) == 0
    assert shell("study", "Closure", "--quick", "--jobs", 2).returncode == 0
    first, second = (Path("studies", name, "closure.csv") for name in ("closure-quick", "closure-quick-2"))
    assert first.read_text() == second.read_text()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["sample"], "Did you mean 'samples'"),
        (["width", "--seeds", "1"], "--seeds"),
        (["width", "--jobs", "0"], "--jobs"),
        (["width", "--out", "."], "already contains"),
        (["width", "--out", "width.csv"], "is a file"),
        (["width", "--out", "width.csv/below"], "Cannot write"),
    ],
)
def test_invalid_input_changes_no_file(args, message, capsys):
    Path("width.csv").write_text("mine")
    assert main(["study", *args]) == 2
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("width.csv", "mine")]


def test_out_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert main(["study", "closure", "--quick", "--out", "~/results"]) == 0
    assert (tmp_path / "home/results/closure.csv").is_file()


def test_an_interrupted_study_leaves_no_directory(monkeypatch):
    def raise_interrupt(*args, **settings):
        raise KeyboardInterrupt

    monkeypatch.setattr(closure, "run_trial", raise_interrupt)
    assert main(["study", "closure", "--quick"]) == 130
    assert not list(Path().iterdir())
