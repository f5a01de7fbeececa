"""Building blocks of multilayer perceptrons and of their ensembles."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from modules.networks.initializers import LinearInitializer


def make_mlp(
    sizes: Sequence[int], initializer: LinearInitializer, activation: nn.Module | None = None
) -> nn.Sequential:
    """Build an MLP without an output activation.

    Args:
        sizes: The number of features of the input, of each hidden layer and of the output.
        initializer: Applied to each linear layer.
        activation: The hidden activation. The default is ReLU.
    """
    return interleave_activations([initializer(nn.Linear(*pair)) for pair in pairwise(sizes)], activation)


def interleave_activations(layers: Sequence[nn.Module], activation: nn.Module | None = None) -> nn.Sequential:
    """Insert ``activation``, by default a ReLU, between consecutive ``layers``."""
    activation = activation or nn.ReLU(inplace=True)
    return nn.Sequential(*[module for layer in layers for module in (layer, activation)][:-1])


class EnsembleLinear(nn.Module):
    """Independent linear layers, applied in one batched matmul: [members, N, in] → [members, N, out]."""

    def __init__(
        self, member_count: int, in_features: int, out_features: int, initializer: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(
            torch.stack([initializer(torch.empty(in_features, out_features)) for _ in range(member_count)])
        )
        self.bias = nn.Parameter(torch.zeros(member_count, 1, out_features))

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """Apply each member to its slice of ``x``. If ``frozen``, the parameters receive no gradient."""
        weight, bias = (self.weight.detach(), self.bias.detach()) if frozen else (self.weight, self.bias)
        if weight.shape[-1] == 1:  # matmul kernels are slow for a single output column
            return (x * weight.mT).sum(-1, keepdim=True) + bias
        return torch.bmm(x, weight).add_(bias)


def split_linear(layer: nn.Linear, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return W and b such that ``layer([state, inputs])`` is state · W + b, for any state."""
    input_dim = inputs.shape[-1]
    state_weight, input_weight = layer.weight.split([layer.in_features - input_dim, input_dim], dim=1)
    return state_weight.T, nn.functional.linear(inputs, input_weight, layer.bias)
