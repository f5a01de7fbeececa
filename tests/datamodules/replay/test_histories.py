"""Histories, compared with a plain list of the same slots."""

import pytest
import torch

from datamodules.replay.histories import gather_histories
from datamodules.replay.samplers import Sampler
from tests.helpers.replay_history import ReplayHistory, get_frame_values, get_valid_starts


def build_expected_history(history, last_slot, frame_count):
    """Return (observation, previous action, reward, is_first, is_valid) of each frame."""
    slots, last = history.slots, history.slots[last_slot]
    oldest_slot = Sampler(history.replay_buffer).candidate_range.start
    first_slot = last_slot
    while first_slot > oldest_slot:
        previous = slots[first_slot - 1]
        if previous.action is None or previous.is_boundary:
            break
        first_slot -= 1
    has_next_image = not (last.terminal and last.reset)
    observations = [slot.observation for slot in slots[first_slot : last_slot + 1]]
    observations.append(slots[last_slot + has_next_image].observation)
    frames = [(observations[0], 0, 0, True, False)] * frame_count + [(observations[0], 0, 0, True, True)]
    for slot, observation in zip(range(first_slot, last_slot + 1), observations[1:], strict=True):
        is_valid = slot < last_slot or has_next_image
        frames.append((observation, slots[slot].action, slots[slot].reward, False, is_valid))
    return frames[-frame_count:]


@pytest.mark.parametrize("seed", range(6))
def test_histories_match_the_reference(seed):
    frame_count = 2 + 2 * seed
    for history in ReplayHistory(seed).iter_snapshots():
        last_slots = get_valid_starts(Sampler(history.replay_buffer))
        batch = gather_histories(history.replay_buffer, torch.tensor(last_slots), frame_count, torch.float64)
        assert batch.rewards.dtype == torch.float64
        assert batch.terminal.tolist() == [history.slots[slot].terminal for slot in last_slots]
        for index, last_slot in enumerate(last_slots):
            fields = [field[:, index].tolist() for field in batch[1:5]]
            actual = list(zip(get_frame_values(batch.observations[:, index]), *fields, strict=True))
            assert actual == build_expected_history(history, last_slot, frame_count)


def test_sequences_from_a_sampler_stay_inside_one_episode():
    for history in ReplayHistory(0).iter_snapshots():
        starts = Sampler(history.replay_buffer, 4).get_valid_indices()
        batch = gather_histories(history.replay_buffer, starts + 3, 5, torch.float32)
        assert batch.is_valid[:-1].all() and not batch.is_first[1:].any()
