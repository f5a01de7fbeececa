"""The layers of the video model. Feature maps are channels-last: [N, H, W, C]."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

LAYER_NORM_EPSILON = 1e-6

Noise = dict[str, Tensor]
"""The random inputs of training, by name. They include the mask of each :class:`MaskedDropout`."""


class MapShape(NamedTuple):
    """The shape of one feature map."""

    height: int
    width: int
    channels: int


def apply_convolution(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply ``layer``, which takes [N, C, H, W], to the channels-last ``x``, without copying it."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def sample_categories(logits: Tensor, quantiles: Tensor) -> Tensor:
    """Sample an index along the last axis of ``logits``, with Gumbel noise from uniform ``quantiles``."""
    return (logits - (-quantiles.log()).log()).argmax(-1)


def compute_cross_entropies(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each of ``targets`` under ``logits``, which have one more, last axis."""
    losses = functional.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), reduction="none")
    return losses.view(targets.shape)


class PositionEncoding(nn.Module):
    """Adds sinusoids of the row and the column to feature maps of ``shape``."""

    encoding: Tensor

    def __init__(self, shape: MapShape) -> None:
        super().__init__()
        frequencies = torch.logspace(0, -4, shape.channels // 4)
        positions = torch.meshgrid(torch.arange(shape.height), torch.arange(shape.width), indexing="ij")
        angles = [position[..., None] * frequencies for position in positions]
        encoding = torch.cat([wave for angle in angles for wave in (angle.sin(), angle.cos())], dim=-1)
        self.register_buffer("encoding", encoding, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.encoding


class Modulation(nn.Module):
    """Gates and shifts each of ``channels`` by a vector of size ``condition_dim``."""

    def __init__(self, condition_dim: int, channels: int) -> None:
        super().__init__()
        self.gate, self.shift = nn.Linear(condition_dim, channels), nn.Linear(condition_dim, channels)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        condition = condition[:, None, None]
        return torch.addcmul(self.shift(condition), x, self.gate(condition).sigmoid())


class MaskedDropout(nn.Module):
    """Dropout at ``rate`` on rows of ``shape``, with the mask ``noise[key]``. Without noise it is off."""

    def __init__(self, key: str, rate: float, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.key, self.rate, self.shape = f"dropout/{key}", rate, tuple(shape)

    def forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        if noise is None or not self.rate:
            return x
        return x * noise[self.key].to(x.dtype).div_(1 - self.rate)


def sample_dropout_masks(network: nn.Module, batch_shape: tuple[int, ...], rng: torch.Generator) -> Noise:
    """Sample the mask of each :class:`MaskedDropout` in ``network``, with leading axes ``batch_shape``."""
    return {
        layer.key: torch.rand(*batch_shape, *layer.shape, generator=rng, device=rng.device) >= layer.rate
        for layer in network.modules()
        if isinstance(layer, MaskedDropout) and layer.rate
    }


class DownsamplingBlock(nn.Module):
    """Maps ``input_shape`` to ``output_shape``, which has half its height and width, rounded up."""

    def __init__(self, key: str, input_shape: MapShape, output_shape: MapShape, dropout: float) -> None:
        super().__init__()
        self.dropout = MaskedDropout(key, dropout, input_shape)
        self.padding = (0, 0, 0, input_shape.width % 2, 0, input_shape.height % 2)
        self.position = PositionEncoding(
            MapShape(2 * output_shape.height, 2 * output_shape.width, input_shape.channels)
        )
        self.convolution = nn.Conv2d(input_shape.channels, output_shape.channels, 4, stride=2, padding=1)
        self.norm = nn.LayerNorm(output_shape.channels, LAYER_NORM_EPSILON)

    def forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        x = self.dropout(x, noise)
        x = self.position(functional.pad(x, self.padding) if any(self.padding) else x)
        return self.norm(apply_convolution(self.convolution, x).relu())


class UpsamplingBlock(nn.Module):
    """Maps ``input_shape`` to ``output_shape``, given an action's embedding and a skip connection."""

    def __init__(
        self, key: str, input_shape: MapShape, output_shape: MapShape, action_dim: int, dropout: float
    ) -> None:
        super().__init__()
        self.dropout = MaskedDropout(key, dropout, input_shape)
        self.modulation = Modulation(action_dim, input_shape.channels)
        self.convolution = nn.ConvTranspose2d(
            input_shape.channels, output_shape.channels, 4, stride=2, padding=1
        )
        self.norm = nn.LayerNorm(output_shape.channels, LAYER_NORM_EPSILON)
        self.position = PositionEncoding(output_shape)

    def forward(self, x: Tensor, skip: Tensor, action_embeddings: Tensor, noise: Noise | None) -> Tensor:
        x = apply_convolution(self.convolution, self.modulation(self.dropout(x, noise), action_embeddings))
        return self.position(self.norm(x[:, : skip.shape[1], : skip.shape[2]].relu() + skip))


class Bottleneck(nn.Module):
    """Two 3×3 convolutions on feature maps of ``shape``, with a residual connection around the second."""

    def __init__(self, shape: MapShape, dropout: float) -> None:
        super().__init__()
        self.first_dropout = MaskedDropout("bottleneck0", dropout, shape)
        self.second_dropout = MaskedDropout("bottleneck1", dropout, shape)
        self.first_convolution = nn.Conv2d(shape.channels, shape.channels, 3, padding=1)
        self.second_convolution = nn.Conv2d(shape.channels, shape.channels, 3, padding=1)
        self.norm = nn.LayerNorm(shape.channels, LAYER_NORM_EPSILON)

    def forward(self, x: Tensor, noise: Noise | None) -> Tensor:
        x = apply_convolution(self.first_convolution, self.first_dropout(x, noise)).relu()
        return self.norm(x + apply_convolution(self.second_convolution, self.second_dropout(x, noise)).relu())
