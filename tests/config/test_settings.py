"""Flags and config files as people write them, and one line for each error."""

import contextlib
import math
import random
import tomllib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from run_tools import WALK_ENV, assert_input_error, make_flags, train_short

import mafqi
from mafqi import Config
from mafqi.cli import main
from mafqi.config.parsing import parse_arguments
from mafqi.config.settings import REFERENCE_FIELDS, RESUMABLE_FIELDS, RUNTIME_FIELDS
from mafqi.runs import Run
from mafqi.runs.migration import read_config

CONFIG_TEXT = 'env = "decomp-v0"\nalgo = "qmix"\nseed = 5\nsteps = 1e6\n\n[env_args]\nn_agents = 2\n'


@pytest.mark.parametrize(
    "text",
    [
        CONFIG_TEXT,
        "\ufeff" + CONFIG_TEXT.replace("\n", "\r\n"),
        CONFIG_TEXT.replace("1e6", "1_000_000"),
        CONFIG_TEXT.replace("1e6", '"1e6"')
        .replace("qmix", "QMIX")
        .replace("seed", "Seed")
        .replace("_args", "-args"),
    ],
)
def test_a_config_file_reads_the_same_however_it_was_saved(text):
    Path("c.toml").write_bytes(text.encode())
    expected = Config(env="decomp-v0", algo="qmix", seed=5, steps=10**6, env_args={"n_agents": 2})
    assert Config.of(read_config("c.toml")) == expected


def test_flags_override_the_file_even_with_default_values():
    Path("c.toml").write_text(f"double_q = true\n{CONFIG_TEXT}state_dim = 1\n")
    given = make_flags(steps="4_0", seed=0, share="false", env_arg="n_agents=4", run_dir="run")
    assert main(["train", "--config", "c.toml", "--no-double-q", *given]) == 0
    config = Run.open("run").config
    assert (config.algo, config.steps, config.seed, config.double_q) == ("qmix", 40, 0, False)
    assert config.env_args == {"n_agents": 4, "state_dim": 1}


def test_env_args_keep_their_types_in_the_saved_config():
    pairs = ["a=False", "b=false", "c=1e6", "d=0.5", "e=none", "f=(8, 8)", "g=[1, 2]", "h=x=y", "i=1.0"]
    expected = dict(
        zip("abcdefghi", [False, False, 10**6, 0.5, None, (8, 8), [1, 2], "x=y", 1.0], strict=True)
    )
    train_short(env=WALK_ENV, env_args=parse_arguments(pairs), workers=0, steps=40)
    assert repr(sorted(Run.open("run").config.env_args.items())) == repr(list(expected.items()))


def test_the_saved_config_leaves_nothing_to_a_default():
    train_short(steps=40)
    saved = tomllib.loads(Path("run/config.toml").read_text())
    assert set(asdict(Config())) - set(saved) == {"run_dir", "team", "workers", "preset", "init_from"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"learning_rat = 0.1", "Did you mean 'learning_rate'?"),
        (b"seed = 1\nSEED = 2", "twice"),
        (b"env = decomp-v0", "line 1"),
        (b"learning_rate = nan", "learning_rate cannot be"),
        (CONFIG_TEXT.encode("utf-16"), "Save it as UTF-8"),
        (Config(env="decomp-v0").to_toml()[:-30].encode(), "truncated"),
    ],
    ids=range(6),
)
def test_an_error_in_a_file_is_named(content, message, capsys):
    Path("c.toml").write_bytes(content)
    assert message in assert_input_error(capsys, "train", "--config", "c.toml")


def save_and_load(config):
    Path("c.toml").write_text(config.to_toml(), encoding="utf-8")
    return Config.of(read_config("c.toml"))


SCALARS = [
    None,
    True,
    0,
    -7,
    10**30,
    1.0,
    100.0,
    1e16,
    1e300,
    1e-7,
    -0.0,
    math.inf,
    -math.inf,
    math.nan,
    b"x",
]
STRINGS = [
    "",
    "None",
    "(3)",
    "(8, 8)",
    "2024_01",
    "1e2",
    "true",
    "python",
    "a.b",
    "\r\n",
    '"\\',
    "é\0",
    "\udc80",
]


