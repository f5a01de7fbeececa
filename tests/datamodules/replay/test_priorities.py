"""Prioritized sampling, compared with a dictionary of priorities."""

import numpy as np
import pytest
import torch

from datamodules.replay.priorities import compute_importance_weights, set_priorities
from datamodules.replay.samplers import Sampler
from tests.helpers.replay_history import ReplayHistory


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_sampling_frequencies_and_importance_weights_match_the_priorities(seed, prioritized):
    history, rng, expected_priorities = ReplayHistory(seed), torch.Generator().manual_seed(seed), {}
    sampler = Sampler(
        history.replay_buffer, sequence_length=4, allow_episode_crossing=True, prioritized=prioritized
    )
    for _ in history.iter_snapshots():
        starts = sampler.sample_indices(16, rng)
        weights = np.array(
            [(expected_priorities.get(start, 1.0) + 1e-5) ** -0.7 for start in starts.tolist()]
        )
        assert compute_importance_weights(history.replay_buffer, starts, 0.7).tolist() == pytest.approx(
            weights / weights.max()
        )
        priorities = 3 * torch.rand(16, generator=rng, dtype=torch.float64) + 0.1
        set_priorities(history.replay_buffer, starts, priorities)
        expected_priorities |= dict(
            zip(reversed(starts.tolist()), reversed(priorities.tolist()), strict=True)
        )

    valid_starts = [start for start in sampler.candidate_range if history.slots[start].action is not None]
    sampling_weights = np.array(
        [expected_priorities.get(start, 1.0) if prioritized else 1.0 for start in valid_starts]
    )
    expected = 200_000 * sampling_weights / sampling_weights.sum()
    counts = (
        sampler.sample_indices(200_000, rng).bincount(minlength=history.replay_buffer.write_count).numpy()
    )
    assert counts[valid_starts].sum() == 200_000
    assert (abs(counts[valid_starts] - expected) < 5 * expected**0.5).all()
