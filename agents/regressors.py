"""Small networks, fitted by least squares."""

from collections.abc import Callable

import torch
from numpy.random import Generator
from torch import Tensor, nn

from mafqi.agents.optimizer import make_optimizer
from mafqi.agents.runtime import seed_global_rng

BATCH_SIZE = 256
_CHUNK_SIZE = 512
_LEARNING_RATE = 1e-2

# From a batch of features to the input of each network, with axes (batch, network, feature).
InputSelector = Callable[[Tensor], Tensor]


class Regressors(nn.Module):
    """Separate networks, from batches like `example` to (batch, network, output). They start at zero."""

    def __init__(
        self, select_inputs: InputSelector, example: Tensor, width: int, output_size: int, rng: Generator
    ) -> None:
        super().__init__()
        self.select_inputs, self.networks = select_inputs, nn.ModuleList()
        _, network_count, input_size = select_inputs(example[:1]).shape
        with seed_global_rng(int(rng.integers(2**31))):
            for _ in range(network_count):
                hidden_layers = nn.Linear(input_size, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU()
                output_layer = nn.Linear(width, output_size)
                for parameter in output_layer.parameters():
                    nn.init.zeros_(parameter)
                self.networks.append(nn.Sequential(*hidden_layers, output_layer))
        self.optimizer = make_optimizer("soap", self, weight_decay=0.0)

    def forward(self, features: Tensor) -> Tensor:
        pairs = zip(self.networks, self.select_inputs(features).unbind(1), strict=True)
        return torch.stack([network(inputs) for network, inputs in pairs], 1)

    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        return torch.cat([self(chunk) for chunk in features.split(_CHUNK_SIZE)])

    def predict_sum(self, features: Tensor) -> Tensor:
        return self.predict(features).sum(1)

    def minimize_error(self, error: Tensor, learning_rate_factor: float) -> None:
        """Take one gradient step on the square of `error`, whose first axis is the batch."""
        self.optimizer.zero_grad()
        (error.square().sum() / len(error)).backward()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate_factor * _LEARNING_RATE
        self.optimizer.step()
