"""SLAC's image encoder and decoder: stride-2 convolutions with leaky ReLUs, on channels-last feature maps."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.acceleration.kernels import get_kernel_settings
from modules.networks.augmentation import CHUNK_ELEMENT_COUNT
from modules.networks.initializers import init_xavier_

NEGATIVE_SLOPE = 0.2
KERNEL_SIZES = (5, 3, 3, 3)


class LeakyEncoder(nn.Module):
    """Four padded stride-2 convolutions, and one whose kernel covers the remaining feature map.

    Args:
        image_shape: The channels, height and width of an image.
        filters: The number of channels of the first convolution. Each of the next three doubles it.
        feature_dim: The size of the output.
    """

    def __init__(self, image_shape: tuple[int, ...], filters: int, feature_dim: int) -> None:
        super().__init__()
        shapes = _list_feature_map_shapes(image_shape, filters)
        self.convs = nn.ModuleList(
            init_xavier_(nn.Conv2d(input_shape[0], output_shape[0], kernel_size, 2, kernel_size // 2))
            for (input_shape, output_shape), kernel_size in zip(pairwise(shapes), KERNEL_SIZES, strict=True)
        )
        self.output_conv = init_xavier_(nn.Conv2d(shapes[-1][0], feature_dim, shapes[-1][1:]))
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Encode uint8 ``images``, [..., C, H, W], as features, [..., feature_dim]."""
        flat_images = images.flatten(0, -4)
        if images.device.type == "cpu" and not torch.compiler.is_compiling():
            chunks = flat_images.chunk(-(-images.numel() // CHUNK_ELEMENT_COUNT))
            feature_maps = torch.cat([self._apply_convs(chunk) for chunk in chunks])
        else:
            feature_maps = self._apply_convs(flat_images)
        # On a CPU, the matrix product is four times as fast as the convolution that it equals.
        weight = _flatten_channels_last(self.output_conv.weight)
        features = functional.linear(feature_maps.to(weight.dtype), weight, self.output_conv.bias)
        return _apply_activation_(features).unflatten(0, images.shape[:-3])

    def _apply_convs(self, images: Tensor) -> Tensor:
        """Return the last feature map of each of ``images``, [N, C, H, W], flattened with channels last."""
        dtype = _get_feature_map_dtype(self.output_conv.weight)
        x = images.to(dtype, memory_format=torch.channels_last).div_(255)
        for conv in self.convs:
            assert isinstance(conv, nn.Conv2d)
            weight, bias = (parameter.to(dtype) for parameter in conv.parameters())
            x = _apply_activation_(functional.conv2d(x, weight, bias, conv.stride, conv.padding))
        return _flatten_channels_last(x)


class LeakyDecoder(nn.Module):
    """The layers of :class:`LeakyEncoder`, transposed. The last one has an activation too.

    Args:
        image_shape: The channels, height and width of an image.
        filters: The number of input channels of the last layer.
        latent_dim: The size of the input.
    """

    def __init__(self, image_shape: tuple[int, ...], filters: int, latent_dim: int) -> None:
        super().__init__()
        shapes = _list_feature_map_shapes(image_shape, filters)
        self.input_conv = init_xavier_(nn.ConvTranspose2d(latent_dim, shapes[-1][0], shapes[-1][1:]))
        self.convs = nn.ModuleList()
        for (output_shape, input_shape), kernel_size in zip(pairwise(shapes), KERNEL_SIZES, strict=True):
            output_padding = 1 - output_shape[1] % 2, 1 - output_shape[2] % 2
            conv = nn.ConvTranspose2d(
                input_shape[0], output_shape[0], kernel_size, 2, kernel_size // 2, output_padding
            )
            self.convs.insert(0, init_xavier_(conv))
        self.to(memory_format=torch.channels_last)

    def forward(self, latents: Tensor) -> Tensor:
        """Decode ``latents``, [..., latent_dim], as images on the scale of [0, 1], [..., C, H, W]."""
        input_weight, input_bias = self.input_conv.parameters()
        x = latents.flatten(0, -2) @ _flatten_channels_last(input_weight)
        x = _apply_activation_(x.unflatten(1, (*input_weight.shape[2:], -1)) + input_bias)
        dtype = _get_feature_map_dtype(input_weight)
        x = x.permute(0, 3, 1, 2).to(dtype)
        for conv in self.convs:
            assert isinstance(conv, nn.ConvTranspose2d) and not isinstance(conv.padding, str)
            weight, bias = (parameter.to(dtype) for parameter in conv.parameters())
            x = functional.conv_transpose2d(x, weight, bias, conv.stride, conv.padding, conv.output_padding)
            x = _apply_activation_(x)
        return x.to(latents.dtype).unflatten(0, latents.shape[:-1])


def _list_feature_map_shapes(image_shape: tuple[int, ...], filters: int) -> list[tuple[int, int, int]]:
    """Return ``image_shape``, and the channels, height and width after each stride-2 convolution."""
    channels, height, width = image_shape
    shapes = [(channels, height, width)]
    for index in range(len(KERNEL_SIZES)):
        height, width = (height + 1) // 2, (width + 1) // 2
        shapes.append((filters * 2**index, height, width))
    return shapes


def _flatten_channels_last(x: Tensor) -> Tensor:
    """Return ``x``, [N, C, H, W], as [N, H·W·C], which is a view if ``x`` is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1)


def _get_feature_map_dtype(weight: Tensor) -> torch.dtype:
    return torch.bfloat16 if get_kernel_settings().bfloat16 else weight.dtype


def _apply_activation_(x: Tensor) -> Tensor:
    return functional.leaky_relu_(x, NEGATIVE_SLOPE)
