"""The interface between a learner and the layers of its encoder."""

from torch import nn


class FeatureNetwork(nn.Module):
    """Maps a batch of observations to channels-last feature maps, [N, rows, columns, channels].

    Attributes:
        output_shape: The shape of one output, (rows, columns, channels).
        is_flat: Whether the features are a vector, which is returned as a 1×1 feature map.
        uses_batch_statistics: Whether an output depends on the other observations of its batch in training.
    """

    output_shape: tuple[int, int, int]
    is_flat = False
    uses_batch_statistics = False
