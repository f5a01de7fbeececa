"""Importance weights and priority updates for prioritized replay."""

import torch
from torch import Tensor

from datamodules.replay.buffer import ReplayBuffer


def compute_importance_weights(replay_buffer: ReplayBuffer, starts: Tensor, beta: Tensor | float) -> Tensor:
    """Return the importance weights of the slots ``starts``, normalized to a maximum of 1.

    They correct the bias of prioritized sampling, fully at ``beta`` = 1.
    """
    weights = (replay_buffer.priority[starts % replay_buffer.capacity] + 1e-5) ** -beta
    return weights / weights.max()


def set_priorities(replay_buffer: ReplayBuffer, starts: Tensor, priorities: Tensor) -> None:
    """Assign ``priorities`` to the slots ``starts``. A duplicated slot gets its first value."""
    first_occurrence = (starts[:, None] == starts).to(torch.uint8).argmax(1)
    replay_buffer.priority[starts % replay_buffer.capacity] = priorities[first_occurrence].to(
        replay_buffer.priority.dtype
    )
