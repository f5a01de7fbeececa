"""The image encoder and decoder of PlaNet and Dreamer. Images are channels-last: [N, size, size, C].

The layers are the authors' at 64×64 pixels. Another image size has as many layers of stride 2 as fit.
"""

from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.networks.encoders import ConvStack
from modules.networks.initializers import init_xavier_

MIN_IMAGE_SIZE = 8
ENCODER_KERNEL_SIZE = 4
MAX_DECODER_KERNEL_SIZE = 6


class FrameEncoder(nn.Module):
    """4×4 convolutions of stride 2 with ReLUs. The first has ``filters`` channels, and each doubles them."""

    def __init__(self, channel_count: int, image_size: int, filters: int) -> None:
        super().__init__()
        widths, size = list[int](), image_size
        while size >= ENCODER_KERNEL_SIZE:
            widths.append(filters * 2 ** len(widths))
            size = (size - ENCODER_KERNEL_SIZE) // 2 + 1
        kernels, strides = [ENCODER_KERNEL_SIZE] * len(widths), [2] * len(widths)
        self.convs = ConvStack(channel_count, image_size, widths, kernels, strides)
        for layer in self.convs.layers:
            assert isinstance(layer, nn.Conv2d)
            init_xavier_(layer)
        self.output_dim = prod(self.convs.output_shape)

    def forward(self, images: Tensor) -> Tensor:
        """Return the embeddings, [..., ``output_dim``], of ``images``, [..., size, size, C]."""
        feature_maps = self.convs(images.flatten(0, -4).permute(0, 3, 1, 2))
        return feature_maps.reshape(*images.shape[:-3], self.output_dim)


class FrameDecoder(nn.Module):
    """A linear layer to a 1×1 map of 32·``filters`` channels, and transposed convolutions of stride 2.

    Each convolution but the last is followed by a ReLU. Their widths halve, down to ``filters``.
    """

    def __init__(self, input_dim: int, channel_count: int, image_size: int, filters: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.linear = init_xavier_(nn.Linear(input_dim, 32 * filters))
        self.layers = nn.ModuleList()
        size, out_channels = image_size, channel_count
        while size > MAX_DECODER_KERNEL_SIZE:
            kernel_size, in_channels = MAX_DECODER_KERNEL_SIZE - size % 2, filters * 2 ** len(self.layers)
            self.layers.insert(0, _make_transposed_conv(in_channels, out_channels, kernel_size))
            size, out_channels = (size - kernel_size) // 2 + 1, in_channels
        self.layers.insert(0, _make_transposed_conv(self.linear.out_features, out_channels, size))

    def forward(self, features: Tensor) -> Tensor:
        """Return the images, [..., size, size, C], for ``features``, [..., ``input_dim``]."""
        first_layer, *hidden_layers, last_layer = self.layers
        x = _apply_to_single_pixel(first_layer, self.linear(features.flatten(0, -2)))
        for layer in hidden_layers:
            x = layer(x).relu_()
        images = _apply_as_subpixel_conv(last_layer, x)
        if self.image_size % 2:
            images = images[:, :-1, :-1]
        return images.unflatten(0, features.shape[:-1])


def _make_transposed_conv(in_channels: int, out_channels: int, kernel_size: int) -> nn.Module:
    layer = nn.ConvTranspose2d(in_channels, out_channels, kernel_size, stride=2)
    return init_xavier_(layer).to(memory_format=torch.channels_last)


def _apply_to_single_pixel(layer: nn.Module, pixels: Tensor) -> Tensor:
    """Return ReLU(``layer``) of 1×1 maps, ``pixels`` [N, C], as one matmul, which is several times faster."""
    weight, bias = layer.parameters()
    _, channel_count, size, _ = weight.shape
    outputs = torch.addmm(bias.repeat(size**2), pixels, weight.permute(0, 2, 3, 1).flatten(1)).relu_()
    return outputs.unflatten(1, (size, size, channel_count)).permute(0, 3, 1, 2)


def _apply_as_subpixel_conv(layer: nn.Module, x: Tensor) -> Tensor:
    """Return ``layer(x)``, channels-last, as a 3×3 convolution that computes each 2×2 block of pixels.

    Convolution kernels are slow for 3 output channels, and this has 12. A 5×5 kernel adds a row and a column.
    """
    weight, bias = layer.parameters()
    padding = MAX_DECODER_KERNEL_SIZE - weight.shape[-1]
    taps = functional.pad(weight, (0, padding, 0, padding)).unflatten(3, (3, 2)).unflatten(2, (3, 2))
    weight = taps.flip(2, 4).permute(3, 5, 1, 0, 2, 4).flatten(0, 2)
    blocks = functional.conv2d(x, weight, bias.repeat(4), padding=2).permute(0, 2, 3, 1)
    return blocks.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)
