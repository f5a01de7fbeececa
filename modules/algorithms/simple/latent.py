"""The discrete latent variable of the video model: its posterior and its autoregressive prior."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.algorithms.simple.layers import (
    MapShape,
    MaskedDropout,
    Modulation,
    Noise,
    PositionEncoding,
    apply_convolution,
    compute_cross_entropies,
    sample_categories,
)
from modules.algorithms.simple.settings import BITS_PER_BYTE, VideoModelSettings

BYTE_VALUE_COUNT = 2**BITS_PER_BYTE
ATTENTION_HEAD_COUNT = 4
KERNEL_SIZE, STRIDE = 8, 4
FORGET_BIAS = 1.0


class PooledConvolution(nn.Module):
    """A strided convolution, and a summary of its output by the spatial mean and by attention."""

    def __init__(self, input_channels: int, channels: int) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(input_channels, channels, KERNEL_SIZE, STRIDE)
        # The softmax would cancel a bias, and Adafactor would amplify the rounding errors of its gradient.
        self.attention = nn.Linear(channels, ATTENTION_HEAD_COUNT, bias=False)
        self.projection = nn.Linear((1 + ATTENTION_HEAD_COUNT) * channels, 2 * channels)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output for ``x``, [N, ⌈H / 4⌉, ⌈W / 4⌉, C], and its summary, [N, 2·C]."""
        rows, columns = (KERNEL_SIZE - STRIDE + -size % STRIDE for size in x.shape[1:3])
        padding = (0, 0, columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
        x = apply_convolution(self.convolution, functional.pad(x, padding))
        features = x.flatten(1, 2)
        attended = self.attention(features).softmax(1).mT @ features / features.shape[1]
        return x, self.projection(torch.cat([features.mean(1), attended.flatten(1)], dim=1))


class Posterior(nn.Module):
    """Infers the bits' logits from two consecutive frames of ``frame_shape`` and the action between them."""

    def __init__(self, frame_shape: MapShape, settings: VideoModelSettings) -> None:
        super().__init__()
        channels, (first_channels, second_channels) = settings.channels, settings.posterior_channels
        self.embedding = nn.Linear(2 * frame_shape.channels, channels)
        self.position = PositionEncoding(frame_shape._replace(channels=channels))
        self.modulation = Modulation(channels, channels)
        self.first_layer = PooledConvolution(channels, first_channels)
        self.second_layer = PooledConvolution(first_channels, second_channels)
        self.output = nn.Linear(2 * (first_channels + second_channels), settings.bits)

    def forward(self, images: Tensor, next_images: Tensor, action_embeddings: Tensor) -> Tensor:
        x = self.position(self.embedding(torch.cat([images, next_images], dim=-1)))
        x, first_summary = self.first_layer(self.modulation(x, action_embeddings))
        _, second_summary = self.second_layer(x.relu())
        return self.output(torch.cat([first_summary, second_summary], dim=1))


def discretize_bits(bit_logits: Tensor, noise: Noise) -> Tensor:
    """Return noisy bits in [−1, 1] for ``bit_logits``. The hard ones have a straight-through gradient."""
    soft_bits = (bit_logits + noise["bit_noise"]).tanh()
    hard_bits = soft_bits + (2 * (soft_bits > 0).to(soft_bits.dtype) - 1 - soft_bits).detach()
    return torch.where(noise["is_hard"], torch.where(noise["is_flipped"], -hard_bits, hard_bits), soft_bits)


class Prior(nn.Module):
    """An LSTM that predicts the bits from ``feature_dim`` features, one byte at a time."""

    bit_values: Tensor

    def __init__(self, feature_dim: int, settings: VideoModelSettings) -> None:
        super().__init__()
        width, self.byte_count = settings.prior_dim, settings.bits // BITS_PER_BYTE
        self.initial_layers = nn.ModuleList(nn.Linear(feature_dim, width) for _ in range(3))
        self.embedding = nn.Linear(BYTE_VALUE_COUNT, width)
        self.gates = nn.Linear(2 * width, 4 * width)
        self.output = nn.Linear(width, BYTE_VALUE_COUNT)
        rate = settings.prior_dropout
        self.embedding_dropout = MaskedDropout("prior_embedding", rate, (self.byte_count - 1, width))
        self.output_dropout = MaskedDropout("prior_output", rate, (self.byte_count, width))
        self.register_buffer("bit_values", 2 ** torch.arange(BITS_PER_BYTE), persistent=False)

    def sample_bits(self, features: Tensor, quantiles: Tensor) -> Tensor:
        """Sample bits of ±1, [N, bits], given ``features`` and uniform ``quantiles``, [N, bytes, 256]."""
        inputs, hidden, cell = (layer(features.flatten(1)) for layer in self.initial_layers)
        sampled_bytes = []
        for byte_quantiles in quantiles.unbind(1):
            hidden, cell = self._advance_lstm(inputs, hidden, cell)
            sampled_bytes.append(sample_categories(self.output(hidden), byte_quantiles))
            inputs = self._embed_bytes(sampled_bytes[-1])
        is_set = (torch.stack(sampled_bytes, dim=1)[..., None] & self.bit_values) > 0
        return 2 * is_set.flatten(1).to(features.dtype) - 1

    def compute_losses(self, features: Tensor, is_set: Tensor, noise: Noise | None) -> Tensor:
        """Return the mean cross-entropy, [N], of the bytes of ``is_set``, [N, bits], by teacher forcing."""
        target_bytes = (is_set.unflatten(1, (-1, BITS_PER_BYTE)) * self.bit_values).sum(-1)
        first_inputs, hidden, cell = (layer(features.flatten(1)) for layer in self.initial_layers)
        embeddings = self.embedding_dropout(self._embed_bytes(target_bytes[:, :-1]), noise)
        outputs = []
        for inputs in first_inputs, *embeddings.unbind(1):
            hidden, cell = self._advance_lstm(inputs, hidden, cell)
            outputs.append(hidden)
        return compute_cross_entropies(
            self.output(self.output_dropout(torch.stack(outputs, dim=1), noise)), target_bytes
        ).mean(1)

    def _embed_bytes(self, values: Tensor) -> Tensor:
        return functional.embedding(values, self.embedding.weight.T) + self.embedding.bias

    def _advance_lstm(self, inputs: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        gates = self.gates(torch.cat([inputs, hidden], dim=1))
        input_gate, candidate, forget_gate, output_gate = gates.chunk(4, dim=1)
        cell = (forget_gate + FORGET_BIAS).sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell
