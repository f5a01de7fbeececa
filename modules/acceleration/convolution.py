"""Convolution, bias and ReLU as one cuDNN kernel, with channel counts aligned for tensor cores."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANNEL_MULTIPLE = 8
"""Tensor cores require channel counts that are multiples of this."""


def conv2d_relu(layer: nn.Module, images: Tensor) -> Tensor:
    """Return ReLU(layer(images)) for a square convolution without padding, in the dtype of ``images``."""
    assert isinstance(layer, nn.Conv2d) and layer.bias is not None
    weight, stride = layer.weight, layer.stride[0]
    if images.shape[1] % CHANNEL_MULTIPLE:
        # A strided convolution equals one of stride 1 over stride × stride blocks, with more channels.
        output_size = (images.shape[-1] - weight.shape[-1]) // stride + 1
        kernel_size = -(-weight.shape[-1] // stride)
        images = _space_to_depth(images, stride, output_size + kernel_size - 1)
        weight, stride = _space_to_depth(weight, stride, kernel_size), 1
    images, weight = (
        x.to(images.dtype).contiguous(memory_format=torch.channels_last) for x in (images, weight)
    )
    return _fused_conv2d_relu(images, weight, layer.bias.to(images.dtype), stride)


def _space_to_depth(x: Tensor, block_size: int, block_count: int) -> Tensor:
    """Zero-pad or crop ``x``, [N, C, H, W], to ``block_count``² blocks, moved into aligned channels."""
    padding = block_count * block_size - x.shape[-1]
    x = functional.pad(x, (0, padding, 0, padding)) if padding else x
    blocks = x.unflatten(3, (block_count, block_size)).unflatten(2, (block_count, block_size))
    folded = blocks.permute(0, 2, 4, 1, 3, 5).flatten(3)
    return functional.pad(folded, (0, -folded.shape[-1] % CHANNEL_MULTIPLE)).permute(0, 3, 1, 2)


@torch.library.custom_op("roundtrip::conv2d_relu", mutates_args=())
def _fused_conv2d_relu(images: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    if images.is_cuda and images.dtype != torch.float64:
        outputs = torch.cudnn_convolution_relu(images, weight, bias, (stride, stride), (0, 0), (1, 1), 1)
    else:
        outputs = functional.conv2d(images, weight, bias, stride).relu_()
    return outputs.contiguous(memory_format=torch.channels_last)


@_fused_conv2d_relu.register_fake
def _infer_output(images: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    return functional.conv2d(images, weight, bias, stride).contiguous(memory_format=torch.channels_last)


def _save_tensors(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
    images, weight, _, ctx.stride = inputs
    ctx.save_for_backward(images, weight, output)


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
    images, weight, output = ctx.saved_tensors
    gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
    geometry = (ctx.stride, ctx.stride), (0, 0), (1, 1), False, (0, 0), 1
    image_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
        gradient, images, weight, None, *geometry, (ctx.needs_input_grad[0], True, False)
    )
    return image_gradient, weight_gradient, gradient.sum((0, 2, 3)), None


_fused_conv2d_relu.register_autograd(_compute_gradients, setup_context=_save_tensors)
