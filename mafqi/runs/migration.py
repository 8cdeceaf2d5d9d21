"""Reads configs that earlier versions saved. Only this module knows format 1's config."""

import os
from dataclasses import asdict
from typing import Any

from mafqi.config import Config, usercode
from mafqi.config.derivation import record_derived_settings
from mafqi.config.parsing import compute_digest, parse_toml, parse_value, read_toml_text
from mafqi.envs import GAMES, make_game
from mafqi.envs.errors import InputError

_FORMAT_1_HEADER = "# Saved by mafqi, which takes the file as whole only with its closing comment."

# Derived settings that the first runs of format 2 lack, with the behaviour before each was added.
_LATER_VALUES: dict[str, Any] = {
    "replay": True,
    "advantage_weight": 0.0,
    "exploration_temperature": 0.0,
    "warmup_fraction": 0.0,
    "exploration_initial_eps": 1.0,
    "target_update_interval": 1,
    "conservatism": 0.0,
}

# The values in effect where a run lacks the key: format 1's defaults and, for each later setting, the
# behaviour before it was added. They must not follow today's defaults.
FORMAT_1_VALUES: dict[str, Any] = {
    "algo": "vdn",
    "seed": 0,
    "data": "replay",
    "network": "mlp",
    "preset": None,
    "init_from": None,
    "device": "auto",
    "layer_norm": False,
    "convolutional_state": False,
    "downscale_images": False,
    "input_clip": 1e30,
    "sparsity": 2000,
    "path_norm": 100.0,
    "outlier_threshold": 1e30,
    "max_grad_norm": 0.0,
    "final_learning_rate_fraction": 0.01,
    "exploration_final_eps": 0.1,
    "exploration_fraction": 0.5,
    "greedy_share": 0.0,
    "td_lambda": 0.0,
    "bootstrap_truncation": True,
    "double_q": False,
    "sequence_length": 32,
    "team": None,
    "others": "random",
    "episode_limit": 10_000,
    "threads": 1,
    "checkpoint_seconds": 60.0,
    "algo_args": {},
    "network_args": {},
    "env_args": {},
    **_LATER_VALUES,
}


def read_config(path: str | os.PathLike[str], format_version: int | None = None) -> dict[str, Any]:
    """Read a TOML file of settings, migrating it if format 1 saved it. `format_version` is its run's."""
    text = read_toml_text(path)
    table = parse_toml(text, path)
    if format_version and "env_args" not in table:  # the last table that a run saves
        raise InputError(f"{path} is truncated. Restore it from a backup.")
    # An upgrade replaces config.toml before run.json, so the config itself has the last word.
    if isinstance(table.get("derived"), dict):
        return _add_later_settings(table)
    if "derived" in table or not (format_version == 1 or _FORMAT_1_HEADER in text):
        return table
    try:
        return migrate_config(table)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _add_later_settings(table: dict[str, Any]) -> dict[str, Any]:
    missing = {
        name: value
        for name, value in _LATER_VALUES.items()
        if name not in table and name not in table["derived"]
    }
    digests = {name: compute_digest(value) for name, value in missing.items()}
    return table | missing | {"derived": table["derived"] | digests}


def migrate_config(table: dict[str, Any]) -> dict[str, Any]:
    """Convert the table of a format-1 config.toml to today's, for `Config.of`. Unknown keys pass through.

    Format 1 did not record which settings were given, so one at its format-1 default counts as derived.
    """
    names = asdict(Config())
    settings = FORMAT_1_VALUES | {name: value for name, value in table.items() if name in names}
    if isinstance(settings["env_args"], dict):
        settings["env_args"] = {key: _decode_text(value) for key, value in settings["env_args"].items()}
    stored = Config.of(settings)
    defaults = _derive_format_1_defaults(stored)
    config = Config.of(defaults | {name: getattr(stored, name) for name in settings})
    defaults = FORMAT_1_VALUES | {
        name: v for name, v in defaults.items() if name in table or name not in settings
    }
    derived = [name for name, value in defaults.items() if getattr(config, name) == value != names[name]]
    return table | record_derived_settings(config, derived).to_dict()


