"""An update's metrics, which stay on the device until the host needs them."""

import torch
from torch import Tensor

from datamodules import ranks

Metrics = dict[str, Tensor]


def pack_metrics(metrics: Metrics) -> Tensor:
    """Return the values of ``metrics`` as one vector, averaged over the ranks."""
    values = torch.stack([value.detach() for value in metrics.values()])
    ranks.all_reduce_mean_([values])
    return values


def read_metrics(metrics: Metrics) -> dict[str, float]:
    """Copy ``metrics`` to the host, with one synchronization."""
    return dict(zip(metrics, pack_metrics(metrics).cpu().numpy(), strict=True)) if metrics else {}
