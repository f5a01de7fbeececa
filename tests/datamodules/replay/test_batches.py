"""Sequences and n-step transitions, compared with a list-based reference."""

import numpy as np
import pytest
import torch

from datamodules import EnvSpec
from datamodules.replay.batches import gather_sequences, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from tests.helpers.replay_history import ReplayHistory, get_frame_values, get_valid_starts


@pytest.mark.parametrize("seed", range(12))
def test_sequences_without_episode_crossing_have_consecutive_frames(seed):
    for history in ReplayHistory(seed).iter_snapshots():
        starts = get_valid_starts(Sampler(history.replay_buffer, sequence_length=3 + 2))
        sequences = gather_sequences(history.replay_buffer, torch.tensor(starts, dtype=torch.long), horizon=3)
        assert sequences.mask.all()
        assert (sequences.observations[:, :, -1].diff(dim=0) == 1).all()
        assert get_frame_values(sequences.observations) == [
            [history.slots[t + k].observation for t in starts] for k in range(4)
        ]
        assert sequences.actions.tolist() == [[history.slots[t + k].action for t in starts] for k in range(3)]


@pytest.mark.parametrize("seed", range(12))
def test_sequences_are_masked_from_the_first_episode_boundary(seed):
    for history in ReplayHistory(seed).iter_snapshots():
        starts = get_valid_starts(
            Sampler(history.replay_buffer, sequence_length=5, allow_episode_crossing=True)
        )
        mask = gather_sequences(history.replay_buffer, torch.tensor(starts), horizon=3).mask
        assert mask.tolist() == [
            [not any(slot.is_boundary for slot in history.slots[t : t + k + 1]) for t in starts]
            for k in range(4)
        ]


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("seed", range(12))
def test_n_step_return_stops_at_a_boundary_and_truncation_bootstraps_from_the_final_frame(seed, n_step):
    for history in ReplayHistory(seed).iter_snapshots():
        starts = get_valid_starts(
            Sampler(history.replay_buffer, sequence_length=n_step, allow_episode_crossing=n_step > 1)
        )
        batch = gather_transitions(history.replay_buffer, torch.tensor(starts), n_step, 0.9, torch.float64)
        for row, start in enumerate(starts):
            reward, discount = 0.0, 1.0
            for slot in history.slots[start : start + n_step]:
                reward, discount = reward + discount * slot.reward, discount * 0.9 * (not slot.terminal)
                if slot.is_boundary:
                    break
            assert get_frame_values(batch.observation[row]) == history.slots[start].observation
            assert batch.action[row] == history.slots[start].action
            assert (batch.reward[row].item(), batch.discount[row].item()) == pytest.approx((reward, discount))
            if discount:
                assert get_frame_values(batch.next_observation[row]) == [
                    *slot.observation[1:],
                    slot.observation[-1] + 1,
                ]


@pytest.mark.parametrize(("row_count", "scheduled_n_step"), [(3, None), (10, torch.tensor(3))])
@pytest.mark.parametrize(
    ("offset", "start", "expected"),
    [
        (-1, 10, (1.75, 0.125, 12)),
        (-1, 28, (1.75, 0.125, 30)),
        (-1, 29, (1.5, 0)),
        (0, 10, (1.75, 0.125, 13)),
        (0, 28, (1.75, 0)),
        (-1, 39, (1.5, 0.25, 41)),  # a time limit bootstraps from the final state
    ],
)
def test_bootstrap_offset(offset, start, expected, row_count, scheduled_n_step):
    replay_buffer = ReplayBuffer(EnvSpec((1,), 2, True), capacity=64)
    replay_buffer.start_episode(np.float32([0]))
    for t in range(41):
        replay_buffer.add_transition(0, 1.0, np.float32([t + 1]), terminal=t == 30, reset=t == 40)
    batch = gather_transitions(
        replay_buffer, torch.tensor([start]), row_count, 0.5, torch.float64, scheduled_n_step, offset
    )
    actual = batch.reward.item(), batch.discount.item(), batch.next_observation.item()
    assert actual[: len(expected)] == expected
