"""Trust-region policy optimization (Schulman et al., arXiv 1502.05477)."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils import parameters_to_vector

from datamodules.runtime.errors import validate_range
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import make_mlp


class NormalPolicy(nn.Module):
    """An unsquashed Gaussian, whose σ is independent of the state and initially 1."""

    def __init__(self, state_dim: int, hidden_dim: int, action_dim: int) -> None:
        super().__init__()
        self.mean = make_mlp((state_dim, hidden_dim, hidden_dim, action_dim), init_xavier_, nn.Tanh())
        *_, output_weight, _ = self.mean.parameters()
        output_weight.detach().mul_(0.01)  # so that the initial mean is near 0 in every state
        self.log_std = nn.Parameter(torch.zeros(action_dim))

    def forward(self, states: Tensor) -> Normal:
        return Normal(self.mean(states), self.log_std.exp(), validate_args=False)


@dataclass(frozen=True)
class TRPO:
    """A natural-gradient step with a backtracking line search.

    Args:
        max_kl: The target mean KL divergence of a step. The line search accepts up to 1.5 times this value.
        cg_iterations: The number of conjugate-gradient iterations that compute the step's direction.
        damping: The constant added to the diagonal of the Fisher matrix.
        backtracks: The number of step sizes in the line search, each half the previous one. If none is
            accepted, the policy is unchanged.
    """

    max_kl: float = 0.01
    cg_iterations: int = 10
    damping: float = 0.1
    backtracks: int = 10

    def __post_init__(self) -> None:
        validate_range(0, max_kl=self.max_kl, damping=self.damping)
        validate_range(1, cg_iterations=self.cg_iterations, backtracks=self.backtracks)

    def step(
        self,
        policy: NormalPolicy,
        states: Tensor,
        actions: Tensor,
        advantages: Tensor,
        entropy_bonus: float = 0,
        fisher_stride: int = 1,
    ) -> Tensor:
        """Update ``policy``, from which ``actions`` were sampled. Return the step's mean KL divergence.

        The Fisher matrix is estimated from every ``fisher_stride``-th row of ``states``.
        """
        parameters = list(policy.parameters())
        with torch.no_grad():
            old_distribution = policy(states)
        old_log_probs = old_distribution.log_prob(actions).sum(-1)

        def compute_surrogate_and_kl() -> tuple[Tensor, Tensor]:
            distribution = policy(states)
            ratios = (distribution.log_prob(actions).sum(-1) - old_log_probs).exp()
            expected_advantage = (ratios * advantages).mean()
            entropy = compute_truncated_normal_entropy(distribution).sum(-1).mean()
            surrogate = expected_advantage + entropy_bonus * entropy
            return surrogate, kl_divergence(old_distribution, distribution).sum(-1).mean()

        surrogate, kl = compute_surrogate_and_kl()
        gradient = _compute_flat_gradient(surrogate, parameters)
        if fisher_stride > 1:
            subset = policy(states[::fisher_stride])
            old_subset = Normal(subset.loc.detach(), subset.scale.detach(), validate_args=False)
            kl = kl_divergence(old_subset, subset).sum(-1).mean()
        kl_gradient = _compute_flat_gradient(kl, parameters, create_graph=True)

        def multiply_by_fisher(vector: Tensor) -> Tensor:
            return _compute_flat_gradient(kl_gradient @ vector, parameters) + self.damping * vector

        direction = solve_conjugate_gradient(multiply_by_fisher, gradient, self.cg_iterations)
        full_step = direction * (2 * self.max_kl / (direction @ multiply_by_fisher(direction))).sqrt()
        with torch.no_grad():
            old_parameters = parameters_to_vector(parameters)
            for backtrack_count in range(self.backtracks):
                _assign_parameters(parameters, old_parameters + full_step / 2**backtrack_count)
                new_surrogate, kl = compute_surrogate_and_kl()
                if kl <= 1.5 * self.max_kl and new_surrogate >= surrogate:
                    return kl
            _assign_parameters(parameters, old_parameters)
        return kl.new_zeros(())


def solve_conjugate_gradient(
    multiply_by_matrix: Callable[[Tensor], Tensor], target: Tensor, iteration_count: int
) -> Tensor:
    """Solve ``multiply_by_matrix(x) = target`` approximately, for a positive definite matrix."""
    x, residual, direction = torch.zeros_like(target), target, target
    for _ in range(iteration_count):
        if (squared_norm := residual @ residual) < 1e-10:
            break
        product = multiply_by_matrix(direction)
        step_size = squared_norm / (direction @ product)
        x, residual = x + step_size * direction, residual - step_size * product
        direction = residual + (residual @ residual) / squared_norm * direction
    return x


def compute_truncated_normal_entropy(normal: Normal, limit: float = 2.0) -> Tensor:
    """Return the entropy of ``normal`` truncated to ±``limit``, which stays bounded as σ grows."""
    low, high = (-limit - normal.loc) / normal.scale, (limit - normal.loc) / normal.scale
    mass = (torch.special.ndtr(high) - torch.special.ndtr(low)).clamp_min(1e-6)
    tail_term = (low * (-low.square() / 2).exp() - high * (-high.square() / 2).exp()) / math.sqrt(2 * math.pi)
    return normal.entropy() + mass.log() + tail_term / (2 * mass)


def _compute_flat_gradient(
    value: Tensor, parameters: Sequence[nn.Parameter], create_graph: bool = False
) -> Tensor:
    gradients = torch.autograd.grad(value, parameters, retain_graph=True, create_graph=create_graph)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _assign_parameters(parameters: Sequence[nn.Parameter], vector: Tensor) -> None:
    """Copy ``vector`` in place. PyTorch's ``vector_to_parameters`` reallocates, which invalidates graphs."""
    chunks = vector.split([parameter.numel() for parameter in parameters])
    for parameter, chunk in zip(parameters, chunks, strict=True):
        parameter.copy_(chunk.view_as(parameter))
