"""Rainbow's minibatch."""

from typing import NamedTuple

from torch import Tensor

from datamodules.replay.batches import SequenceBatch, TransitionBatch


class Batch(NamedTuple):
    """Transitions, and the windows that begin at the same states if there are auxiliary objectives."""

    transitions: TransitionBatch
    windows: SequenceBatch | None
    weights: Tensor  # [B], the importance sampling weights


def select_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """Return the rows [B, atoms] of ``outputs`` [B, A, atoms] at ``actions`` [B]."""
    return outputs.take_along_dim(actions[:, None, None], dim=1).squeeze(1)
