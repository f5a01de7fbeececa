"""Selects the latest real steps of the replay buffer: as rollouts for PPO, and as starts of simulations."""

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from modules.algorithms.simple.ppo import Rollouts


def get_latest_slots(replay_buffer: ReplayBuffer, transition_count: int) -> Tensor:
    """Return the slots of the last ``transition_count`` transitions in ``replay_buffer``, in order."""
    return Sampler(replay_buffer).get_valid_indices()[-transition_count:]


def gather_real_rollouts(
    replay_buffer: ReplayBuffer, step_count: int, row_count: int, dtype: torch.dtype
) -> Rollouts:
    """Cut the last ``step_count`` steps into ``row_count`` rollouts, and return this rank's shard.

    The last step of each supplies only an observation. Rewards are reduced to their sign, in ``dtype``.
    """
    slots = ranks.get_local_shard(get_latest_slots(replay_buffer, step_count).view(row_count, -1)).T
    rows = slots[:-1].contiguous() % replay_buffer.capacity
    return Rollouts(
        observations=replay_buffer.gather_observations(slots),
        actions=replay_buffer.actions[rows],
        rewards=replay_buffer.rewards[rows].sign().to(dtype),
        not_done=~(replay_buffer.terminal[rows] | replay_buffer.reset[rows]),
    )


def sample_start_slots(
    replay_buffer: ReplayBuffer, step_count: int, row_count: int, rng: torch.Generator
) -> Tensor:
    """Sample ``row_count`` slots of the last ``step_count`` steps: an episode, and then a step, uniformly.

    Their frame stacks have no padding, unless every one has. Row 0 is the first unpadded frame stack of the
    latest episode that has one.
    """
    first_position = replay_buffer.spec.frame_stack - 1
    slots = get_latest_slots(replay_buffer, step_count)
    positions = replay_buffer.steps_since_start[slots % replay_buffer.capacity]
    episode_indices = (positions == 0).cumsum(0)
    is_candidate = positions >= positions.max().clamp(max=first_position)
    slots, episode_indices = slots[is_candidate], episode_indices[is_candidate]
    weights = 1 / episode_indices.bincount()[episode_indices].double()
    start_slots = slots[torch.multinomial(weights, row_count, replacement=True, generator=rng)]

    is_first = Sampler(replay_buffer).get_row_weights() & (replay_buffer.steps_since_start == first_position)
    if is_first.any():
        start_slots[0] = replay_buffer.slots[is_first].max()
    return start_slots
