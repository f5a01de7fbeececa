"""Samples the start slots of minibatches, without a host synchronization."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules.replay.buffer import ReplayBuffer


@dataclass(frozen=True)
class Sampler:
    """Samples the slots at which the sequences of a minibatch start.

    Args:
        replay_buffer: The buffer to sample from.
        sequence_length: The number of complete slots that a sequence requires, including its start.
        allow_episode_crossing: Whether a sequence may continue past a terminal or reset transition.
        prioritized: Whether starts are sampled in proportion to their priority instead of uniformly.
        recent_count: If set, only this many of the most recent slots are sampled.
    """

    replay_buffer: ReplayBuffer
    sequence_length: int = 1
    allow_episode_crossing: bool = False
    prioritized: bool = False
    recent_count: int | None = None

    @property
    def candidate_range(self) -> range:
        """The slots whose frame stack and sequence do not overlap the buffer's write position."""
        return range(*self._get_candidate_bounds(self.replay_buffer.write_count))

    @property
    def is_ready(self) -> bool:
        """Whether the buffer contains a sequence to sample."""
        return len(self.candidate_range) > 0 and (
            self.allow_episode_crossing or self.replay_buffer.max_sequence_length >= self.sequence_length
        )

    def get_row_weights(self) -> Tensor:
        """Return the unnormalized sampling probability of each row."""
        replay_buffer = self.replay_buffer
        start, end = self._get_candidate_bounds(replay_buffer.device_write_count)
        is_valid = replay_buffer.has_transition
        if not self.allow_episode_crossing and self.sequence_length > 1:
            is_valid = (is_valid & (replay_buffer.steps_since_start >= self.sequence_length - 1)).roll(
                1 - self.sequence_length
            )
        is_valid = is_valid & (replay_buffer.slots >= start) & (replay_buffer.slots < end)
        return is_valid * replay_buffer.priority if self.prioritized else is_valid

    def get_valid_indices(self) -> Tensor:
        """Return all valid start slots in ascending order. Only this method synchronizes with the device."""
        return self.replay_buffer.slots[self.get_row_weights() > 0].sort().values

    def sample_indices(self, batch_size: int, rng: torch.Generator, stratified: bool = False) -> Tensor:
        """Sample ``batch_size`` start slots with replacement, using ``rng``.

        If ``stratified``, one is sampled from each of ``batch_size`` intervals of equal probability.
        Otherwise they are independent.
        """
        return self.find_starts(self.sample_quantiles(batch_size, rng, stratified))

    def sample_quantiles(self, batch_size: int, rng: torch.Generator, stratified: bool = False) -> Tensor:
        """Sample ``batch_size`` values in (0, 1], so that :meth:`find_starts` selects no slot of weight 0."""
        device = self.replay_buffer.device
        quantiles = 1 - torch.rand(batch_size, generator=rng, device=device, dtype=torch.float64)
        return (torch.arange(batch_size, device=device) + quantiles) / batch_size if stratified else quantiles

    def find_starts(self, quantiles: Tensor) -> Tensor:
        """Apply the inverse CDF of the start slots to ``quantiles``. No shape depends on the fill level."""
        replay_buffer = self.replay_buffer
        if self.sequence_length > 1 or self.prioritized:
            cumulative_weights = self.get_row_weights().cumsum(0, dtype=torch.float64)
            return replay_buffer.slots[
                torch.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
            ]
        # The buffer indexes its transitions, so uniform sampling takes constant time in the capacity.
        bounds = self._get_candidate_bounds(replay_buffer.device_write_count)
        start, end = (replay_buffer.transitions_before[slot % replay_buffer.capacity] for slot in bounds)
        return replay_buffer.transition_slots[
            (start + (quantiles * (end - start)).ceil().long() - 1) % replay_buffer.capacity
        ]

    def _get_candidate_bounds(self, slot_count: Any) -> tuple[Any, Any]:
        """Return the first candidate and the end of their range. ``slot_count`` is an int or a tensor."""
        has_wrapped = slot_count > self.replay_buffer.capacity
        # After a wrap, the frame stacks of the oldest slots are partly overwritten. The authors' Atari code
        # skips those slots even before it.
        skipped_count = (self.replay_buffer.spec.frame_stack - 1) * (
            has_wrapped | self.allow_episode_crossing
        )
        start = (slot_count - self.replay_buffer.capacity) * has_wrapped + skipped_count
        end = slot_count - self.sequence_length
        if self.recent_count:
            excess_count = end - start - self.recent_count
            start = start + excess_count * (excess_count > 0)
        return start, end
