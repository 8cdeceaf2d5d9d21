"""Derives the settings that the user left at None, and refuses those that do not go together.

A default follows the budget, and what can be measured of the env. It never follows a name.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.statistics import EnvStatistics
from mafqi.agents.networks.agents import get_requested_inputs
from mafqi.agents.networks.observations import has_image
from mafqi.agents.networks.state import get_state_space
from mafqi.config import Config
from mafqi.config.env_source import EnvSource
from mafqi.config.models import list_required_parameters
from mafqi.envs import Game
from mafqi.envs.errors import InputError
from mafqi.envs.finite import FiniteGame

DEFAULT_BUFFER_BYTES = 2 * 10**9
_SAMPLE_BYTES, _BATCH_BYTES = 10**8, 3 * 10**6
_MIN_WIDE_OBSERVATION, _MIN_LONG_RUN = 48, 400_000
_LAMBDA_BY_GAMMA = {0.9: 0.3, 0.95: 0.5, 0.98: 0.6, 0.99: 0.8, 0.995: 0.9, 0.999: 0.9}
_MEASURED_SETTINGS = (
    *("gamma", "td_lambda", "bootstrap_truncation", "learning_rate", "advantage_weight"),
    *("exploration_fraction", "exploration_temperature", "eval_episodes", "final_eval_episodes"),
)
# Their fields default to None all the same, so that a preset can tell whether the user gave them.
_CONSTANTS = {
    "replay": True,
    "max_grad_norm": 0.0,
    "outlier_threshold": 10.0,
    "final_learning_rate_fraction": 0.01,
    "exploration_initial_eps": 1.0,
    "greedy_share": 0.0,
    "double_q": False,
    "target_update_interval": 1,
    "conservatism": 0.0,
    "sequence_length": 32,
}

MeasureEnv = Callable[[int], EnvStatistics]  # from the number of envs


def select_network(spec: TeamSpec) -> str:
    return "cnn" if any(map(has_image, spec.observation_spaces)) else "mlp"


def resolve(
    config: Config, source: EnvSource, network_class: type[nn.Module], row_bytes: int, measure_env: MeasureEnv
) -> Config:
    """`config` with every None decided, except `run_dir`, `workers` and `team`."""
    if config.data == "uniform" and not source.game:
        raise InputError("--data uniform needs a game that can start anywhere. Use replay in this env.")
    config = _resolve_network(config, source, network_class)
    config = _resolve_sizes(_fill(config, **_CONSTANTS), source, row_bytes)
    # The first fits see few transitions, and at the full rate they would erase what a warm start knows.
    config = _fill(config, warmup_fraction=0.5 if config.init_from else 0.0)
    if source.game:
        config = _resolve_game(config, source.game)
    else:
        # One agent's random action can spoil a step for the team, so each explores less in a larger team.
        final_eps = round(min(0.05, max(0.02, 0.15 / source.spec.n_agents)), 3)
        config = _fill(
            config, exploration_final_eps=final_eps, early_share=0.0, team_reward="sum", weight_decay=0.2
        )
        if any(getattr(config, name) is None for name in _MEASURED_SETTINGS):
            config = _resolve_env(config, measure_env(config.n_envs or 1))
    _check_conflicts(config, source, network_class)
    # A suite game's gamma is saved once, as the setting.
    env_args = {
        name: value for name, value in config.env_args.items() if name != "gamma" or ":" in config.env
    }
    return replace(config, env_args=env_args).resolve_paths()


def _fill(config: Config, **defaults: Any) -> Config:
    return replace(
        config, **{name: value for name, value in defaults.items() if getattr(config, name) is None}
    )


def _clip(value: float, low: int, high: int) -> int:
    return max(low, min(high, int(value)))


def _resolve_network(config: Config, source: EnvSource, network_class: type[nn.Module]) -> Config:
    spec = source.spec
    # Agents that share a network can act differently only if it takes their index.
    can_share = "agent_index" in get_requested_inputs(network_class) and getattr(
        network_class, "can_share", True
    )
    required = list_required_parameters(network_class)
    is_wide = not source.game and spec.observation_size >= _MIN_WIDE_OBSERVATION
    if "hidden_sizes" in required:
        width = 128 if (config.steps or 0) >= _MIN_LONG_RUN else 64  # more units need more data
        hidden_sizes = (64, 64) if source.game else (width, width) if is_wide else (64, 64, 64)
        config = _fill(config, hidden_sizes=getattr(network_class, "default_hidden_sizes", hidden_sizes))
    return _fill(
        config,
        layer_norm=is_wide and "layer_norm" in required,
        share=can_share and spec.is_homogeneous and config.data != "uniform",  # Algorithm 1 shares nothing
        convolutional_state=has_image(get_state_space(spec)),
        optimizer="adam" if hasattr(network_class, "project_weights") else "soap",
    )


def _resolve_sizes(config: Config, source: EnvSource, row_bytes: int) -> Config:
    game, is_uniform = source.game, config.data == "uniform"
    # A fit follows its own sample, and 10,000 draws leave a tenth of noise in a table of large payoffs.
    draw_count = 50_000 if is_uniform and isinstance(game, FiniteGame) else 10_000
    steps = config.steps or (100 * draw_count if game else 200_000)
    buffer_size = config.buffer_size or min(700_000 if game else 300_000, DEFAULT_BUFFER_BYTES // row_bytes)
    max_steps = draw_count if is_uniform else min(draw_count, max(1, buffer_size // 8))
    iteration_count = 100 if game else _clip(math.sqrt(steps) / 2, 100, 600)
    collect_steps = config.collect_steps or _clip(
        steps // iteration_count, min(20, max_steps, steps), max_steps
    )
    n_envs = config.n_envs or min(
        collect_steps, _clip(collect_steps / 20, 20, 500 if source.is_batched else 64)
    )
    if config.data == "replay":  # every env takes the same number of steps
        collect_steps = max(1, collect_steps // n_envs) * n_envs
    gradient_steps = config.gradient_steps or _clip(
        collect_steps / (16 if game else 10), 16, 100 if is_uniform else 40
    )
    batch_size = config.batch_size or min(
        512 if collect_steps >= (50_000 if is_uniform else 2_500) else 256,
        _clip(_BATCH_BYTES / row_bytes, 8, 512),
    )
    if not config.replay:
        buffer_size = 4 * (collect_steps + n_envs)
    return _fill(
        replace(config, collect_steps=collect_steps),
        steps=steps,
        buffer_size=buffer_size,
        n_envs=n_envs,
        gradient_steps=gradient_steps,
        batch_size=batch_size,
        sample_size=min(gradient_steps * batch_size, max(batch_size, _SAMPLE_BYTES // row_bytes)),
        eval_every=max(1, steps // 10),
        log_every=max(1, steps // 100),
        final_eval_episodes=config.eval_episodes,
    )


def _resolve_game(config: Config, game: Game) -> Config:
    return _fill(
        config,
        gamma=game.gamma,
        td_lambda=0.0,
        bootstrap_truncation=True,
        exploration_final_eps=0.1,
        exploration_fraction=0.5,
        exploration_temperature=0.0,
        advantage_weight=0.0,
        learning_rate=6e-3 if config.data == "replay" else 3e-3,
        weight_decay=0.0,
        early_share=0.3,
        team_reward="mean",
        eval_episodes=256,
        final_eval_episodes=256,
    )


def _resolve_env(config: Config, statistics: EnvStatistics) -> Config:
    length, steps = statistics.episode_length, config.steps or 0
    episode_count = _clip(10_000 / length, 1, 20) if length else 1
    is_sparse, batch_size = statistics.reward_density < 0.05, config.batch_size or 0
    # With a reward at every step, each sample is informative, so larger steps pay if the batch is large too.
    if statistics.reward_density > 0.9 and batch_size >= 256:
        learning_rate = 7e-3 if config.layer_norm else 1e-2
    else:
        learning_rate = 4e-3 if config.layer_norm and batch_size >= 256 else 3e-3
    # An episode that terminates may hold its reward at the end. In others, a short horizon has less noise.
    horizon = 100 if length is None else length if statistics.terminates else length / 4
    config = _fill(config, gamma=_select_gamma(horizon))
    # Values must cross the discount's horizon in a fraction of the run's iterations.
    td_lambda = _LAMBDA_BY_GAMMA[_select_gamma(1 / max(1 - (config.gamma or 0), 1e-9))]
    # Longer returns add the noise of exploration, which hides a rare reward, and the bias of a log's actions.
    if config.data != "replay" or (is_sparse and td_lambda == _LAMBDA_BY_GAMMA[0.9]):
        td_lambda = 0.0
    return _fill(
        config,
        td_lambda=td_lambda,
        bootstrap_truncation=not statistics.observes_time,
        learning_rate=learning_rate,
        exploration_fraction=0.25 if is_sparse else 0.15,
        # Where no reward has been found, a greedy agent repeats a short cycle, and a soft one keeps moving.
        exploration_temperature=0.05 if is_sparse else 0.0,
        # Rare rewards leave the gaps between actions below the error of the fit.
        advantage_weight=0.5 if is_sparse and config.data == "replay" else 0.0,
        eval_episodes=episode_count,
        final_eval_episodes=_clip(steps / (10 * length), episode_count, 1000) if length else 1,
    )


def _select_gamma(horizon: float) -> float:
    """The one of a few discounts whose horizon, 1 / (1 - gamma), is nearest to `horizon` by ratio."""
    return min(_LAMBDA_BY_GAMMA, key=lambda gamma: abs(math.log(horizon * (1 - gamma))))


def _check_conflicts(config: Config, source: EnvSource, network_class: type[nn.Module]) -> None:
    is_recurrent = "hidden_state" in get_requested_inputs(network_class)
    min_buffer_size = 4 * ((config.collect_steps or 0) + (config.n_envs or 0))
    conflicts = {
        "--data uniform is Algorithm 1 as written. Drop --td-lambda, --double-q and recurrent networks.": (
            config.data == "uniform" and (config.td_lambda or config.double_q or is_recurrent)
        ),
        f"--network {config.network} gives each agent its own network. Set --share False.": (
            config.share and not getattr(network_class, "can_share", True)
        ),
        "--target-update-interval needs a target network. Set --double-q True.": (
            config.target_update_interval != 1 and not config.double_q
        ),
        "A recurrent network needs its episodes from their start. Set --replay True, or use --network mlp.": (
            is_recurrent and not config.replay
        ),
        "A game has one team reward, which its Q* depends on. Drop --team-reward.": (
            source.game and config.team_reward != "mean"
        ),
        f"The buffer must hold several iterations. Set --buffer-size to {min_buffer_size:,} or more, "
        "or lower --collect-steps and --n-envs.": config.data == "replay"
        and (config.buffer_size or 0) < min_buffer_size,
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise InputError(message)
