"""Xavier initialization of whole networks, in place, and shrink-and-perturb (arXiv 1910.08475)."""

from collections.abc import Set

import torch
from torch import Tensor, nn

from modules.networks.heads.dueling import NoisyLinear


@torch.no_grad()
def shrink_and_perturb_(
    network: nn.Module,
    shrink_factor: float,
    rng: torch.Generator | None,
    target: nn.Module | None = None,
    excluded: Set[nn.Parameter] = frozenset(),
) -> None:
    """Set each trainable parameter of ``network`` to ρ·old + (1 − ρ)·initial, without reallocating it.

    A weight's initial value is Xavier-uniform, a bias's is 0, and a normalization scale's is 1. A noisy
    layer's σ has that of its constructor. Any other vector or scalar is left unchanged.

    Args:
        network: The network whose parameters are changed, unless ``target`` is given.
        shrink_factor: The fraction ρ of the old values that is kept.
        rng: A generator on the parameters' device. None is the global generator.
        target: A frozen copy of ``network``, whose corresponding parameters are changed instead.
        excluded: Parameters of ``network`` to leave unchanged.
    """
    initial_sigmas = {
        parameter: value
        for layer in network.modules()
        if isinstance(layer, NoisyLinear) and layer.noisy
        for parameter, value in zip(layer.sigma.parameters(), layer.initial_sigmas, strict=True)
    }
    destinations = (network if target is None else target).parameters()
    for (name, parameter), destination in zip(network.named_parameters(), destinations, strict=True):
        if not parameter.requires_grad or parameter in excluded:
            continue
        if parameter in initial_sigmas:
            initial_value = torch.full_like(destination, initial_sigmas[parameter])
        else:
            initial_value = _sample_initial_value(name, destination, rng)
        destination.lerp_(initial_value, 1 - shrink_factor)


def init_xavier_network_[Network: nn.Module](network: Network) -> Network:
    """Give ``network`` the initial values of :func:`shrink_and_perturb_`, and return it."""
    shrink_and_perturb_(network, shrink_factor=0.0, rng=None)
    return network


def _sample_initial_value(name: str, parameter: Tensor, rng: torch.Generator | None) -> Tensor:
    if parameter.ndim > 1:  # sampled contiguously, so that the values do not depend on the memory format
        return nn.init.xavier_uniform_(parameter.new_empty(parameter.shape), generator=rng)
    if name.endswith("bias"):
        return torch.zeros_like(parameter)
    return torch.ones_like(parameter) if name.endswith("weight") else parameter
