"""One algorithm for every Q* whose best joint action consists of the agents' own best actions."""

import torch
from torch import Tensor, nn

from mafqi.agents.algorithms.base import Algorithm, AlgorithmContext
from mafqi.agents.algorithms.layers import Hypernetwork, encode_joint_action
from mafqi.agents.data.batch import Batch, Inputs
from mafqi.agents.targets import compute_masked_argmax, gather_utilities
from mafqi.envs.checks import validate_real

_MAX_LOG_WEIGHT = 3.0
_ANNEAL_START, _ANNEAL_END = 0.55, 0.7  # fractions of the run
_PRIOR_WEIGHT = 0.006  # at the end of the run
_PRIOR_SCALE = 0.1  # in normalized units; a correction beyond it is hardly shrunk


class HystereticQPLEX(Algorithm):
    """Q = sum(q) + b(s) + sum((w_i - 1) A_i) - p, where A_i = q_i - max q_i, and p > 0 unless all A_i are 0.

    At first, a sample has the weight `alpha` unless its action is not greedy and its target exceeds the
    greedy value. That weight then rises to 1, so the final values are not optimistic.
    """

    def __init__(self, context: AlgorithmContext, alpha: float = 0.03) -> None:
        super().__init__(context)
        self.alpha = validate_real("alpha", alpha, 1e-6, 1)
        n_agents, self.n_actions, state_size = context.sizes
        self.state_value = Hypernetwork(state_size, torch.zeros(1))
        initial_output = torch.cat([torch.zeros(n_agents), torch.full((1,), -3.0)])  # w = 1, and p is near 0
        self.interaction = Hypernetwork(
            state_size + n_agents * (self.n_actions + 1) + 1, initial_output, depth=2
        )
        # The weighted fit's mean error. It is subtracted from the values, or every backup would add it again.
        self.optimism = nn.Parameter(torch.zeros(()))

    def compute_team_q(self, inputs: Inputs, actions: Tensor, utilities: Tensor | None = None) -> Tensor:
        output = self._mix(inputs, actions, self.agents(inputs) if utilities is None else utilities)[0]
        return self.value_normalizer.denormalize(output - self.optimism)

    def compute_loss(self, batch: Batch, targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        normalizer, valid_mask = self.value_normalizer, batch.valid_mask
        output, greedy_output, corrections = self._mix(batch.inputs, batch.actions, self.agents(batch.inputs))
        error = normalizer.denormalize(output) - targets["value"]
        is_better = (output < greedy_output) & (targets["value"] > normalizer.denormalize(greedy_output))
        alpha = self.alpha ** ((_ANNEAL_END - self.progress) / (_ANNEAL_END - _ANNEAL_START)).clamp(0, 1)
        weight = torch.where(is_better, 1.0, alpha)
        fit_loss = self.compute_squared_loss(batch, error, weight / weight.mean())
        optimism_loss = self.compute_squared_loss(batch, error.detach() - normalizer.scale * self.optimism)
        # A Cauchy prior keeps the corrections from fitting noise where the sum suffices. It starts late,
        # because it would hold the agents at the sum's policy.
        prior = ((corrections / _PRIOR_SCALE).square().log1p() * valid_mask).sum() / valid_mask.sum()
        prior_weight = _PRIOR_WEIGHT * ((self.progress - _ANNEAL_START) / (1 - _ANNEAL_START)).clamp(min=0)
        # The optimism's loss adds its gradient, and leaves the logged loss as it is.
        return fit_loss + prior_weight * prior + (optimism_loss - optimism_loss.detach()), {}

    def _mix(self, inputs: Inputs, actions: Tensor, utilities: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The normalized values of `actions` and of the greedy action, and the stacked corrections."""
        q, state = gather_utilities(utilities, actions), self.encode_state(inputs)
        best = gather_utilities(utilities, compute_masked_argmax(utilities, inputs.action_mask))
        advantages = (q - best).detach()
        total_advantage = advantages.sum(2, keepdim=True)
        one_hot = encode_joint_action(actions, self.n_actions)
        output = self.interaction(torch.cat([state, one_hot, advantages, total_advantage], 2))
        log_weights = _MAX_LOG_WEIGHT * (output[..., :-1] / _MAX_LOG_WEIGHT).tanh()
        # Bounded weights cannot express a large loss between nearly tied actions, which a change of the
        # greedy action must pass through. The penalty can.
        penalty = nn.functional.softplus(output[..., -1]) * (total_advantage[..., 0] < 0)
        state_value = self.state_value(state).squeeze(2)
        corrections = torch.stack([state_value, (log_weights.expm1() * advantages).sum(2), -penalty])
        return q.sum(2) + corrections.sum(0), best.sum(2) + state_value, corrections
