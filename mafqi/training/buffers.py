"""The replay buffer of a run, and the collector that fills it."""

from collections.abc import Callable
from functools import partial

import torch

from mafqi.agents.adapters.game import GameVectorEnv
from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Actor
from mafqi.agents.data.collectors import ActorCollector, Collector, Sigma, SigmaCollector
from mafqi.agents.data.log import Log
from mafqi.agents.data.replay import ReplayBuffer, count_row_bytes, get_row_layout
from mafqi.agents.networks.agents import Agents
from mafqi.config import Config
from mafqi.config.env_source import EnvSource
from mafqi.envs.errors import InputError


def make_log_buffer(
    config: Config, log: Log, agents: Agents, with_state: bool, device: torch.device, holds_out: bool
) -> ReplayBuffer:
    if config.td_lambda or agents.hidden_size:
        log.require_ordered()
    layout, capacity = get_row_layout(agents.spec, with_state), log.transition_count + log.episode_count
    try:
        buffer = ReplayBuffer(layout, capacity, 1, config.gamma or 0.0, device)
    except InputError:  # its remedy, a smaller --buffer-size, does not apply
        raise InputError(
            f"{config.data} needs {capacity * count_row_bytes(layout) / 1e9:,.1f} GB, which is more memory "
            f"than this process can get on {device.type}. Use fewer transitions."
        ) from None
    log.fill_buffer(buffer, agents.spec, bool(config.bootstrap_truncation), holds_out)
    return buffer


def make_collector(
    config: Config,
    source: EnvSource,
    make_env: Callable[[int, bool], VectorEnv],
    sigma: Sigma | None,
    with_state: bool,
    device: torch.device,
) -> tuple[Collector, ReplayBuffer]:
    game, layout = source.game, get_row_layout(source.spec, with_state)
    make_buffer = partial(ReplayBuffer, layout, gamma=config.gamma or 0.0, device=device)
    if game and config.data == "uniform":
        count = config.collect_steps or 0
        buffer = make_buffer(2 * count, count)
        return SigmaCollector(GameVectorEnv(game, count, with_state, device), sigma), buffer
    num_envs = config.n_envs or 0
    episode_limit = game.max_cycles if game else config.episode_limit

    def make_actor() -> Actor:
        env = make_env(num_envs, with_state)
        return Actor(env, episode_limit, config.greedy_share or 0.0, bool(config.bootstrap_truncation))

    return ActorCollector(make_actor), make_buffer(config.buffer_size or 0, num_envs)
