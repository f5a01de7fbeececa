"""Winograd convolution for an encoder's large feature maps, which are split into overlapping tiles."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.acceleration.kernels import get_kernel_settings
from modules.acceleration.winograd import (
    TILE_SIZE,
    get_transform_matrices,
    transform_spatial_axes,
    transform_weight,
)

MIN_CHANNEL_COUNT = 64
"""With fewer channels, the input and output transforms cost more time than the tiled convolution saves."""

MIN_TILES_PER_THREAD = 200
"""With fewer tiles per thread in a batch, the weight transform costs more time than is saved."""

CHUNK_TILES_PER_THREAD = 72
"""Tiles per thread in one chunk of a batch, chosen so that all intermediate tensors fit in the cache."""


def conv2d_relu_tiled(layer: nn.Module, images: Tensor) -> Tensor:
    """Return ReLU(layer(images)) for an unpadded convolution, using Winograd tiles if they are faster."""
    assert isinstance(layer, nn.Conv2d)
    if not _should_use_winograd(layer, images, images.shape[-1] - 2):
        weight, bias = (parameter.to(images.dtype) for parameter in layer.parameters())
        return functional.conv2d(images, weight, bias, layer.stride).relu_()
    return _convolve_tiles(layer, images.permute(0, 2, 3, 1)).relu_().permute(0, 3, 1, 2)


def conv2d_padded(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Return ``layer(images)`` for square images and padding 1, using Winograd tiles if they are faster."""
    if get_kernel_settings().gpu_kernels or not _should_use_winograd(layer, images, images.shape[-1]):
        return layer(images)
    padded = functional.pad(images.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    return _convolve_tiles(layer, padded).permute(0, 3, 1, 2)


def _convolve_tiles(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Apply ``layer`` without padding to ``images``, [N, size, size, C]."""
    # Without padding, the convolution is the adjoint of the polynomial product.
    input_evaluation, kernel_evaluation, interpolation = (
        images.new_tensor(matrix) for matrix in get_transform_matrices(TILE_SIZE)
    )
    return _TiledConvolution.apply(
        images,
        layer.bias,
        transform_weight(layer.weight, kernel_evaluation),
        interpolation.T.contiguous(),
        input_evaluation.T.contiguous(),
    )


def _should_use_winograd(layer: nn.Conv2d, images: Tensor, output_size: int) -> bool:
    is_supported = images.device.type == "cpu" and layer.kernel_size == (3, 3) and layer.stride == (1, 1)
    if not is_supported or min(layer.in_channels, layer.out_channels) < MIN_CHANNEL_COUNT:
        return False
    if torch.compiler.is_exporting():  # the choice would fix the batch size
        return False
    images_per_thread, remainder = divmod(len(images), torch.get_num_threads())
    tiles_per_image = (output_size // TILE_SIZE) ** 2
    return not remainder and images_per_thread * tiles_per_image >= MIN_TILES_PER_THREAD


class _TiledConvolution(torch.autograd.Function):
    """A custom backward, since autograd would save the tiles (twice the input's size) and sum them slowly.

    Every intermediate tensor has a leading axis with one group per thread, so that a tile stays in the cache
    of one core.
    """

    @staticmethod
    def forward(
        ctx: Any,
        images: Tensor,
        bias: Tensor,
        weight: Tensor,
        input_transform: Tensor,
        output_transform: Tensor,
    ) -> Tensor:
        output_size, group_count = images.shape[1] - 2, torch.get_num_threads()
        ctx.save_for_backward(images, weight, input_transform, output_transform)
        ctx.group_count, weight = group_count, weight.repeat(group_count, 1, 1)
        outputs = images.new_empty(len(images), output_size, output_size, len(bias))
        for chunk in _get_chunk_slices(outputs, group_count):
            points = transform_spatial_axes(
                input_transform, _extract_tiles(images[chunk], group_count, overlap=2)
            )
            tiles = transform_spatial_axes(output_transform, _multiply_channels(points, weight))
            torch.add(_overlap_add(tiles, output_size), bias, out=outputs[chunk])
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (images, weight, input_transform, output_transform), group_count = ctx.saved_tensors, ctx.group_count
        weight = weight.repeat(group_count, 1, 1)
        image_gradient, weight_gradient = torch.empty_like(images), torch.zeros_like(weight)
        for chunk in _get_chunk_slices(gradient, group_count):
            point_gradient = transform_spatial_axes(
                output_transform.T.contiguous(), _extract_tiles(gradient[chunk], group_count, overlap=0)
            )
            points = transform_spatial_axes(
                input_transform, _extract_tiles(images[chunk], group_count, overlap=2)
            )
            weight_gradient.baddbmm_(
                _reshape_for_bmm(points, weight).mT, _reshape_for_bmm(point_gradient, weight)
            )
            tile_gradient = transform_spatial_axes(
                input_transform.T.contiguous(), _multiply_channels(point_gradient, weight.mT)
            )
            image_gradient[chunk] = _overlap_add(tile_gradient, images.shape[1])
        weight_gradient = weight_gradient.unflatten(0, (group_count, -1)).sum(0)
        return image_gradient, gradient.flatten(0, 2).sum(0), weight_gradient, None, None


def _get_chunk_slices(outputs: Tensor, group_count: int) -> list[slice]:
    tiles_per_image = math.ceil(outputs.shape[1] / TILE_SIZE) ** 2
    chunk_size = group_count * max(1, CHUNK_TILES_PER_THREAD // tiles_per_image)
    return [slice(start, start + chunk_size) for start in range(0, len(outputs), chunk_size)]


def _extract_tiles(images: Tensor, group_count: int, overlap: int) -> Tensor:
    """Zero-pad ``images``, [N, size, size, C], and split each into T × T tiles that share ``overlap`` pixels.

    Returns:
        The tiles, [group_count, rows, columns, N / group_count, T, T, C].
    """
    if padding := (overlap - images.shape[1]) % TILE_SIZE:
        images = functional.pad(images, (0, 0, 0, padding, 0, padding))
    tiles = images.unfold(1, TILE_SIZE + overlap, TILE_SIZE).unfold(2, TILE_SIZE + overlap, TILE_SIZE)
    return tiles.unflatten(0, (group_count, -1)).permute(0, 5, 6, 1, 2, 3, 4).contiguous()


def _overlap_add(tiles: Tensor, size: int) -> Tensor:
    """Sum ``tiles`` into images, [N, size, size, C]. This is the adjoint of :func:`_extract_tiles`."""
    tiles = tiles.permute(0, 3, 4, 1, 5, 2, 6)
    group_count, image_count, grid_size, tile_height, _, _, channel_count = tiles.shape
    if tile_height > TILE_SIZE:
        summed = tiles.new_zeros(
            group_count, image_count, grid_size + 1, TILE_SIZE, grid_size + 1, TILE_SIZE, channel_count
        )
        for row, column in product((0, 1), (0, 1)):
            top, left = row * TILE_SIZE, column * TILE_SIZE
            quadrant = tiles[..., top : top + TILE_SIZE, :, left : left + TILE_SIZE, :]
            height, width = quadrant.shape[3], quadrant.shape[5]
            summed[..., row : row + grid_size, :height, column : column + grid_size, :width, :] += quadrant
        tiles = summed
    return tiles.contiguous().flatten(4, 5).flatten(2, 3).flatten(0, 1)[:, :size, :size]


def _reshape_for_bmm(points: Tensor, weight: Tensor) -> Tensor:
    """Reshape ``points`` to [groups · points², tiles, channels], with the batch size of ``weight``."""
    return points.reshape(len(weight), -1, points.shape[-1])


def _multiply_channels(points: Tensor, weight: Tensor) -> Tensor:
    """Multiply the channels of ``points`` by the matrix that ``weight`` holds for each sample point."""
    return torch.bmm(_reshape_for_bmm(points, weight), weight).view(*points.shape[:-1], -1)
