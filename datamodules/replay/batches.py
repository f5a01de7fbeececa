"""Minibatches, gathered from the replay buffer by indexing, without a host synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.replay.buffer import ReplayBuffer


class TransitionBatch(NamedTuple):
    """B transitions of up to n steps, whose target is ``reward + discount * value(next_observation)``."""

    observation: Tensor  # [B, C, H, W], uint8; or [B, O]
    action: Tensor  # [B] or [B, A]
    reward: Tensor  # [B]
    discount: Tensor  # [B]; 0 after a terminal transition
    next_observation: Tensor

    def get_model_targets(self) -> Tensor:
        """Return the targets of a dynamics model on states: (r, s′ − s)."""
        return torch.cat([self.reward[..., None], self.next_observation - self.observation], dim=-1)


class SequenceBatch(NamedTuple):
    """B sequences of K steps, time-major."""

    observations: Tensor  # [K + 1, B, C, H, W], uint8
    actions: Tensor  # [K, B] or [K, B, A]
    mask: Tensor  # [K + 1, B]; true at k unless one of the transitions 0..k is terminal or resets


def gather_transitions(
    replay_buffer: ReplayBuffer,
    starts: Tensor,
    n_step: int,
    discount: float | Tensor,
    dtype: torch.dtype,
    scheduled_n_step: Tensor | None = None,
    bootstrap_offset: int = 0,
) -> TransitionBatch:
    """Gather the n-step transitions from the slots ``starts``, with floating-point fields in ``dtype``.

    A transition that reaches a time limit is shorter, and bootstraps from the final frame.

    Args:
        replay_buffer: The buffer to read.
        starts: The first slot of each transition, [B].
        n_step: The number of rows that are read, which is n unless ``scheduled_n_step`` is given.
        discount: The discount γ of the rewards and of the bootstrap value.
        dtype: The dtype of the floating-point fields.
        scheduled_n_step: A scalar tensor n, at most ``n_step``. Its value changes no shape.
        bootstrap_offset: The next observation is n + ``bootstrap_offset`` steps after the start, and is still
            discounted by γⁿ. It is at most 0.
    """
    rows = _get_rows(replay_buffer, starts, n_step)
    continuation_mask = _get_continuation_mask(replay_buffer, rows)
    reward_mask = torch.cat([torch.ones_like(continuation_mask[:1]), continuation_mask[:-1]])
    step_counts = bootstrap_step_counts = reward_mask.sum(0)
    bootstrap_mask = reward_mask
    if scheduled_n_step is not None or bootstrap_offset:
        length = n_step if scheduled_n_step is None else scheduled_n_step
        step_indices = torch.arange(n_step, device=replay_buffer.device)[:, None]
        reward_mask = reward_mask & (step_indices < length)
        bootstrap_mask = reward_mask & (step_indices < length + bootstrap_offset)
        step_counts, bootstrap_step_counts = reward_mask.sum(0), bootstrap_mask.sum(0)
    discount_powers = discount ** torch.arange(n_step + 1, device=replay_buffer.device, dtype=dtype)
    rewards = (replay_buffer.rewards[rows] * reward_mask).to(dtype)
    batch = TransitionBatch(
        observation=replay_buffer.gather_observations(starts),
        action=replay_buffer.actions[rows[0]],
        reward=(discount_powers[:-1, None] * rewards).sum(0),  # a matmul could use TF32
        discount=discount_powers[step_counts] * ~(replay_buffer.terminal[rows] & bootstrap_mask).any(0),
        next_observation=replay_buffer.gather_observations(starts + bootstrap_step_counts),
    )
    return TransitionBatch(*(field.to(dtype) if field.is_floating_point() else field for field in batch))


def gather_sequences(replay_buffer: ReplayBuffer, starts: Tensor, horizon: int) -> SequenceBatch:
    """Gather the sequences of ``horizon`` steps from the slots ``starts``."""
    rows = _get_rows(replay_buffer, starts, horizon + 1)
    return SequenceBatch(
        replay_buffer.gather_observations(rows),
        replay_buffer.actions[rows[:-1]],
        _get_continuation_mask(replay_buffer, rows),
    )


def transitions_to_sequences(
    batch: TransitionBatch, horizon: int, terminal: Tensor | None = None
) -> SequenceBatch:
    """Convert a ``batch`` of one-step transitions to sequences of ``horizon`` steps, which is 0 or 1.

    The next observation is masked where ``terminal`` is true.
    """
    observations = (
        torch.stack([batch.observation, batch.next_observation]) if horizon else batch.observation[None]
    )
    mask = torch.ones(observations.shape[:2], dtype=torch.bool, device=observations.device)
    if horizon and terminal is not None:
        mask[1] = ~terminal
    return SequenceBatch(observations, batch.action[None][:horizon], mask)


def _get_rows(replay_buffer: ReplayBuffer, starts: Tensor, length: int) -> Tensor:
    """Return the rows of ``length`` consecutive slots from each of ``starts``, [length, B]."""
    return (starts + torch.arange(length, device=replay_buffer.device)[:, None]) % replay_buffer.capacity


def _get_continuation_mask(replay_buffer: ReplayBuffer, rows: Tensor) -> Tensor:
    """Return a mask of ``rows`` that is false from the first terminal or reset transition on."""
    return (replay_buffer.terminal[rows] | replay_buffer.reset[rows]).cumsum(0) == 0
