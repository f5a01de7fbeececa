"""The images that a model predicts along a real episode, for ``evaluate --rollouts``."""

from typing import NamedTuple

from torch import Tensor


class FrameRollouts(NamedTuple):
    """Real frames, and a model's prediction of each.

    Attributes:
        real_frames: [T, C, H, W], uint8.
        predicted_frames: [T, C, H, W], uint8.
        context_length: The number of leading predictions for which the model saw the real frame. It
            predicts the others from the real actions alone.
    """

    real_frames: Tensor
    predicted_frames: Tensor
    context_length: int


def select_frame_window(observations: Tensor, actions: Tensor, frame_count: int) -> tuple[Tensor, Tensor]:
    """Return up to ``frame_count`` observations from the middle of an episode, and the actions between them.

    The episode has T + 1 ``observations`` and T ``actions``.
    """
    start = max(0, (len(observations) - frame_count) // 2)
    return observations[start : start + frame_count], actions[start : start + frame_count - 1]
