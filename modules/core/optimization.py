"""Optimizer steps, gradient clipping and target network updates."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import ranks


def get_unique_parameters(*modules: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of ``modules``, with each shared parameter listed once."""
    return list(dict.fromkeys(parameter for module in modules for parameter in module.parameters()))


class _Adam(torch.optim.Adam):
    def _accelerator_graph_capture_health_check(self) -> None:
        """Skip a check that :func:`make_adam` makes redundant, and that queries the driver on every step."""


def make_adam(parameters: Iterable[Any], device: torch.device, **settings: Any) -> torch.optim.Adam:
    """Return a fused Adam for ``parameters`` on ``device``, which a CUDA graph can capture."""
    return _Adam(parameters, fused=device.type != "meta", capturable=device.type == "cuda", **settings)


def set_learning_rate(group: dict[str, Any], rate: Tensor) -> None:
    """Copy ``rate`` into the learning rate tensor of an optimizer's ``group``, which a graph reads."""
    group["lr"] = group["lr"].to(rate.device)  # a checkpoint restores it on the CPU
    group["lr"].copy_(rate)


def get_optimizer_parameters(optimizer: torch.optim.Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def backward_and_step(
    loss: Tensor,
    optimizer: torch.optim.Optimizer,
    clip_groups: Sequence[list[nn.Parameter]] = (),
    max_grad_norm: float | None = 10.0,
) -> Tensor:
    """Backpropagate ``loss`` into the parameters of ``optimizer`` only, and call :func:`clip_and_step`."""
    optimizer.zero_grad()
    loss.backward(inputs=get_optimizer_parameters(optimizer))
    return clip_and_step(optimizer, clip_groups, max_grad_norm)


def set_gradients(parameters: Iterable[nn.Parameter], gradients: Iterable[Tensor]) -> None:
    """Assign ``gradients`` that were compiled with their loss, which is faster for small networks."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.contiguous()


def clip_and_step(
    optimizer: torch.optim.Optimizer,
    clip_groups: Sequence[list[nn.Parameter]] = (),
    max_grad_norm: float | None = 10.0,
) -> Tensor:
    """Average the gradients over the ranks, clip them and step ``optimizer``. Return their unclipped norm.

    The gradient of each group in ``clip_groups`` is clipped in turn to ``max_grad_norm``, unless it is None.
    """
    gradients = {
        parameter: parameter.grad
        for parameter in get_optimizer_parameters(optimizer)
        if parameter.grad is not None
    }
    ranks.all_reduce_mean_(list(gradients.values()))
    norms = dict(zip(gradients, torch._foreach_norm(list(gradients.values())), strict=True))
    total_norm = torch.stack(list(norms.values())).norm()
    for group in clip_groups:
        if max_grad_norm and (parameters := [parameter for parameter in group if parameter in gradients]):
            group_norms = [norms[parameter] for parameter in parameters]
            factor = (max_grad_norm / (torch.stack(group_norms).norm() + 1e-6)).clamp(max=1)
            # Scaling the norms too saves recomputing them for the next group.
            torch._foreach_mul_([*(gradients[parameter] for parameter in parameters), *group_norms], factor)
    optimizer.step()
    return total_norm


def make_frozen_copy[Network: nn.Module](network: Network) -> Network:
    return deepcopy(network).requires_grad_(False)


@torch.no_grad()
def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Apply the Polyak update ``target`` ← (1 − ``tau``)·``target`` + ``tau``·``online``."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)
