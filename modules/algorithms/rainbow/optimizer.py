"""Rainbow's optimizer: Adam, or AdamW if weights decay."""

from collections.abc import Iterable

import torch
from torch import nn

from modules.core.optimization import make_adam

ADAM_EPSILON = 1.5e-4


def make_optimizer(
    parameters: Iterable[nn.Parameter], device: torch.device, learning_rate: float, weight_decay: float
) -> torch.optim.Adam:
    """Return Adam for the trainable ``parameters``. ``weight_decay`` is decoupled, and skips vectors."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not weight_decay:
        return make_adam(trainable, device, lr=learning_rate, eps=ADAM_EPSILON)
    groups = [
        {
            "params": [parameter for parameter in trainable if parameter.ndim > 1],
            "weight_decay": weight_decay,
        },
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1]},
    ]
    return make_adam(groups, device, lr=learning_rate, eps=ADAM_EPSILON, decoupled_weight_decay=True)


def zero_optimizer_state_(optimizer: torch.optim.Optimizer) -> None:
    """Zero the moments and step counts of ``optimizer`` in place, so that a captured graph stays valid."""
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
