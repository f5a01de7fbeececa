"""The sizes and training settings of the video model."""

from dataclasses import dataclass

from datamodules.runtime.errors import UserError, validate_range

BITS_PER_BYTE = 8
MAX_DROPOUT = 0.99


@dataclass(frozen=True)
class VideoModelSettings:
    """The stochastic discrete video model.

    Args:
        channels: The width of the embeddings of frames and actions. It must be a multiple of 4.
        state_channels: The width of the recurrent state, which has the resolution of a frame.
        blocks: The number of downsampling blocks, each of stride 2, and of upsampling blocks.
        widening_blocks: The number of initial downsampling blocks that double the width.
        posterior_channels: The widths of the posterior's two convolutions.
        bits: The size of the latent variable. It must be a multiple of 8.
        prior_dim: The width of the LSTM that predicts the bits.
        reward_dim: The width of the reward head's hidden layer.
        dropout: The dropout rate before each downsampling and upsampling block.
        bottleneck_dropout: The dropout rate before each convolution of the bottleneck.
        prior_dropout: The dropout rate of the LSTM's byte embeddings and outputs.
        learning_rate: Adafactor's step size, relative to the root mean square of each parameter.
        max_gradient_norm: The norm to which the gradient is clipped.
        annealing_updates: The number of updates over which the bits become discrete and scheduled sampling
            reaches probability 1. The model's other schedules last for fixed fractions of it.
    """

    channels: int = 96
    state_channels: int = 64
    blocks: int = 6
    widening_blocks: int = 3
    posterior_channels: tuple[int, int] = (128, 512)
    bits: int = 128
    prior_dim: int = 128
    reward_dim: int = 128
    dropout: float = 0.15
    bottleneck_dropout: float = 0.5
    prior_dropout: float = 0.1
    learning_rate: float = 0.002
    max_gradient_norm: float = 1.0
    annealing_updates: int = 40_000

    def __post_init__(self) -> None:
        for name, value, factor in ("channels", self.channels, 4), ("bits", self.bits, BITS_PER_BYTE):
            if value < factor or value % factor:
                raise UserError(f"{name} must be a positive multiple of {factor}, not {value}.")
        validate_range(1, state_channels=self.state_channels, blocks=self.blocks, prior_dim=self.prior_dim)
        validate_range(1, reward_dim=self.reward_dim, posterior_channels=min(self.posterior_channels))
        validate_range(1, annealing_updates=self.annealing_updates)
        validate_range(0, widening_blocks=self.widening_blocks)
        validate_range(0, learning_rate=self.learning_rate, max_gradient_norm=self.max_gradient_norm)
        validate_range(0, MAX_DROPOUT, dropout=self.dropout, bottleneck_dropout=self.bottleneck_dropout)
        validate_range(0, MAX_DROPOUT, prior_dropout=self.prior_dropout)
