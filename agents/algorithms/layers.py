"""Parts that several mixers and critics are built from."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def make_mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these `sizes`, from the input's to the output's, with ReLUs between them."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def encode_joint_action(actions: Tensor, n_actions: int) -> Tensor:
    """The agents' one-hot actions, concatenated: from (..., agent) to (..., agent * action)."""
    return (actions.unsqueeze(-1) == torch.arange(n_actions, device=actions.device)).flatten(-2).float()


class Hypernetwork(nn.Module):
    """Maps (batch, input_size) to (batch, len(initial_output)). It starts as the constant `initial_output`.

    Its last hidden layer is normalized. The last state of a truncated episode is valued but never fitted, and
    outputs that grew with the distance from the data would draw the agents towards such states.
    """

    def __init__(
        self, input_size: int, initial_output: Tensor, gain: float = 1.0, width: int = 64, depth: int = 1
    ) -> None:
        super().__init__()
        self.gain = gain
        self.hidden = nn.Linear(input_size, width) if depth == 1 else make_mlp(input_size, *[width] * depth)
        self.norm = nn.RMSNorm(width, eps=0.1 / width, elementwise_affine=False)
        self.head = nn.Linear(width, len(initial_output))
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.copy_(initial_output)

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.head(self.gain * self.norm(self.hidden(features).relu()))
        return output
