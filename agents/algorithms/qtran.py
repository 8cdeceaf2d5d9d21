"""QTRAN-base (Son et al. 2019)."""

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import AlgorithmContext
from mafqi.agents.algorithms.critic import CriticAlgorithm
from mafqi.agents.algorithms.layers import make_mlp
from mafqi.agents.data.batch import Batch
from mafqi.agents.targets import compute_masked_argmax
from mafqi.envs.checks import validate_real


class QTRAN(CriticAlgorithm):
    """The utilities' sum plus V(s) must equal the critic at the greedy action, and bound it elsewhere."""

    def __init__(self, context: AlgorithmContext, opt_weight: float = 1.0, nopt_weight: float = 0.1) -> None:
        super().__init__(context, None, (64, 64))
        self.state_value = make_mlp(context.sizes[2], 64, 64, 1)
        self.opt_weight = validate_real("opt_weight", opt_weight, 0, 1e6)
        self.nopt_weight = validate_real("nopt_weight", nopt_weight, 0, 1e6)

    def compute_loss(self, batch: Batch, targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        inputs, utilities = batch.inputs, self.agents(batch.inputs)
        greedy_actions = compute_masked_argmax(utilities, inputs.action_mask)
        critic_q = self.compute_team_q(inputs, batch.actions, utilities)
        with torch.no_grad():
            greedy_critic_q = self.compute_team_q(inputs, greedy_actions, utilities)
        state_value = self.value_normalizer.scale * self.state_value(self.encode_state(inputs)).squeeze(2)
        opt_error = self.compute_mixed_q(inputs, greedy_actions, utilities) + state_value - greedy_critic_q
        nopt_error = self.compute_mixed_q(inputs, batch.actions, utilities) + state_value - critic_q.detach()
        critic_loss, opt_loss, nopt_loss = (
            self.compute_squared_loss(batch, error)
            for error in (critic_q - targets["value"], opt_error, nopt_error.clamp(max=0))
        )
        loss = critic_loss + self.opt_weight * opt_loss + self.nopt_weight * nopt_loss
        return loss, {"critic_loss": critic_loss, "opt_loss": opt_loss, "nopt_loss": nopt_loss}
