"""The penalty of conservative Q-learning (Kumar et al. 2020), applied to each agent's utilities."""

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import Algorithm
from mafqi.agents.data.batch import Batch
from mafqi.agents.targets import gather_utilities

# In the utilities' units. It is small, so that an action far below the best one keeps its fitted value.
_TEMPERATURE = 0.05


def compute_team_penalty(algorithm: Algorithm, batch: Batch) -> Tensor:
    """The penalty in the normalized units of the team's value, so that a weight means the same for any mixer.

    A mixer that multiplies a utility by w also multiplies its gradient from the TD loss by w.
    """
    utilities = algorithm.agents(batch.inputs)
    detached = utilities.detach().requires_grad_()
    team_q = algorithm.compute_team_q(batch.inputs, batch.actions, detached)
    (gradient,) = torch.autograd.grad(team_q.sum(), detached, materialize_grads=True)
    # The floor covers an algorithm whose team value does not read `utilities`.
    weights = (gather_utilities(gradient, batch.actions) / algorithm.value_normalizer.scale).clamp(min=1)
    return compute_conservative_penalty(utilities, batch, weights)


def compute_conservative_penalty(utilities: Tensor, batch: Batch, weights: Tensor | float = 1.0) -> Tensor:
    """Each agent's soft maximum less its logged action's utility: summed over agents, averaged over steps.

    Its gradient lowers each action that the policy takes more often than the log does.
    """
    allowed = torch.where(batch.inputs.action_mask, utilities, -1e30)
    soft_maximum = _TEMPERATURE * torch.logsumexp(allowed / _TEMPERATURE, -1)
    # The action that a log stores between two episodes, or for an agent without a choice, means nothing.
    has_choice = (batch.inputs.action_mask.sum(-1) > 1) & batch.valid_mask[..., None]
    gaps = soft_maximum - gather_utilities(utilities, batch.actions)
    return (gaps * has_choice * weights).sum() / batch.valid_mask.sum()
