"""Optimistically weighted QMIX (Rashid et al. 2020)."""

import torch
from torch import Tensor

from mafqi.agents.algorithms.base import AlgorithmContext
from mafqi.agents.algorithms.critic import CriticAlgorithm
from mafqi.agents.algorithms.qmix import QMIX
from mafqi.agents.data.batch import Batch
from mafqi.envs.checks import validate_real


class OWQMIX(CriticAlgorithm):
    """QMIX and the critic are fitted to the same targets. QMIX's overestimates have the weight `alpha`."""

    def __init__(self, context: AlgorithmContext, alpha: float = 0.1, reference: bool = False) -> None:
        mixer = QMIX(*context.sizes, reference=reference)
        super().__init__(context, mixer, (256, 256, 256) if reference else (64, 64))
        self.alpha = validate_real("alpha", alpha, 0, 1)

    def compute_loss(self, batch: Batch, targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        utilities = self.agents(batch.inputs)
        critic_error = self.compute_team_q(batch.inputs, batch.actions, utilities) - targets["value"]
        mixer_error = self.compute_mixed_q(batch.inputs, batch.actions, utilities) - targets["value"]
        critic_loss = self.compute_squared_loss(batch, critic_error)
        mixer_loss = self.compute_squared_loss(
            batch, mixer_error, torch.where(mixer_error < 0, 1.0, self.alpha)
        )
        return critic_loss + mixer_loss, {"critic_loss": critic_loss, "mixer_loss": mixer_loss}
