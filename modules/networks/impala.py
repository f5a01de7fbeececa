"""The residual encoder of IMPALA (Espeholt et al., arXiv 1802.01561), as BBF (arXiv 2305.19452) sizes it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.runtime.errors import UserError, validate_range
from modules.acceleration.tiling import conv2d_padded
from modules.networks.custom_encoder import Encoder
from modules.networks.initializers import init_xavier_


class ImpalaEncoder(Encoder):
    """Stages of a convolution, max pooling and residual blocks, then a ReLU. Each stage halves the size.

    Args:
        filters: The number of channels of each stage. IMPALA's are (16, 32, 32), a quarter of the default.
        block_count: The number of residual blocks in each stage.
    """

    def __init__(self, filters: Sequence[int] = (64, 128, 128), block_count: int = 2) -> None:
        super().__init__()
        if min(filters, default=0) < 1:
            raise UserError(f"ImpalaEncoder requires positive channel counts, not filters={list(filters)}.")
        validate_range(0, block_count=block_count)
        self.filters, self.block_count = tuple(filters), block_count

    def build(self, channels: int, image_size: int) -> None:
        self.stages = nn.Sequential()
        for out_channels in self.filters:
            blocks = (_ResidualBlock(out_channels) for _ in range(self.block_count))
            self.stages.append(nn.Sequential(_Downsampling(channels, out_channels), *blocks))
            channels = out_channels
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images).relu()


class _Downsampling(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = _make_conv(in_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        # TensorFlow's SAME padding: on both sides of an odd size, and only after an even one.
        is_odd = x.shape[-1] % 2 == 1
        return functional.max_pool2d(conv2d_padded(self.conv, x), 3, 2, int(is_odd), ceil_mode=not is_odd)


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = _make_conv(channels, channels), _make_conv(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + conv2d_padded(self.second, conv2d_padded(self.first, x.relu()).relu())


def _make_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    return init_xavier_(nn.Conv2d(in_channels, out_channels, 3, padding=1))
