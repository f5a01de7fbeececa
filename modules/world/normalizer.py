"""Per-feature standardization."""

import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Standardizes features with the mean and standard deviation from the last :meth:`fit_statistics`."""

    mean: Tensor
    std: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("std", torch.ones(feature_count))

    def fit_statistics(self, data: Tensor) -> None:
        """Set ``mean`` and ``std`` from ``data``, [N, features]. A constant feature gets a ``std`` of 1."""
        std, mean = torch.std_mean(data, 0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_(std.where(std >= 1e-12, 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def undo_normalization(self, x: Tensor) -> Tensor:
        return self.mean.addcmul(x, self.std)
