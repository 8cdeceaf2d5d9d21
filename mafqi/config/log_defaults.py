"""The settings that follow from a logged dataset, and the start-up text that describes it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.coverage import Coverage
from mafqi.agents.data.log import Log
from mafqi.agents.networks.mlp import MLP
from mafqi.config import Config
from mafqi.config.env_source import EnvSource
from mafqi.envs.errors import InputError

_MAX_CONSERVATISM = 0.5
_TRANSITIONS_PER_UPDATE = 4000  # of an iteration
_MAX_LISTED_AGENTS = 10


def open_log_source(config: Config, log: Log) -> EnvSource:
    """What stands in for the env when there is only a log."""
    if config.env_args or config.team or config.others != "random":
        raise InputError("--env-arg, --team and --others describe an env. Give --env too, or drop them.")
    return EnvSource(log.infer_spec(), logged_statistics=log.compute_statistics())


def apply_log_defaults(
    config: Config, log: Log, source: EnvSource, network_class: type, get_coverage: Callable[[], Coverage]
) -> Config:
    """Fill the settings whose best values differ on a log. Too many passes over a small one fit its noise."""
    defaults: dict[str, Any] = {
        "gradient_steps": int(np.clip(log.transition_count // _TRANSITIONS_PER_UPDATE, 12, 40)),
        "early_share": 0.0,  # repeating a log's few first steps would fit their noise
    }
    if source.game and network_class is MLP:  # a wider network with weight decay fits a smoother function
        defaults |= {"hidden_sizes": (128, 128), "weight_decay": 0.15}
    if config.conservatism is None:
        defaults["conservatism"] = derive_conservatism(get_coverage())
    return replace(config, **{name: v for name, v in defaults.items() if getattr(config, name) is None})


def derive_conservatism(coverage: Coverage) -> float:
    """0 for uniform play. It follows the agent that explores least, whose values are the least reliable."""
    shortfall = 1 - float(coverage.upper_bounds.min())
    return float(f"{_MAX_CONSERVATISM * shortfall**2:.2g}")


def describe_log(log: Log, coverage: Coverage, spec: TeamSpec, conservatism: float) -> list[str]:
    if log.is_ordered:
        episodes = (
            f"in {log.episode_count:,} episodes, whose returns average "
            f"{log.total_reward / log.episode_count:.4g} and range from {log.min_return:.4g} to "
            f"{log.max_return:.4g}"
        )
    else:
        episodes = f"out of order, with a mean reward of {log.total_reward / log.transition_count:.4g}"
    indices = np.sort(np.argsort(coverage.ratios, kind="stable")[:_MAX_LISTED_AGENTS])
    agents = ", ".join(f"{spec.names[index]} {coverage.ratios[index]:.2f}" for index in indices)
    if spec.n_agents > len(indices):
        agents += f", and no less for the other {spec.n_agents - len(indices)} agents"
    if conservatism:
        penalty = f"Actions that the log does not support are penalized with weight {conservatism:g}"
    else:
        penalty = "No action is penalized for lack of data"
    return [
        f"The log holds {log.transition_count:,} transitions {episodes}.",
        f"Action coverage, from 0 (deterministic) to 1 (uniform): {agents}.",
        f"{penalty} (--conservatism). Steps measure only the length of the run.",
    ]
