"""Value-decomposition networks (Sunehag et al. 2018)."""

from torch import Tensor

from mafqi.agents.algorithms.base import Mixer


class VDN(Mixer):
    """The sum of the utilities."""

    uses_state = False

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        return q.sum(1)
