"""Regression targets, as pure functions of tensors."""

import torch
from torch import Tensor


def compute_masked_argmax(utilities: Tensor, action_mask: Tensor) -> Tensor:
    """Each agent's best allowed action: from (..., agent, action) to (..., agent)."""
    return torch.where(action_mask, utilities, -torch.inf).max(-1).indices


def gather_utilities(utilities: Tensor, actions: Tensor) -> Tensor:
    """The utility of each agent's action: from (..., agent, action) and (..., agent) to (..., agent)."""
    return utilities.gather(-1, actions.unsqueeze(-1)).squeeze(-1)


def compute_lambda_returns(
    reward: Tensor, discount: Tensor, next_value: Tensor, valid_mask: Tensor, td_lambda: float
) -> Tensor:
    """Peng's Q(lambda), for tensors with axes (batch, time, ...). Lambda 0 gives reward + discount * value.

    No return reaches across a step that is not valid, such as the gap between two episodes.
    """
    returns = reward + discount * next_value
    if td_lambda:
        trace = td_lambda * discount[:, :-1] * valid_mask[:, 1:]
        for time in reversed(range(returns.shape[1] - 1)):
            returns[:, time] += trace[:, time] * (returns[:, time + 1] - next_value[:, time])
    return returns
