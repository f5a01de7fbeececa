"""Encoders from observations to latents. All feature maps are channels-last: [N, rows, columns, channels]."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.runtime.errors import UserError
from modules.acceleration.convolution import CHANNEL_MULTIPLE, conv2d_relu
from modules.acceleration.kernels import get_kernel_settings
from modules.acceleration.tiling import conv2d_relu_tiled
from modules.networks.custom_encoder import Encoder, EncoderAdapter
from modules.networks.feature_network import FeatureNetwork
from modules.networks.initializers import (
    init_delta_orthogonal_,
    init_orthogonal_conv_,
    init_orthogonal_linear_,
)


class LinearStack(FeatureNetwork):
    """Linear layers for vector observations, each followed by a ReLU. The output is a 1×1 feature map."""

    is_flat = True

    def __init__(self, in_features: int, widths: Sequence[int]) -> None:
        super().__init__()
        if min(widths, default=0) < 1:
            raise UserError(f"The encoder requires positive layer widths, but got filters={list(widths)}.")
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([in_features, *widths]))
        self.output_shape = (1, 1, widths[-1])

    def forward(self, states: Tensor) -> Tensor:
        for layer in self.layers:
            states = layer(states).relu_()
        return states[:, None, None]


class ConvStack(FeatureNetwork):
    """Unpadded convolutions, each followed by a ReLU."""

    def __init__(
        self,
        in_channels: int,
        image_size: int,
        filters: Sequence[int],
        kernels: Sequence[int],
        strides: Sequence[int],
    ) -> None:
        super().__init__()
        if not len(filters) == len(kernels) == len(strides) > 0 or min(*filters, *kernels, *strides) < 1:
            raise UserError(
                "The encoder requires one positive filter count, kernel size and stride for each layer, but "
                f"got filters={list(filters)}, kernels={list(kernels)} and strides={list(strides)}."
            )
        self.layers = nn.ModuleList()
        size = image_size
        for out_channels, kernel_size, stride in zip(filters, kernels, strides, strict=True):
            if size < kernel_size:
                raise UserError(
                    f"The input of convolution {len(self.layers)} is {size}×{size}, too small for its kernel "
                    f"size {kernel_size}. Reduce model.strides={list(strides)} or increase the image size."
                )
            self.layers.append(nn.Conv2d(in_channels, out_channels, kernel_size, stride))
            in_channels, size = out_channels, (size - kernel_size) // stride + 1
        self.output_shape = (size, size, filters[-1])
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        apply_layer = conv2d_relu if get_kernel_settings().gpu_kernels else conv2d_relu_tiled
        for layer in self.layers:
            images = apply_layer(layer, images)
        return images.permute(0, 2, 3, 1)


class Trunk(nn.Module):
    """Maps a feature map to a vector: a linear layer, LayerNorm and, if ``tanh`` is set, a tanh."""

    def __init__(self, in_features: int, out_features: int, tanh: bool = False) -> None:
        super().__init__()
        self.tanh = tanh
        self.linear = init_orthogonal_linear_(nn.Linear(in_features, out_features))
        self.norm = nn.LayerNorm(out_features)

    def forward(self, features: Tensor) -> Tensor:
        weight, bias = (parameter.to(features.dtype) for parameter in self.linear.parameters())
        if get_kernel_settings().gpu_kernels:  # tensor cores require an aligned number of output features
            padding = -len(bias) % CHANNEL_MULTIPLE
            weight, bias = functional.pad(weight, (0, 0, 0, padding)), functional.pad(bias, (0, padding))
        outputs = functional.linear(features.flatten(1), weight, bias)[:, : self.linear.out_features]
        z = self.norm(outputs.to(self.norm.weight.dtype))
        return z.tanh() if self.tanh else z


class VectorEncoder(nn.Module):
    """The encoder for continuous control: 3×3 convolutions, or ``encoder``, then a :class:`Trunk`."""

    def __init__(
        self,
        in_channels: int,
        image_size: int,
        filters: int,
        strides: Sequence[int],
        latent_dim: int,
        tanh: bool = False,
        delta_init: bool = True,
        encoder: Encoder | None = None,
    ) -> None:
        super().__init__()
        self._make_conv_stack = partial(
            ConvStack, in_channels, image_size, [filters] * len(strides), [3] * len(strides), strides
        )
        self.convs: FeatureNetwork
        if encoder is None:
            self.convs = conv_stack = self._make_conv_stack()
            for layer in conv_stack.layers:
                (init_delta_orthogonal_ if delta_init else init_orthogonal_conv_)(layer)
        else:
            self.convs = EncoderAdapter(encoder, in_channels, image_size)
        self.neck = Trunk(prod(self.convs.output_shape), latent_dim, tanh)

    def forward(self, images: Tensor) -> Tensor:
        return self.neck(self.convs(images))

    def get_conv_stack(self) -> ConvStack:
        """Return the built-in convolutions. If ``encoder`` replaces them, they are on the meta device."""
        if isinstance(self.convs, ConvStack):
            return self.convs
        with torch.device("meta"):
            return self._make_conv_stack()

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]


class FeatureMapEncoder(nn.Module):
    """Rainbow's encoder. Its latent is the last feature map, min-max normalized if ``rescale`` is set."""

    def __init__(self, convs: FeatureNetwork, rescale: bool, rescale_epsilon: float = 0.0) -> None:
        super().__init__()
        self.convs, self.rescale, self.rescale_epsilon = convs, rescale, rescale_epsilon

    def forward(self, images: Tensor) -> Tensor:
        z = self.convs(images).to(torch.promote_types(images.dtype, torch.float32))
        return min_max_normalize(z, (1, 2, 3), self.rescale_epsilon) if self.rescale else z


def min_max_normalize(x: Tensor, axes: tuple[int, ...], epsilon: float = 0.0) -> Tensor:
    """Return (x − min) / (max − min + ``epsilon``), with extrema over ``axes``. A constant sample gives 0."""
    minimum, maximum = x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)
    shifted, value_range = x - minimum, maximum - minimum
    return shifted * (value_range + epsilon if epsilon else value_range).clamp_min(1e-8).reciprocal()