def sample_value(rng, depth):
    container = rng.choice([None, list, tuple, dict]) if depth else None
    if container is None:
        return rng.choice([*SCALARS, *STRINGS])
    items = [sample_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return (
        {rng.choice([*STRINGS, 1, (0, 1)]): item for item in items} if container is dict else container(items)
    )


def test_any_config_survives_being_saved_and_loaded():
    rng = random.Random(0)
    candidates = [None, True, False, 1, 3, 10**9, 0.0, 0.1, 1e-9, 1e30, math.inf, (4, 4), *STRINGS[:-1]]
    candidates += ["gru", "adam", "cuda", "mean", "a b/c.py:Name", "log.npz"]
    for _ in range(100):
        config = Config()
        for name in rng.sample(sorted(asdict(config).keys() - {"run_dir"}), 20):
            with contextlib.suppress(mafqi.InputError):
                config = replace(config, **{name: rng.choice(candidates)})
        for name in ("env_args", "algo_args", "network_args"):
            arguments = {key: sample_value(rng, 3) for key in rng.sample(STRINGS[:-1], rng.randrange(4))}
            config = replace(config, **{name: arguments})
            assert repr(getattr(config, name)) == repr(arguments)
        for expected, loaded in zip(
            asdict(config).values(), asdict(save_and_load(config)).values(), strict=True
        ):
            if isinstance(expected, dict):
                expected, loaded = sorted(expected.items()), sorted(loaded.items())
            assert repr(loaded) == repr(expected)


def test_toml_arguments_are_read_as_written():
    lines = [
        'a = "None"',
        'b = "(3)"',
        'c = "2024_01"',
        "d = 1e2",
        "e = 100.0",
        'f = { python = "(8, None)" }',
    ]
    Path("c.toml").write_text("\n".join(["[env_args]", *lines]))
    values = list(Config.of(read_config("c.toml")).env_args.values())
    assert repr(values) == repr(["None", "(3)", "2024_01", 100, 100.0, (8, None)])


def test_numpy_values_become_builtin_at_any_depth():
    config = Config(hidden_sizes=[np.int64(4)], env_args={"k": [np.int64(1), {np.int8(2): (np.ones(1),)}]})
    assert repr(save_and_load(config).env_args) == "{'k': [1, {2: ([1.0],)}]}"
    assert config.hidden_sizes == (4,)


@pytest.mark.parametrize("value", [{1, 2}, [object()], np.random.default_rng(0)], ids=range(3))
def test_an_argument_that_cannot_be_saved_is_named(value):
    with pytest.raises(mafqi.InputError, match=r"argument k=.* cannot be saved"):
        Config(env_args={"k": value}).to_toml()


def test_the_home_directory_is_expanded_in_every_path(monkeypatch):
    home = Path("home").resolve()
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    (home / "level.json").touch()
    config = Config(
        env="~/e.py:f", data="~/log.npz", others="~/b", env_args={"a": "~/level.json", "b": "~/x"}
    )
    assert (config.env, config.data, config.others) == (f"{home}/e.py:f", f"{home}/log.npz", f"{home}/b")
    assert config.env_args == {"a": f"{home}/level.json", "b": "~/x"}
    (home / "c.toml").write_text('env = "decomp-v0"\nrun_dir = "~/runs/a"')
    assert main(["train", "--config", "~/c.toml", *make_flags(steps=40)]) == 0
    assert main(["train", "--resume", "~/runs/a", "--steps", "80"]) == 0
    assert Run.open(home / "runs/a").info.steps == 80
    assert list(Path().iterdir()) == [Path("home")]


def test_algo_arg_and_network_arg_override_the_file_by_key(monkeypatch):
    calls = []
    monkeypatch.setattr("mafqi.training.api.train", lambda **settings: calls.append(settings))
    Path("c.toml").write_text("[algo_args]\na = 1\nb = 2")
    assert main(["train", "--config", "c.toml", "--algo-arg", "b=(3, 4)", "--network-arg", "c=relu"]) == 0
    assert (calls[0]["algo_args"], calls[0]["network_args"]) == ({"a": 1, "b": (3, 4)}, {"c": "relu"})


def test_field_metadata_classifies_the_settings():
    assert set(RUNTIME_FIELDS) == {
        "run_dir",
        "device",
        "workers",
        "threads",
        "log_every",
        "checkpoint_seconds",
    }
    assert set(REFERENCE_FIELDS) == {"env", "algo", "network", "data", "others", "init_from"}
    assert {"steps", "workers"} <= set(RESUMABLE_FIELDS) and not {"seed", "run_dir"} & set(RESUMABLE_FIELDS)
