"""SLAC's minibatch of windows, and the random inputs of its update."""

from typing import NamedTuple

import torch
from torch import Tensor

from datamodules import ranks
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.histories import HistoryBatch, gather_histories
from datamodules.replay.samplers import Sampler
from modules.core.agent import RandomInputs

type Batch = list[HistoryBatch]
"""One or two groups of windows. The first trains the model, and all of them train actor and critics."""


class BatchLayout(NamedTuple):
    """The shapes of a :data:`Batch`. Each group is sharded over the ranks separately.

    Attributes:
        group_sizes: The number of windows in each group, over all ranks.
        frame_count: The number of frames in a window.
        latent_dim: The size of a latent.
        action_dim: The size of an action.
    """

    group_sizes: tuple[int, ...]
    frame_count: int
    latent_dim: int
    action_dim: int

    def sample_batch(self, replay_buffer: ReplayBuffer, rng: torch.Generator, dtype: torch.dtype) -> Batch:
        """Sample this rank's windows from ``replay_buffer`` with ``rng``, uniformly by last transition."""
        last_slots = Sampler(replay_buffer).sample_indices(sum(self.group_sizes), rng)
        return [
            gather_histories(replay_buffer, slots, self.frame_count, dtype)
            for slots in self._get_group_shards(last_slots)
        ]

    def sample_random_inputs(self, rng: torch.Generator, dtype: torch.dtype) -> RandomInputs:
        """Sample this rank's noise for each group's latents and for the actor, with ``rng``."""

        def sample_noise(count: int, size: int) -> list[Tensor]:
            noise = torch.randn((count, sum(self.group_sizes), size), generator=rng, device=rng.device)
            return self._get_group_shards(noise.to(dtype), axis=1)

        latent_noise = sample_noise(self.frame_count, self.latent_dim)
        action_noise = torch.cat(sample_noise(2, self.action_dim), dim=1)
        return {"latents": latent_noise, "action": action_noise[0], "next_action": action_noise[1]}

    def _get_group_shards(self, values: Tensor, axis: int = 0) -> list[Tensor]:
        return [ranks.get_local_shard(group, axis) for group in values.split(list(self.group_sizes), axis)]
