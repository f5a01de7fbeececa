"""XQC's actor and critics: MLPs with batch normalization and unit-norm weight rows."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from datamodules import ranks
from modules.networks.heads.actor_critic import GaussianPolicy

HIDDEN_LAYER_COUNT = 4
BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM = 1e-3, 0.01


class EnsembleBatchNorm(nn.Module):
    """Affine batch normalization of [members, features, N], with separate statistics for each member.

    Unlike in ``nn.BatchNorm1d``, the batch spans all ranks, and the running variance is the biased one.
    """

    running_mean: Tensor
    running_variance: Tensor

    def __init__(self, member_count: int, feature_count: int) -> None:
        super().__init__()
        shape = (member_count, feature_count, 1)
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_variance", torch.ones(shape))

    def forward(self, x: Tensor, batch_statistics: bool) -> Tensor:
        """Normalize ``x``. If ``batch_statistics``, use its own statistics and update the running ones."""
        mean = _compute_batch_mean(x) if batch_statistics else self.running_mean
        centered = x - mean
        variance = _compute_batch_mean(centered.square()) if batch_statistics else self.running_variance
        if batch_statistics:
            self.running_mean.lerp_(mean.detach(), BATCH_NORM_MOMENTUM)
            self.running_variance.lerp_(variance.detach(), BATCH_NORM_MOMENTUM)
        return self.bias.addcmul(centered, self.weight * (variance + BATCH_NORM_EPSILON).rsqrt())


class NormalizedMLP(nn.Module):
    """Independent MLPs on one input: BatchNorm, four times (linear, BatchNorm, ReLU), and a linear layer.

    Activations are [members, features, N], so that BatchNorm reduces over contiguous memory.
    """

    def __init__(self, member_count: int, input_dim: int, hidden_dim: int, output_dim: int) -> None:
        super().__init__()
        sizes = (input_dim, *[hidden_dim] * HIDDEN_LAYER_COUNT, output_dim)
        self.norms = nn.ModuleList(EnsembleBatchNorm(member_count, size) for size in sizes[:-1])
        self.weights = nn.ParameterList(
            torch.stack([nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(member_count)])
            for inputs, outputs in pairwise(sizes)
        )
        self.output_bias = nn.Parameter(torch.zeros(member_count, output_dim, 1))
        self.normalize_weights()

    def forward(
        self, inputs: Tensor, batch_statistics: bool = False, output_rows: slice = slice(None)
    ) -> Tensor:
        """Map ``inputs``, [N, features], to [members, rows, outputs] for the rows ``output_rows``.

        If ``batch_statistics``, all N rows count toward the statistics. Otherwise the running ones are used.
        """
        input_norm, *hidden_norms = self.norms
        *hidden_weights, output_weight = self.weights
        x = input_norm(inputs.T.expand(len(output_weight), -1, -1), batch_statistics)
        for weight, norm in zip(hidden_weights, hidden_norms, strict=True):
            x = norm(weight.bmm(x), batch_statistics).relu_()
        return (output_weight.bmm(x[..., output_rows]) + self.output_bias).mT.contiguous()

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Scale the weight row of each output unit of each linear layer to norm 1."""
        for weight in self.weights:
            weight.div_(torch.linalg.vector_norm(weight, dim=-1, keepdim=True))


class NormalizedPolicy(GaussianPolicy):
    """A tanh-Gaussian policy whose μ and log σ, clipped to [−10, 2], come from a :class:`NormalizedMLP`."""

    def __init__(self, state_dim: int, hidden_dim: int, action_dim: int) -> None:
        super().__init__(1, 1, action_dim, exact_log_density=True)
        self.mlp = nn.Sequential()  # the base class receives the outputs of ``network``
        self.network = NormalizedMLP(1, state_dim, hidden_dim, 2 * action_dim)

    def forward(self, z: Tensor, noise: Tensor, batch_statistics: bool = False) -> tuple[Tensor, Tensor]:
        """Return actions [N, A] and log-densities [N] for the states ``z``. Zero ``noise`` gives tanh(μ)."""
        return super().forward(self.network(z, batch_statistics)[0], noise)

    def compute_mean_and_log_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, unbounded_log_std = outputs.chunk(2, dim=-1)
        return mean, unbounded_log_std.clamp(-10, 2)


def _compute_batch_mean(x: Tensor) -> Tensor:
    """Return the mean of ``x`` over its last axis and over the ranks, whose shards have equal sizes."""
    mean = x.mean(-1, keepdim=True)
    if mean.requires_grad:
        return ranks.differentiable_all_reduce_mean(mean)
    ranks.all_reduce_mean_([mean])
    return mean