def migrate_team(team: dict[str, Any]) -> dict[str, Any]:
    """Convert the `team` of a format-1 run.json to that of `TeamSpec.to_dict`."""
    flat_space = {"type": "Box", "shape": [team["state_size"]], "dtype": team["state_dtype"]}
    return {name: team[name] for name in ("names", "observation_spaces", "action_spaces")} | {
        "state_space": team["state_space"] or flat_space if team["state_size"] else None,
        "has_dynamic_agents": team["open_roster"],
    }


def migrate_fingerprint(info: dict[str, Any], config: Config) -> dict[str, str]:
    """The fingerprint from a format-1 run.json. Objects had no digest, so each gets a unique one."""
    sources = dict(info.get("sources", {}))
    objects = [name for name, v in config.get_code_references().items() if usercode.is_python_object(v)]
    objects += ["sigma"] if info.get("own_sigma") else []
    return sources | {
        f"{name} object": f"unknown:+{compute_digest(info)}" for name in objects if name not in sources
    }


def _decode_text(value: Any) -> Any:
    """Format 1 saved None, tuples and values that contain them as text."""
    is_literal = isinstance(value, str) and (value == "None" or value.startswith("("))
    return parse_value(value) if is_literal else value


def _derive_format_1_defaults(config: Config) -> dict[str, Any]:
    """What format 1 derived for each setting from the others, as far as the config alone determines it."""
    game_id = config.env.removeprefix("mafqi:")
    is_game = ":" not in game_id or (config.team_reward, config.early_share) == ("mean", 0.3)
    is_uniform = config.data == "uniform"
    is_table = game_id in ("matrix-v0", "two-state-v0", "two-step-v0")
    sample_count = 50_000 if is_uniform and is_table else 10_000
    defaults: dict[str, Any] = {}

    def derive(name: str, default: int) -> int:
        defaults[name] = default
        return getattr(config, name) or default

    steps = derive("steps", 100 * sample_count if is_game else 200_000)
    buffer_size = derive("buffer_size", 700_000 if config.algo == "vdn" else 500_000)
    limit = sample_count if is_uniform else min(sample_count if is_game else 500, max(1, buffer_size // 8))
    collect_steps = derive("collect_steps", max(min(steps // 100, limit), min(20, limit, steps)))
    n_envs = derive("n_envs", min(200 if is_game else 20, max(collect_steps // 10, min(collect_steps, 20))))
    if config.data == "replay":
        defaults["collect_steps"] = max(1, defaults["collect_steps"] // n_envs) * n_envs
    gradient_steps = derive("gradient_steps", min(max(16, collect_steps // 20), 100 if is_uniform else 60))
    batch_size = derive("batch_size", 512 if collect_steps >= (50_000 if is_uniform else 5_000) else 256)
    defaults["final_eval_episodes"] = derive("eval_episodes", 256 if is_game else 20)
    is_tuned = is_game and config.algo == "qmix" and config.data == "replay"
    return defaults | {
        "gamma": make_game(game_id).gamma if game_id in GAMES else 0.9 if is_game else 0.95,
        "hidden_sizes": (256,) if config.network == "two-layer" else (64, 64),
        "share": not is_game,
        "sample_size": min(gradient_steps * batch_size, 10**7),
        "optimizer": "adam" if config.network in ("sparse", "two-layer") else "soap",
        "learning_rate": 6e-3 if is_tuned else 3e-3,
        "greedy_share": 0.6 if is_tuned else 0.0,
        "weight_decay": 0.0 if is_game else 0.05,
        "early_share": 0.3 if is_game else 0.0,
        "team_reward": "mean" if is_game else "sum",
        "eval_every": max(1, steps // 10),
        "log_every": max(1, steps // 100),
    }
