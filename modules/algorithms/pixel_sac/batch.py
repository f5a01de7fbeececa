"""The minibatch of SAC from pixels, and the random inputs of its update."""

from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.replay.batches import (
    SequenceBatch,
    TransitionBatch,
    gather_sequences,
    gather_transitions,
    transitions_to_sequences,
)
from datamodules.replay.buffer import ReplayBuffer
from modules.algorithms.pixel_sac.views import ViewEncoder
from modules.core.agent import RandomInputs
from modules.core.pixel_agent import PixelAgent


class Batch(NamedTuple):
    """Transitions for SAC, and windows for the auxiliary objectives if there are any."""

    transitions: TransitionBatch
    windows: SequenceBatch | None


def gather_batch(
    replay_buffer: ReplayBuffer,
    starts: Tensor,
    window_starts: Tensor | None,
    horizon: int | None,
    discount: float,
    dtype: torch.dtype,
) -> Batch:
    """Gather the transitions at the slots ``starts``, and windows of ``horizon`` steps unless it is None.

    Without ``window_starts``, the windows are the transitions themselves.
    """
    transitions = gather_transitions(replay_buffer, starts, 1, discount, dtype)
    if horizon is None:
        return Batch(transitions, None)
    if window_starts is None:
        terminal = replay_buffer.terminal[starts % replay_buffer.capacity]
        return Batch(transitions, transitions_to_sequences(transitions, horizon, terminal))
    return Batch(transitions, gather_sequences(replay_buffer, window_starts, horizon))


def sample_sac_inputs(views: ViewEncoder, batch_size: int, rng: torch.Generator) -> RandomInputs:
    """Sample the augmentations of s and s′, and the policy's noise at both, for ``batch_size`` rows."""
    augmentation, shape = views.augmentation, (views.view_count, batch_size)
    action_dim = views.representation.spec.actions
    current_params = augmentation.sample_params(shape, rng)
    return {
        "current": current_params,
        "next": current_params if augmentation.zero_padding else augmentation.sample_params(shape, rng),
        "action": torch.randn((batch_size, action_dim), generator=rng, device=rng.device),
        "next_action": torch.randn((*shape, action_dim), generator=rng, device=rng.device),
    }


def sample_window_inputs(agent: PixelAgent, window_count: int, rng: torch.Generator) -> RandomInputs:
    """Sample the augmentation of s_0, and the inputs of the objectives of ``agent``, for each window."""
    online_params = agent.representation.augmentation.sample_params((window_count,), rng)
    return {"online": online_params} | agent.sample_objective_inputs(window_count, rng)
