"""The policy and the critics of Soft Actor-Critic."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.networks.initializers import LinearInitializer, init_orthogonal_linear_
from modules.networks.mlp import EnsembleLinear, interleave_activations, make_mlp


class GaussianPolicy(nn.Module):
    """π(a | z): a diagonal Gaussian, squashed by tanh. A scaled tanh also bounds log σ to [−10, 2].

    Args:
        input_dim: The size of z.
        hidden_dim: The width of both hidden layers.
        action_dim: The size A of an action.
        initializer: Applied to each linear layer.
        exact_log_density: Whether the log-density uses the exact derivative of tanh, or adds 1e-6 to it.
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        action_dim: int,
        initializer: LinearInitializer = init_orthogonal_linear_,
        exact_log_density: bool = False,
    ) -> None:
        super().__init__()
        self.mlp = make_mlp((input_dim, hidden_dim, hidden_dim, 2 * action_dim), initializer)
        self.exact_log_density = exact_log_density

    def forward(self, z: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return actions [N, A] and log-densities [N] for standard normal ``noise``. Zeros give tanh(μ)."""
        mean, log_std = self.compute_mean_and_log_std(self.mlp(z))
        noise = noise.to(z.dtype)
        pre_tanh = mean + log_std.exp() * noise
        log_density = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
        return pre_tanh.tanh(), (log_density - self.compute_log_det_jacobian(pre_tanh)).sum(-1)

    def compute_mean_and_log_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split the ``outputs`` of the MLP into μ and the bounded log σ."""
        mean, unbounded_log_std = outputs.chunk(2, dim=-1)
        return mean, -10 + 6 * (unbounded_log_std.tanh() + 1)

    def compute_log_det_jacobian(self, x: Tensor) -> Tensor:
        """Return log tanh′(x) elementwise, or log(tanh′(x) + 1e-6) unless ``exact_log_density`` is set."""
        if self.exact_log_density:
            return 2 * (math.log(2) - x - functional.softplus(-2 * x))
        return ((1 - x.tanh().square()).relu() + 1e-6).log()


class ClippedGaussianPolicy(GaussianPolicy):
    """The policy of the state-based agents, whose log σ is clipped to [−20, 2]."""

    def compute_mean_and_log_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, unbounded_log_std = outputs.chunk(2, dim=-1)
        return mean, unbounded_log_std.clamp(-20, 2)


class TwinCritic(nn.Module):
    """The two Q-networks of clipped double Q-learning, as one ensemble."""

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        action_dim: int,
        initializer: Callable[[Tensor], Tensor] = nn.init.orthogonal_,
    ) -> None:
        super().__init__()
        sizes = (input_dim + action_dim, hidden_dim, hidden_dim, 1)
        self.mlp = interleave_activations([EnsembleLinear(2, *pair, initializer) for pair in pairwise(sizes)])

    def forward(self, z: Tensor, action: Tensor, frozen: bool = False) -> Tensor:
        """Return Q1(z, a) and Q2(z, a), [2, N]. If ``frozen``, the parameters receive no gradient."""
        x = torch.cat([z, action], dim=-1).expand(2, -1, -1)
        for layer in self.mlp:
            x = layer(x, frozen) if isinstance(layer, EnsembleLinear) else layer(x)
        return x.squeeze(-1)
