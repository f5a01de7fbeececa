"""In-place weight initializers. Each zeroes the bias and returns the layer."""

from collections.abc import Callable

import torch
from torch import nn

RELU_GAIN = 2**0.5

LinearInitializer = Callable[[nn.Linear], nn.Linear]


def init_xavier_[Layer: (nn.Linear, nn.Conv2d, nn.ConvTranspose2d)](layer: Layer) -> Layer:
    """Sample the weight of ``layer`` from the Xavier (Glorot) uniform distribution."""
    nn.init.xavier_uniform_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def init_orthogonal_linear_(layer: nn.Linear) -> nn.Linear:
    """Set the weight of ``layer`` to a random orthogonal matrix."""
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def init_orthogonal_conv_(conv: nn.Module) -> nn.Module:
    """Set the weight of ``conv``, flattened to [out, in · rows · columns], to a scaled orthogonal matrix."""
    weight, bias = conv.parameters()
    nn.init.zeros_(bias)
    weight.data.copy_(nn.init.orthogonal_(torch.empty(weight.shape), RELU_GAIN))
    return conv


def init_delta_orthogonal_(conv: nn.Module) -> nn.Module:
    """Set the center tap of the 3×3 kernel of ``conv`` to a scaled orthogonal matrix, and the others to 0."""
    weight, bias = conv.parameters()
    nn.init.zeros_(bias)
    nn.init.zeros_(weight).data[:, :, 1, 1] = nn.init.orthogonal_(torch.empty(weight.shape[:2]), RELU_GAIN)
    return conv
