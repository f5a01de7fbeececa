"""The stochastic discrete video model: predicts the next frame and reward from one frame and a state."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules import EnvSpec
from modules.algorithms.simple.adafactor import Adafactor
from modules.algorithms.simple.latent import BYTE_VALUE_COUNT, Posterior, Prior
from modules.algorithms.simple.layers import (
    Bottleneck,
    DownsamplingBlock,
    MapShape,
    Modulation,
    Noise,
    PositionEncoding,
    UpsamplingBlock,
    apply_convolution,
)
from modules.algorithms.simple.settings import VideoModelSettings

INIT_GAIN = 1.3**0.5
WARMUP_FRACTION = 0.05
"""The fraction of ``annealing_updates`` over which the learning rate rises."""

REWARD_CLASS_COUNT = 3
"""Class k stands for the reward k − 1."""


class Prediction(NamedTuple):
    """One simulated step of N rows."""

    frames: Tensor  # [N, C, H, W], uint8
    rewards: Tensor  # [N]
    state: Tensor  # [N, H, W, state_channels]; it has seen the input frames, but not ``frames``


class VideoModel(nn.Module):
    """A U-Net with a recurrent state at its input, and latent bits at its bottleneck.

    A *frame* is [N, C, H, W] in uint8, and an *image* is its standardized form, [N, H, W, C].

    Args:
        spec: The shape of a frame, and the number of actions.
        settings: The sizes of the layers.

    Attributes:
        update_count: The number of updates so far, of which the training schedules are functions.
    """

    update_count: Tensor

    def __init__(self, spec: EnvSpec, settings: VideoModelSettings) -> None:
        super().__init__()
        self.settings, self.frame_stack = settings, spec.frame_stack
        frame_channels, height, width = spec.frame_shape
        channels, state_channels = settings.channels, settings.state_channels
        shapes = [MapShape(height, width, channels)]
        for index in range(settings.blocks):
            rows, columns, block_channels = shapes[-1]
            factor = 2 if index < settings.widening_blocks else 1
            shapes.append(MapShape((rows + 1) // 2, (columns + 1) // 2, factor * block_channels))
        inner_shape = shapes[-1]

        self.state_convolution = nn.Conv2d(state_channels + frame_channels, 2 * state_channels, 3, padding=1)
        self.frame_embedding = nn.Linear(frame_channels + state_channels, channels)
        self.position = PositionEncoding(shapes[0])
        self.action_embedding = nn.Embedding(spec.actions, channels)
        self.downsampling_blocks = nn.ModuleList(
            DownsamplingBlock(f"down{index}", *block_shapes, settings.dropout)
            for index, block_shapes in enumerate(pairwise(shapes))
        )
        self.action_modulation = Modulation(channels, inner_shape.channels)
        self.latent_modulation = Modulation(settings.bits, inner_shape.channels)
        self.bottleneck = Bottleneck(inner_shape, settings.bottleneck_dropout)
        self.upsampling_blocks = nn.ModuleList(
            UpsamplingBlock(f"up{index}", *block_shapes, channels, settings.dropout)
            for index, block_shapes in enumerate(pairwise(reversed(shapes)))
        )
        self.pixel_head = nn.Linear(channels, frame_channels * BYTE_VALUE_COUNT)
        self.reward_head = nn.Sequential(
            nn.Linear(inner_shape.channels + channels, settings.reward_dim),
            nn.ReLU(),
            nn.Linear(settings.reward_dim, REWARD_CLASS_COUNT, bias=False),
        )
        self.posterior = Posterior(MapShape(height, width, frame_channels), settings)
        self.prior = Prior(inner_shape.height * inner_shape.width * inner_shape.channels, settings)
        self.register_buffer("update_count", torch.tensor(0))

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d):
                nn.init.xavier_uniform_(layer.weight, INIT_GAIN)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    def build_optimizer(self) -> Adafactor:
        warmup_updates = WARMUP_FRACTION * self.settings.annealing_updates
        return Adafactor(self.parameters(), self.settings.learning_rate, warmup_updates)

    def standardize_frames(self, frames: Tensor) -> Tensor:
        """Return the images of ``frames``, each with zero mean and unit variance per channel."""
        x = frames.to(self.pixel_head.weight.dtype)
        std, mean = torch.std_mean(x, dim=(-2, -1), correction=0, keepdim=True)
        min_std = (x.shape[-2] * x.shape[-1]) ** -0.5
        return ((x - mean) / std.clamp(min=min_std)).movedim(-3, -1).contiguous()

    def make_initial_state(self, images: Tensor) -> Tensor:
        """Return the state that precedes ``images``, the first ones of their sequences."""
        return images.new_zeros(*images.shape[:-1], self.settings.state_channels)

    def advance_state(self, state: Tensor, images: Tensor) -> Tensor:
        """Return the successor of ``state`` that has seen ``images``."""
        outputs = apply_convolution(self.state_convolution, torch.cat([state, images], dim=-1))
        gate, candidate = outputs.chunk(2, dim=-1)
        return torch.lerp(candidate.tanh(), state, gate.sigmoid())

    @torch.no_grad()
    def compute_context_state(self, observations: Tensor) -> Tensor:
        """Return the state that has seen all but the last frame of the frame stacks ``observations``."""
        images = self.standardize_frames(observations.unflatten(1, (self.frame_stack, -1)).transpose(0, 1))
        state = self.make_initial_state(images[0])
        for step_images in images[:-1]:
            state = self.advance_state(state, step_images)
        return state

    def encode_images(
        self, images: Tensor, state: Tensor, action_embeddings: Tensor, noise: Noise | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the features of ``images`` and their preceding ``state``, and each block's input."""
        x, skips = self.position(self.frame_embedding(torch.cat([images, state], dim=-1))), []
        for block in self.downsampling_blocks:
            skips.append(x)
            x = block(x, noise)
        return self.action_modulation(x, action_embeddings), skips

    def decode_features(
        self, features: Tensor, skips: list[Tensor], action_embeddings: Tensor, noise: Noise | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of the next frame, [N, H, W, C, 256], and of the reward, from ``features``."""
        x = self.bottleneck(features, noise)
        for block, skip in zip(self.upsampling_blocks, reversed(skips), strict=True):
            x = block(x, skip, action_embeddings, noise)
        reward_logits = self.reward_head(torch.cat([features.mean((1, 2)), x.mean((1, 2))], dim=1))
        return self.pixel_head(x).unflatten(-1, (-1, BYTE_VALUE_COUNT)), reward_logits

    def sample_prior_quantiles(self, batch_shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        """Sample the random input of the prior, with the leading axes ``batch_shape``."""
        return torch.rand(
            *batch_shape, self.prior.byte_count, BYTE_VALUE_COUNT, generator=rng, device=rng.device
        )

    def predict_step(self, frames: Tensor, state: Tensor, actions: Tensor, quantiles: Tensor) -> Prediction:
        """Simulate ``actions`` from ``frames`` and their preceding ``state``. ``quantiles`` seed the bits."""
        images, action_embeddings = self.standardize_frames(frames), self.action_embedding(actions)
        features, skips = self.encode_images(images, state, action_embeddings)
        features = self.latent_modulation(features, self.prior.sample_bits(features, quantiles))
        pixel_logits, reward_logits = self.decode_features(features, skips, action_embeddings)
        rewards = (reward_logits.argmax(-1) - 1).to(images.dtype)
        return Prediction(decode_frames(pixel_logits), rewards, self.advance_state(state, images))


def decode_frames(pixel_logits: Tensor) -> Tensor:
    """Return the most probable frames under ``pixel_logits``, [N, H, W, C, 256]."""
    return pixel_logits.argmax(-1).permute(0, 3, 1, 2).to(torch.uint8, memory_format=torch.contiguous_format)
