"""The layers that DHMBPO's critics and dynamics models share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.networks.mlp import EnsembleLinear
from modules.world.normalizer import Normalizer

MIN_FEATURE_STD = 1e-4

DropoutMasks = Sequence[Tensor]
"""One multiplier per hidden layer, [members, N, W]. Compiled CPU kernels load boolean masks more slowly."""


class ClampedNormalizer(Normalizer):
    """A normalizer whose ``std`` is at least ``MIN_FEATURE_STD``."""

    def fit_statistics(self, data: Tensor) -> None:
        """Set ``mean`` and ``std`` in place from ``data``, [N, features]."""
        std, mean = torch.std_mean(data, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=MIN_FEATURE_STD))


class EnsembleMLP(nn.Module):
    """Independent MLPs whose hidden layers are linear, dropout, SiLU and LayerNorm without parameters.

    Args:
        member_count: The number of MLPs.
        sizes: The number of features of the input, of each hidden layer and of the output.
        norm_epsilons: The ε of each hidden layer's LayerNorm.
        dropout_rates: The dropout probability of each hidden layer.
    """

    def __init__(
        self,
        member_count: int,
        sizes: Sequence[int],
        norm_epsilons: Sequence[float],
        dropout_rates: Sequence[float],
    ) -> None:
        super().__init__()
        self.member_count, self.hidden_sizes = member_count, tuple(sizes[1:-1])
        self.norm_epsilons, self.dropout_rates = tuple(norm_epsilons), tuple(dropout_rates)
        self.layers: Sequence[EnsembleLinear] = nn.ModuleList()  # type: ignore[assignment]
        for input_size, output_size in pairwise(sizes):
            layer = EnsembleLinear(member_count, input_size, output_size, _init_he_normal_)
            nn.init.normal_(layer.bias, std=0.5 / math.sqrt(input_size))
            self.layers.append(layer)  # type: ignore[attr-defined]

    def forward(
        self,
        x: Tensor,
        dropout_masks: DropoutMasks | None = None,
        frozen: bool = False,
        member_indices: Tensor | None = None,
    ) -> Tensor:
        """Map ``x``, [members, N, in], or [N, in] for all members, to [members, N, out].

        Args:
            x: The inputs.
            dropout_masks: The result of :meth:`sample_dropout_masks`. None disables dropout.
            frozen: Whether the parameters receive no gradient.
            member_indices: The members to evaluate. None selects all.
        """
        for index, layer in enumerate(self.layers):
            weight, bias = (
                (layer.weight.detach(), layer.bias.detach()) if frozen else (layer.weight, layer.bias)
            )
            if member_indices is not None:
                weight, bias = weight.index_select(0, member_indices), bias.index_select(0, member_indices)
            if weight.shape[-1] == 1:  # matmul kernels are slow for a single output column
                x = (x * weight.mT).sum(-1, keepdim=True) + bias
            else:
                x = torch.bmm(x.expand(len(weight), -1, -1), weight) + bias
            if index < len(self.hidden_sizes):
                if dropout_masks is not None:
                    x = x * dropout_masks[index]
                x = x * x.sigmoid()  # unlike with silu, the compiled backward pass reuses the sigmoid
                x = functional.layer_norm(x, x.shape[-1:], eps=self.norm_epsilons[index])
        return x

    def sample_dropout_masks(self, row_count: int, rng: torch.Generator) -> list[Tensor]:
        """Sample the masks of one forward pass on ``row_count`` rows."""
        return [
            sample_dropout_mask((self.member_count, row_count, size), rate, rng)
            for size, rate in zip(self.hidden_sizes, self.dropout_rates, strict=True)
        ]


def sample_dropout_mask(shape: tuple[int, ...], rate: float, rng: torch.Generator) -> Tensor:
    """Sample a mask of ``shape`` whose elements are 0 with probability ``rate``, else 1 / (1 − ``rate``).

    It samples the geometric gaps between the zeros. On a CPU, one random number per element would take as
    long as the network's matmuls.
    """
    element_count = math.prod(shape)
    expected_count = rate * element_count
    gap_count = math.ceil(expected_count + 8 * math.sqrt(expected_count) + 16)  # too few with p < 1e-15
    quantiles = torch.rand(gap_count, generator=rng, device=rng.device, dtype=torch.float64)
    gaps = ((-quantiles).log1p() / math.log1p(-rate)).long() + 1
    dropped_indices = (gaps.cumsum(0) - 1).clamp(max=element_count)  # the extra element takes overflows
    mask = torch.full((element_count + 1,), 1 / (1 - rate), device=rng.device)
    return mask.index_fill_(0, dropped_indices, 0)[:-1].view(shape)


def _init_he_normal_(weight: Tensor) -> Tensor:
    return nn.init.normal_(weight, std=math.sqrt(2 / len(weight)))
