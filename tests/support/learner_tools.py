"""Agents, algorithms and inputs that are built directly, so that they depend on no derived default."""

import torch
from gymnasium.spaces import Box, Discrete

from mafqi import Config
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.batch import Inputs
from mafqi.config import models

VECTOR_SPACE = Box(0, 1, (2,))


def make_spec(observation_spaces=(VECTOR_SPACE,) * 3, action_counts=None, has_dynamic_agents=False):
    counts = action_counts or [3] * len(observation_spaces)
    names = [f"agent_{index}" for index in range(len(counts))]
    return TeamSpec(names, list(observation_spaces), [*map(Discrete, counts)], None, has_dynamic_agents)


def make_agents(spec, network="mlp", seed=0, **settings):
    config = Config(**{"hidden_sizes": (8, 8), "share": False, "layer_norm": False} | settings)
    return models.make_agents(config, spec, models.find_network(network), q_max=10.0, seed=seed)


def make_algorithm(agents, algo="vdn", seed=0, **settings):
    """Its values are the mixer's outputs, unscaled."""
    config = Config(**{"outlier_threshold": 10} | settings)
    algorithm = models.make_algorithm(config, agents, models.find_algorithm(algo), seed)
    algorithm.value_normalizer.scale.fill_(1)
    algorithm.update_target_network()
    return algorithm


def make_inputs(spec, observations, agent_mask=None):
    """From `observations` with axes (batch, time, agent, feature). Only padded actions are masked."""
    shape = observations.shape[:3]
    agent_mask = torch.ones(shape, dtype=torch.bool) if agent_mask is None else agent_mask
    action_mask = torch.tensor(spec.action_mask).expand(*shape, -1)
    return Inputs(observations, action_mask, agent_mask, torch.empty(*shape[:2], 0))


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)
