"""The files of reports over runs with chosen scores."""

import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from report_support import Page, load_scorecard, read_table, write_run

import mafqi
from mafqi.reports.figures import draw_figures
from mafqi.reports.metrics import get_metric
from mafqi.reports.results import load_results
from mafqi.runs import Run

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_the_files_hold_the_scores_and_the_failures():
    for seed, score in enumerate([0.02, 0.2, 0.6, 0.7, 0.15]):
        shared = {"env": "monotonic-v0", "seed": seed, "env_args": {"instance": seed}}
        write_run(f"v{seed}", score, info={"status": "diverged" if seed == 3 else "finished"}, **shared)
        info = {0: {"status": "failed", "error": "ZeroDivisionError"}, 1: {"status": "running"}}.get(seed)
        write_run(f"q{seed}", seed / 100, algo="qmix", info=info, **shared)
    write_run("corrupt", 0.5)
    Path("runs/corrupt/run.json").write_text("{")
    arguments = ["report", "runs", "--label", "qmix", "QMIX", "--order", "vdn", "QMIX"]
    code = f"import sys, mafqi.cli; sys.exit(mafqi.cli.main({arguments}) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

    vdn, qmix = read_table("summary.csv")
    assert (float(vdn["median"]), float(vdn["iqm"])) == pytest.approx((0.2, (0.15 + 0.2 + 0.6) / 3))
    assert (vdn["seeds"], vdn["diverged"], vdn["solved_fraction"], vdn["iqm_low"]) == ("5", "1", "0.2", "0")
    assert (qmix["median"], qmix["seeds"], qmix["failed"], qmix["unfinished"]) == ("0.03", "3", "1", "1")
    assert qmix["iqm_low"] == qmix["iqm_high"] == ""
    lines = {line["run"]: (line["status"], line["normalized_regret"]) for line in read_table("results.csv")}
    assert len(lines) == 11 and lines["v3"] == ("diverged", "0.7") and lines["q0"] == ("failed", "")
    row = "| monotonic-v0 | no | no | monotone | 0.200 † (1 diverged) | 0.030 (1 failed, 1 unfinished) |"
    assert row in Path("runs/scorecard.md").read_text(encoding="utf-8")
    page = Page(Path("runs/report.html"))
    for text in (
        "3 to 5 seeds (0 to 4), each on its own instance",
        "ZeroDivisionError",
        "unreadable",
        "1 solved",
    ):
        assert text in page.text
    assert "Too few seeds" in page.text and "0.020, 0.030, 0.040" in page.text and "1.000" not in page.text
    assert "different versions" not in page.text
    assert all(link.startswith(("data:", "#")) for link in page.links)
    for name in ("scorecard", "curves", "curves-time", "iqm"):
        assert Path(f"runs/figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert Path(f"runs/figures/{name}.png").read_bytes().startswith(b"\x89PNG")


def test_any_logged_metric_can_be_the_score():
    for algo, value in (("vdn", 0.25), ("qmix", 0.75)):
        for seed in range(5):
            metrics = {"q_rmse": value, "success_rate": value, "info/dead": value}
            write_run(f"{algo}{seed}", 1, "env.py:make", algo=algo, seed=seed, metrics=metrics)
    page = Page(mafqi.report("runs", metric="q_rmse"))
    assert [(c["metric"], c["median"]) for c in read_table("summary.csv")] == [
        ("q_rmse", "0.25"),
        ("q_rmse", "0.75"),
    ]
    assert "vdnqmix1.000 [0.478, 1.000]" in page.text  # 0.478 = 0.025 ** (1 / 5)
    assert "success_rateinfo/dead" in page.text and "qmix0.7500.750" in page.text
    assert {(line["success_rate"], line["info/dead"]) for line in read_table("results.csv")} == {
        ("0.25",) * 2,
        ("0.75",) * 2,
    }

    for metric, best in ((get_metric("success_rate"), "qmix"), (get_metric("info/dead", "min"), "vdn")):
        assert load_scorecard(metric=metric).improvements[0][0] == best
    with pytest.raises(mafqi.InputError, match="Did you mean 'q_rmse'"):
        mafqi.report("runs", metric="rmse")


def test_names_stay_text():
    markup = "<script>\"a'|$\\frac{$</script>"
    write_run("=SUM(1)", -3.0, "=cmd.py:make", env_args={"map": markup})
    failure = {"status": "failed", "error": f"@{markup}"}
    write_run("<i>x", 0, "=cmd.py:make", info=failure, env_args={"map": markup}, seed=1)
    page = Page(mafqi.report("runs", labels={"vdn": "[a]_1 & λ=5% #~^--"}))
    assert not page.tags & {"script", "i"} and f"=cmd.py:make map={markup}" in page.text
    failed, finished = read_table("results.csv")
    assert (finished["run"], finished["env"], finished["return_mean"]) == (
        "'=SUM(1)",
        "'=cmd.py:make",
        "-3.0",
    )
    assert failed["error"] == f"'@{markup}"
    markdown, latex = (
        Path("runs", name).read_text(encoding="utf-8") for name in ("scorecard.md", "table.tex")
    )
    assert "<script" not in markdown and "'\\|" in markdown
    assert r"{[}a]\_1 \&\\$\lambda$=5\% \#\textasciitilde{}\textasciicircum{}-{}-" in latex
    assert r"\textbar{}\$\textbackslash{}frac\{\$\textless{}" in latex and "$-$3.000" in latex


def test_figures_keep_long_names_whole_and_vary_the_line_style():
    name = "AnExtraordinarilyLongMixerClassName"
    for algo in ("vdn", "qmix", f"m.py:{name}"):
        write_run(algo[0], 0.1, algo=algo)
    figures = dict(draw_figures(load_scorecard()))
    assert name in [text.get_text() for text in figures["scorecard"].axes[0].texts]
    lines = figures["curves-time"].axes[0].lines
    assert [line.get_xdata().tolist() for line in lines] == [[1, 2]] * 3
    assert len({line.get_color() for line in lines}) == 3 and {line.get_linestyle() for line in lines} == {
        "-",
        "--",
    }


def test_a_report_replaces_and_deletes_only_its_own_files(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_run("a", 0.1)
    Path("paper/figures").mkdir(parents=True)
    for name in ("summary.csv", "figures/return-iqm.png"):
        Path("paper", name).write_text("the user's")
    before = read_files("paper")
    with pytest.raises(mafqi.InputError, match=r"summary\.csv exists"):
        mafqi.report("~/runs", out="~/paper")
    assert read_files("paper") == before

    Path("paper/summary.csv").unlink()
    mafqi.report("runs", out="paper")
    Path("paper/figures/curves.pdf").write_text("edited")
    shutil.rmtree("runs")
    write_run("b", 0.5, info={"status": "interrupted"})
    assert "1 unfinished" in Page(mafqi.report("runs/b", out="paper")).text
    remaining = {path.name for path in Path("paper/figures").glob("[!.]*")}
    assert remaining == {"return-iqm.png", "curves.pdf", "scorecard.png", "scorecard.pdf"}
    assert not Path("runs/b/report.html").exists()


@pytest.mark.parametrize("user_file", [None, "summary.csv", "figures/iqm.png", "figures/scorecard.png"])
def test_a_report_from_before_the_manifest_is_recognized(user_file):
    zipfile.ZipFile(FIXTURES / "format-1-sweeps.zip").extractall()
    if user_file:
        Path("report", user_file).write_bytes(Path("report/figures/curves.png").read_bytes()[:-20])
        before = read_files("report")
        with pytest.raises(mafqi.InputError, match="did not write"):
            mafqi.report("sweep-instances", out="report")
        assert read_files("report") == before
    else:
        assert "Too few seeds" in Page(mafqi.report("sweep-instances", out="report")).text


def test_a_directory_without_runs_is_rejected():
    Path("empty").mkdir()
    for directory, message in (("empty", "no runs"), ("missing", "no directory")):
        with pytest.raises(mafqi.InputError, match=message):
            mafqi.report(directory)
    assert not any(Path("empty").iterdir())


def test_a_run_without_an_env_is_skipped():
    write_run("log", 0.1, "env.py:make", data="log.npz")
    run = Run.open("runs/log")
    replace(run, config=replace(run.config, env="")).write_config()
    with pytest.raises(mafqi.InputError, match="a log with no env"):
        mafqi.report("runs")
    write_run("game", 0.1)
    assert [result.status for result in load_results(Path("runs"))] == ["finished", "skipped"]
    assert len(load_scorecard().cells) == 1
