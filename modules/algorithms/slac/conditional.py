"""The conditional distributions of SLAC's latent variable model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn import functional

from modules.networks.initializers import init_xavier_
from modules.networks.leaky_autoencoder import NEGATIVE_SLOPE
from modules.networks.mlp import make_mlp, split_linear

MIN_STD = 1e-5


class ConditionalGaussian(nn.Module):
    """A diagonal Gaussian whose mean and standard deviation are the outputs of an MLP.

    Args:
        input_dim: The total size of the conditioning variables.
        hidden_dim: The width of the two hidden layers.
        output_dim: The dimension of the Gaussian.
    """

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        self.input_layer = init_xavier_(nn.Linear(input_dim, hidden_dim))
        self.activation = nn.LeakyReLU(NEGATIVE_SLOPE)
        self.mlp = make_mlp((hidden_dim, hidden_dim, 2 * output_dim), init_xavier_, self.activation)

    def forward(self, *inputs: Tensor) -> Normal:
        """Return the distribution given ``inputs``, which are concatenated along their last axis."""
        return self._make_distribution(self.input_layer(torch.cat(inputs, dim=-1)))

    def bind_contexts(self, contexts: Tensor) -> list[Callable[[Tensor], Normal]]:
        """Return, for each step t of a recurrence, the function that maps x to ``self(x, contexts[t])``.

        The input layer is applied to all ``contexts``, [T, B, features], at once, before the recurrence.
        """
        latent_weight, projections = split_linear(self.input_layer, contexts)
        transposed_weight = latent_weight.contiguous()
        return [
            partial(self._apply_step, transposed_weight, projection) for projection in projections.unbind()
        ]

    def _apply_step(self, transposed_weight: Tensor, projection: Tensor, latents: Tensor) -> Normal:
        return self._make_distribution(torch.addmm(projection, latents, transposed_weight))

    def _make_distribution(self, preactivations: Tensor) -> Normal:
        mean, unbounded_std = self.mlp(self.activation(preactivations)).chunk(2, dim=-1)
        return Normal(mean, functional.softplus(unbounded_std) + MIN_STD, validate_args=False)


def reparameterize_noise(distribution: Normal, noise: Tensor) -> Tensor:
    """Return the sample of ``distribution`` that corresponds to the standard normal ``noise``."""
    return torch.addcmul(distribution.loc, distribution.scale, noise)
