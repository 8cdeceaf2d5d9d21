"""Which runs share a cell, and what the labels say about the differences."""

from dataclasses import asdict

import pytest
from report_support import Page, list_cells, load_scorecard, write_run

import mafqi
from mafqi.config.settings import RUNTIME_FIELDS


def test_only_seeds_share_a_cell():
    write_run("a", 0.1, seed=0, derived={"collect_steps": 20})
    write_run("b", 0.2, seed=1, collect_steps=20, checkpoint_seconds=1)
    write_run("b duplicate", 0.2, seed=1, derived={"collect_steps": 20})
    write_run("c", 0.3, seed=2, derived={"collect_steps": 20}, steps=1000)
    write_run("d", 0.4, seed=3, derived={"collect_steps": 20}, env_args={"instance": 7})
    write_run(
        "e", 0.5, seed=0, derived={"collect_steps": 20}, algo="m.py:Mine", info={"fingerprint": {"algo": "1"}}
    )
    write_run(
        "f", 0.6, seed=1, derived={"collect_steps": 20}, algo="m.py:Mine", info={"fingerprint": {"algo": "2"}}
    )
    card = load_scorecard()
    cells = [(row.label, name, cell.scores.tolist()) for row in card.rows for name, cell in row.cells.items()]
    assert cells[:2] == [("decomp-v0", "vdn steps=200", [0.1, 0.2]), ("decomp-v0", "vdn steps=1000", [0.3])]
    assert sorted(scores for _, name, scores in cells if name.startswith("Mine @")) == [[0.5], [0.6]]
    assert cells[-1] == ("decomp-v0 instance=7", "vdn steps=200", [0.4])
    assert [row.label for row in card.common_rows] == ["decomp-v0"]


def list_numeric_settings():
    names = []
    for name in asdict(mafqi.Config()).keys() - {"seed", "steps", *RUNTIME_FIELDS}:
        for values in ((1, 2), (0.25, 0.5)):
            try:
                names.append((name, [getattr(mafqi.Config(**{name: v}), name) for v in values]))
                break
            except mafqi.InputError:
                continue
    return sorted(names)


@pytest.mark.parametrize(("name", "values"), list_numeric_settings())
def test_every_given_setting_shows_between_algorithms(name, values):
    write_run("a", 0.1, algo="vdn", derived={name: values[0]})
    write_run("b", 0.1, algo="qmix", **{name: values[1]})
    for (row, column, _), value in zip(list_cells(), values, strict=True):
        assert f" {name}={value}" in row + column


def test_a_setting_that_differs_only_between_envs_shows_in_the_rows():
    write_run("a", 0.1, "decomp-v0", learning_rate=0.1)
    write_run("b", 0.1, "decomp-v0", derived={"learning_rate": 0.1}, seed=1)
    write_run("c", 0.1, "monotonic-v0", learning_rate=0.2)
    assert list_cells() == [
        ("decomp-v0 learning_rate=0.1", "vdn", 2),
        ("monotonic-v0 learning_rate=0.2", "vdn", 1),
    ]


def test_a_changed_default_splits_the_cell_and_shows_in_the_label():
    write_run("old", 0.1, derived={"learning_rate": 0.1, "batch_size": 8})
    write_run(
        "new",
        0.1,
        derived={"learning_rate": 0.2, "batch_size": 16},
        seed=1,
        info={"versions": {"mafqi": "2.0"}},
    )
    columns = [column for _, column, _ in list_cells()]
    assert columns == ["vdn batch_size=8 learning_rate=0.1", "vdn batch_size=16 learning_rate=0.2"]
    assert "different versions of mafqi: 2.0 (1 run), 1.0 (1 run)." in " ".join(
        Page(mafqi.report("runs")).text.split()
    )


@pytest.mark.parametrize(("second_version", "run_counts"), [("1.0", [2]), ("2.0", [1, 1])])
def test_defaults_measured_on_each_seeds_instance_do_not_split_a_cell(second_version, run_counts):
    for seed, version in enumerate(["1.0", second_version]):
        options = {"derived": {"eval_episodes": 10 + seed}, "info": {"versions": {"mafqi": version}}}
        write_run(str(seed), 1, "env.py:make", seed=seed, env_args={"instance": seed}, **options)
    assert [count for *_, count in list_cells()] == run_counts


def test_each_algorithms_own_defaults_are_listed_outside_the_labels():
    write_run("a", 0.1, algo="vdn", derived={"learning_rate": 0.1})
    write_run("b", 0.1, algo="qmix", derived={"learning_rate": 0.2})
    expected = [("decomp-v0", "vdn", "learning_rate=0.1"), ("decomp-v0", "qmix", "learning_rate=0.2")]
    assert load_scorecard().list_differing_defaults() == expected


def test_arguments_of_different_types_or_groups_get_different_labels():
    values = [1, "1", 1.0, True, "true", None, "None", (1, 2), [1, 2], "(1, 2)", {1: 3}, {"1": 3}]
    values += [[0] * 100, [0] * 101]
    for index, value in enumerate(values):
        for group in ("algo_args", "network_args", "env_args"):
            write_run(f"{group}{index}", 0.1, "env.py:make", **{group: {"size": value}})
    assert [count for *_, count in list_cells()] == [1] * 3 * len(values)


def test_the_user_sets_labels_and_order():
    for env in ("decomp-v0", "monotonic-v0"):
        for algo in ("vdn", "qmix", "m.py:Mine"):
            write_run(env + algo[0], 0.1, env, algo=algo)
    card = load_scorecard(
        names={"Mine": "Ours", "monotonic-v0": "Hard"}, order=["Ours", "qmix", "monotonic-v0"]
    )
    assert (card.columns, [row.label for row in card.rows]) == (
        ["Ours", "qmix", "vdn"],
        ["Hard", "decomp-v0"],
    )
    assert [card.rows[0].is_unrepresentable(column) for column in card.columns] == [False, False, True]
    for options, message in [
        ({"labels": {"qmx": "Q"}}, "Did you mean 'qmix'"),
        ({"order": ["vnd"]}, "Unknown row or column"),
        ({"labels": {"qmix": "vdn"}}, "same name"),
    ]:
        with pytest.raises(mafqi.InputError, match=message):
            mafqi.report("runs", **options)


def test_returns_of_different_envs_are_rescaled():
    for env, unit in (("a:make", 1), ("b:make", 1000)):
        for algo, score in (("iql", -4), ("vdn", -3), ("qmix", 0)):
            for seed in range(3):
                write_run(f"{env[0]}{algo}{seed}", score * unit, env, algo=algo, seed=seed)
    card = load_scorecard()
    assert {name: e.value for name, e in card.overall.items()} == {"iql": 0, "vdn": 0.25, "qmix": 1}
    assert [pair[:2] for pair in card.improvements] == [("vdn", "iql"), ("qmix", "iql"), ("qmix", "vdn")]


def test_a_games_omitted_parameter_equals_its_default():
    for seed, env_args in enumerate([{}, {"n_agents": 3}, {"coupling": 1}, {"coupling": 1.05}]):
        write_run(str(seed), 0.1, "nondecomp-v0", seed=seed, env_args=env_args)
    assert list_cells() == [
        ("nondecomp-v0 coupling=1 n_agents=3", "vdn", 3),
        ("nondecomp-v0 coupling=1.05 n_agents=3", "vdn", 1),
    ]
