"""Winograd convolution with 3×3 kernels on a CPU, which needs a fifth of the multiplications.

A convolution is a polynomial product, which is computed by evaluation at sample points, pointwise
multiplication and interpolation (Toom-Cook; for networks, Lavin and Gray, arXiv 1509.09308). A 7×7 feature
map needs 9×9 points, so 81 matmuls over the channels replace 441. The result equals the direct convolution up
to rounding in float64, and to about 4e-5 in float32.

Feature maps are [rows, columns, N, channels]. In this layout every stage is one matmul.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from modules.acceleration.cpu_backend import is_onednn_matmul_enabled

TILE_SIZE = 7
"""The largest height and width to transform. The rounding error grows quickly with the number of points."""


class WinogradKernel(NamedTuple):
    """A convolution weight evaluated at the sample points, with the transforms of its input and output."""

    weight: Tensor  # [points², in, out]
    input_transform: Tensor  # [points, size]
    output_transform: Tensor  # [size, points]


def prepare_kernel(weight: Tensor, size: int) -> WinogradKernel | Tensor:
    """Transform ``weight``, [out, in, 3, 3], for :func:`apply_convolution` on ``size`` × ``size`` inputs.

    Return ``weight`` unchanged if ``size`` exceeds ``TILE_SIZE``, or on a GPU, where cuDNN selects the
    algorithm.
    """
    if weight.device.type != "cpu" or size > TILE_SIZE:
        return weight
    input_evaluation, kernel_evaluation, interpolation = (
        weight.new_tensor(matrix) for matrix in get_transform_matrices(size)
    )
    transformed_weight = transform_weight(weight, kernel_evaluation.flip(1))
    # With padding 1, the first and last coefficients of the product lie outside the output.
    return WinogradKernel(transformed_weight, input_evaluation, interpolation[1:-1])


def apply_convolution(x: Tensor, kernel: WinogradKernel | Tensor) -> Tensor:
    """Convolve ``x`` with ``kernel``, using stride 1, zero padding 1 and no bias."""
    if isinstance(kernel, Tensor):
        return functional.conv2d(x.permute(2, 3, 0, 1), kernel, padding=1).permute(2, 3, 0, 1)
    x = _transform_single_group(kernel.input_transform, x)
    x = torch.bmm(x.flatten(0, 1), kernel.weight).unflatten(0, x.shape[:2])
    return _transform_single_group(kernel.output_transform, x)


def transform_weight(weight: Tensor, kernel_evaluation: Tensor) -> Tensor:
    """Apply ``kernel_evaluation``, [points, 3], to ``weight``: [out, in, 3, 3] → [points², in, out]."""
    values = torch.kron(kernel_evaluation, kernel_evaluation) @ weight.permute(2, 3, 1, 0).reshape(9, -1)
    return values.unflatten(1, (weight.shape[1], weight.shape[0]))


def transform_spatial_axes(matrix: Tensor, feature_maps: Tensor) -> Tensor:
    """Multiply ``feature_maps``, [groups, rows, columns, ...], by ``matrix`` along rows and along columns."""
    group_count, _, column_count, *trailing_shape = feature_maps.shape
    x = torch.bmm(matrix.expand(group_count, -1, -1), feature_maps.flatten(2))
    x = x.view(group_count * len(matrix), column_count, -1)
    x = torch.bmm(matrix.expand(len(x), -1, -1), x)
    return x.view(group_count, len(matrix), len(matrix), *trailing_shape)


def _transform_single_group(matrix: Tensor, x: Tensor) -> Tensor:
    """Compute :func:`transform_spatial_axes` for ``x``, [rows, columns, ...].

    MKL is faster with transposed operands, which oneDNN would copy.
    """
    if is_onednn_matmul_enabled():
        return transform_spatial_axes(matrix, x.unsqueeze(0)).squeeze(0)
    result = x.flatten(2)
    for _ in range(2):
        result = torch.bmm(matrix.expand(result.shape[1], -1, -1), result.transpose(0, 1))
    return result.unflatten(2, x.shape[2:])


@torch.compiler.assume_constant_result
def get_transform_matrices(size: int) -> tuple[list[list[float]], ...]:
    """Return the matrices that evaluate ``size`` and 3 coefficients, and that interpolate ``size`` + 2."""
    return _compute_transform_matrices(size)


@cache
def _compute_transform_matrices(size: int) -> tuple[list[list[float]], ...]:
    # Evenly spaced points on the projective line keep the interpolation well conditioned.
    point_count = size + 2
    angles = np.pi * np.arange(point_count)[:, None] / point_count

    def make_vandermonde_matrix(coefficient_count: int) -> np.ndarray:
        powers = np.arange(coefficient_count)
        return np.sin(angles) ** powers * np.cos(angles) ** powers[::-1]

    interpolation = np.linalg.inv(make_vandermonde_matrix(point_count))
    return make_vandermonde_matrix(size).tolist(), make_vandermonde_matrix(3).tolist(), interpolation.tolist()
