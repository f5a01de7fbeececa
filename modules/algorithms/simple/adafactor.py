"""Adafactor (Shazeer and Stern, arXiv 1804.04235), in a form that a CUDA graph can capture."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

SQUARED_GRADIENT_EPSILON = 1e-30
MIN_PARAMETER_SCALE = 1e-3
DECAY_EXPONENT = -0.8


class Adafactor(torch.optim.Optimizer):
    """Adafactor without momentum. Each update is clipped to a root mean square of 1.

    A convolution's second moments are factored over its input and output channels, for each kernel position.
    ``torch.optim.Adafactor`` factors the kernel axes instead, and reads tensor values on the host.

    Args:
        parameters: The parameters to optimize.
        lr: The step size, relative to the root mean square of each parameter.
        warmup_updates: The number of steps over which the step size rises linearly from 0.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float, warmup_updates: float) -> None:
        super().__init__(parameters, {"lr": lr, "warmup_updates": warmup_updates})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient, after calling ``closure``, whose result is returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # The group's step count is in the state of its first parameter, so that it is checkpointed.
            first_parameter = group["params"][0]
            if "update_count" not in (state := self.state[first_parameter]):
                state["update_count"] = first_parameter.new_zeros(())
            update_count = state["update_count"]
            step_size = group["lr"] * (update_count / group["warmup_updates"]).clamp(max=1)
            moment_weight = update_count.add_(1) ** DECAY_EXPONENT
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self._normalize_gradient(parameter, parameter.grad, moment_weight)
                    scale = _compute_rms(parameter).clamp(min=MIN_PARAMETER_SCALE)
                    factor = step_size * scale / _compute_rms(direction).clamp(min=1)
                    parameter.addcmul_(direction, factor, value=-1)
        return loss

    def _normalize_gradient(self, parameter: Tensor, gradient: Tensor, moment_weight: Tensor) -> Tensor:
        """Move the moments of ``parameter`` by ``moment_weight``, and divide ``gradient`` by their root."""
        state, squares = self.state[parameter], gradient.square()

        def update_moment(name: str, values: Tensor) -> Tensor:
            if name not in state:
                state[name] = torch.zeros_like(values)
            return state[name].lerp_(values + SQUARED_GRADIENT_EPSILON, moment_weight)

        if gradient.ndim < 2:
            return gradient * update_moment("moment", squares).rsqrt()
        row_moment = update_moment("row_moment", squares.mean(1, keepdim=True))
        column_moment = update_moment("column_moment", squares.mean(0, keepdim=True))
        row_factor = (row_moment / row_moment.mean(0, keepdim=True)).rsqrt()
        return torch.mul(gradient, row_factor, out=squares).mul_(column_moment.rsqrt())


def _compute_rms(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values) / values.numel() ** 0.5
