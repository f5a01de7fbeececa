"""Sequences of frames with rewards and episode starts, for recurrent models."""

from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.replay.buffer import ReplayBuffer


class HistoryBatch(NamedTuple):
    """B sequences of L observations, time-major, each with the action and the reward that led to it.

    A sequence that would start before its episode is padded with the episode's first observation. Actions
    and rewards are 0 at that observation and in the padding.
    """

    observations: Tensor  # [L, B, C, H, W], uint8; or [L, B, O]
    previous_actions: Tensor  # [L, B] or [L, B, A]
    rewards: Tensor  # [L, B]
    is_first: Tensor  # [L, B]; true at the first observation of the episode, and in the padding
    is_valid: Tensor  # [L, B]; false in the padding, and for a terminal image, which is not stored
    terminal: Tensor  # [B]; whether the last transition is terminal


def gather_histories(
    replay_buffer: ReplayBuffer, last_slots: Tensor, frame_count: int, dtype: torch.dtype
) -> HistoryBatch:
    """Gather the ``frame_count`` observations that end with the transitions at ``last_slots``.

    If the start of an episode is overwritten, its oldest complete observation counts as the first.
    Floating-point fields are converted to ``dtype``.
    """
    capacity, spec = replay_buffer.capacity, replay_buffer.spec
    last_rows = last_slots % capacity
    overwritten_count = replay_buffer.device_write_count - capacity
    oldest_slot = (overwritten_count + spec.frame_stack - 1) * (overwritten_count > 0)
    first_slots = torch.maximum(last_slots - replay_buffer.steps_since_start[last_rows], oldest_slot)

    slots = last_slots + torch.arange(2 - frame_count, 2, device=replay_buffer.device)[:, None]
    is_first, is_valid = slots <= first_slots, slots >= first_slots
    terminal = replay_buffer.terminal[last_rows]
    if spec.pixels:  # the next slot belongs to the next episode, so the previous image replaces it
        is_missing = (slots > last_slots) & terminal & replay_buffer.reset[last_rows]
        observation_slots, is_valid = slots - is_missing.long(), is_valid & ~is_missing
    else:
        observation_slots = slots

    previous_rows = (slots - 1) % capacity
    actions = replay_buffer.actions[previous_rows]
    batch = HistoryBatch(
        observations=replay_buffer.gather_observations(torch.maximum(observation_slots, first_slots)),
        previous_actions=actions.masked_fill(is_first if spec.discrete else is_first[..., None], 0),
        rewards=replay_buffer.rewards[previous_rows].masked_fill(is_first, 0),
        is_first=is_first,
        is_valid=is_valid,
        terminal=terminal,
    )
    return HistoryBatch(*(field.to(dtype) if field.is_floating_point() else field for field in batch))
