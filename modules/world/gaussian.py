"""The loss, the variance bounds and the noise of diagonal Gaussians."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def soft_clamp(x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Bound ``x`` between ``low`` and ``high`` with softplus, so that its gradient stays nonzero."""
    return low + functional.softplus(high - functional.softplus(high - x) - low)


def compute_gaussian_nll(mean: Tensor, log_variance: Tensor, target: Tensor) -> Tensor:
    """Return twice the negative log-likelihood of each element of ``target``, up to a constant."""
    return (mean - target).square() * (-log_variance).exp() + log_variance


def sample_normal_like(x: Tensor, rng: torch.Generator) -> Tensor:
    """Sample standard normal noise with the shape, device and dtype of ``x``."""
    return torch.randn(x.shape, generator=rng, device=x.device).to(x.dtype)


def sample_truncated_normal(shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
    """Sample standard normal noise of ``shape``, truncated to [−2, 2]."""
    # Inverse transform sampling: torch.nn.init.trunc_normal_ uses rejection sampling, which is a host read.
    mass = math.erf(2 / math.sqrt(2))
    quantiles = torch.empty(shape, device=rng.device).uniform_(-mass, mass, generator=rng)
    return quantiles.erfinv_().mul_(math.sqrt(2)).clamp_(-2, 2)
