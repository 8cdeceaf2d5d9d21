"""The settings that an algorithm's class supplies. They fill only those that the user left at None.

`default_settings` always apply. `reference_settings`, by default PyMARL's, apply with `--preset reference`.
"""

from dataclasses import replace
from typing import Any

from mafqi.agents.algorithms.reference import PYMARL_SETTINGS
from mafqi.agents.data.statistics import MAX_STEPS_PER_ENV
from mafqi.config import Config
from mafqi.config.defaults import select_network
from mafqi.config.env_source import EnvSource
from mafqi.envs import get_parameters
from mafqi.envs.errors import InputError

# Published recipes count episodes, where these settings count steps.
_EPISODE_SETTINGS = {
    "collect_episodes": "collect_steps",
    "batch_episodes": "batch_size",
    "sequence_episodes": "sequence_length",
    "buffer_episodes": "buffer_size",
}


def apply_preset(config: Config, algorithm_class: type, source: EnvSource) -> Config:
    settings = dict(getattr(algorithm_class, "default_settings", {}))
    if config.preset:
        if config.data == "uniform":
            raise InputError("--preset reference learns from episodes. Drop it or --data uniform.")
        settings |= getattr(algorithm_class, "reference_settings", PYMARL_SETTINGS)
        if "reference" in get_parameters(algorithm_class):
            settings["algo_args"] = {"reference": True} | settings.get("algo_args", {})
    if settings.get("replay") is False and config.replay is None and config.data != "replay":
        raise InputError(f"--algo {config.algo} learns from its own latest rollout. Drop --data.")
    settings = _convert_units(_drop_inapplicable(settings, config, source), config, source)
    Config.of(settings)  # names an unknown setting or an invalid value
    changes = {}
    for name, value in settings.items():
        if isinstance(given := getattr(config, name), dict):
            changes[name] = value | given
        elif given is None:
            changes[name] = value
    return replace(config, **changes)


def _drop_inapplicable(settings: dict[str, Any], config: Config, source: EnvSource) -> dict[str, Any]:
    names = ["gamma"] if source.game else []  # a game's gamma is part of the problem
    network = config.network or settings.get("network") or select_network(source.spec)
    if network != settings.get("network", "mlp"):
        names += ["hidden_sizes", "layer_norm", "network_args"]
    if config.double_q is False:
        names += ["target_update_interval"]
    return {name: value for name, value in settings.items() if name not in names}


def _convert_units(settings: dict[str, Any], config: Config, source: EnvSource) -> dict[str, Any]:
    """`settings` with `exploration_steps` as a fraction of the run, and with episodes as steps."""
    settings = dict(settings)
    if "exploration_steps" in settings and (steps := config.steps or settings.get("steps")):
        settings["exploration_fraction"] = min(1.0, settings.pop("exploration_steps") / steps)
    counts = {name: settings.pop(key) for key, name in _EPISODE_SETTINGS.items() if key in settings}
    if any(getattr(config, name) is None for name in counts):
        length = source.measure_statistics().episode_length or MAX_STEPS_PER_ENV
        # The buffer takes one more row per episode, for its last observation.
        settings |= {name: count * (length + (name == "buffer_size")) for name, count in counts.items()}
    return settings
