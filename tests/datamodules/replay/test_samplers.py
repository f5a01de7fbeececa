"""Valid start slots, compared with a list-based reference."""

from itertools import product

import pytest
import torch

from datamodules.replay.samplers import Sampler
from tests.helpers.replay_history import ReplayHistory, get_valid_starts


@pytest.mark.parametrize("seed", range(12))
def test_valid_starts_have_a_complete_stored_sequence(seed):
    for history, sequence_length, allow_crossing in (
        (history, *options)
        for history in ReplayHistory(seed).iter_snapshots()
        for options in product((1, 2, 5), (False, True))
    ):
        slots, replay_buffer = history.slots, history.replay_buffer
        first_slot = max(0, len(slots) - replay_buffer.capacity)
        first_slot += history.frame_stack_size - 1 if first_slot or allow_crossing else 0

        def is_valid(sequence, allow_crossing=allow_crossing):
            is_complete = all(slot.action is not None for slot in sequence) and not any(
                slot.is_boundary for slot in sequence[:-1]
            )
            return sequence[0].action is not None if allow_crossing else is_complete

        expected = [
            start
            for start in range(first_slot, len(slots) - sequence_length)
            if is_valid(slots[start : start + sequence_length])
        ]
        assert get_valid_starts(Sampler(replay_buffer, sequence_length, allow_crossing)) == expected


@pytest.mark.parametrize("seed", range(12))
def test_uniform_sampling_maps_even_quantiles_to_every_valid_start_once(seed):
    for history, recent_count in (
        (history, count) for history in ReplayHistory(seed).iter_snapshots() for count in (None, 7)
    ):
        if history.rng.random() < 0.3:
            history.replay_buffer.load_state_dict(history.replay_buffer.state_dict())
        sampler = Sampler(history.replay_buffer, recent_count=recent_count)
        expected = [slot for slot in sampler.candidate_range if history.slots[slot].action is not None]
        for offset in 1e-6, 1 - 1e-6:
            quantiles = (torch.arange(len(expected), dtype=torch.float64) + offset) / len(expected)
            assert sampler.find_starts(quantiles).tolist() == expected
