"""The agents' networks, and the normalization of inputs and values."""

from torch import nn

from mafqi.agents.networks.attention import Attention
from mafqi.agents.networks.cnn import CNN
from mafqi.agents.networks.constrained import Sparse, TwoLayer
from mafqi.agents.networks.gru import GRU
from mafqi.agents.networks.mlp import MLP

NETWORKS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "gru": GRU,
    "cnn": CNN,
    "attention": Attention,
    "sparse": Sparse,
    "two-layer": TwoLayer,
}
