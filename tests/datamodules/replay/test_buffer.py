"""Allocation, growth and checkpoints of the replay buffer."""

import numpy as np
import pytest
import torch

from datamodules import AtariTask, DMCTask, EnvSpec, ReplayDataModule
from datamodules.replay.batches import gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from tests.helpers.replay_history import ReplayHistory, get_frame_values


def test_state_dict_contains_only_the_written_rows(tmp_path):
    replay_buffer = ReplayBuffer(EnvSpec((3, 50, 50), 2, False, frame_stack=3), capacity=10_000)
    replay_buffer.start_episode(np.ones((3, 50, 50), np.uint8))
    torch.save(replay_buffer.state_dict(), tmp_path / "buffer.pt")
    assert (tmp_path / "buffer.pt").stat().st_size < 20_000


@pytest.mark.parametrize(
    ("make_task", "step_count", "capacity", "gigabytes"),
    [
        (lambda: DMCTask("cheetah-run"), 500_000, 100_000, 3.1),
        (lambda: AtariTask("pong"), 100_000, 1_000_000, 0.75),
    ],
)
def test_each_frame_is_allocated_once(make_task, step_count, capacity, gigabytes):
    data = ReplayDataModule(make_task(), step_count, capacity=capacity)
    assert data.capacity >= 100_000
    assert ReplayBuffer(data.spec, data.capacity, "meta").nbytes <= gigabytes * 1e9


def assert_buffer_matches_slots(replay_buffer, slots):
    starts = Sampler(replay_buffer).get_valid_indices()
    batch = gather_transitions(replay_buffer, starts, 1, 1.0, torch.float64)
    assert get_frame_values(batch.observation) == [slot.observation for slot in slots]
    assert batch.action.tolist() == [slot.action for slot in slots]


@pytest.mark.parametrize("seed", range(6))
def test_buffer_grows_to_max_capacity_before_it_overwrites(seed):
    history = ReplayHistory(seed)
    history.replay_buffer, history.slots = (
        ReplayBuffer(history.replay_buffer.spec, capacity=5, max_capacity=1000),
        [],
    )
    history.start_episode()
    for _ in history.iter_snapshots():
        restored = ReplayBuffer(history.replay_buffer.spec, capacity=5, max_capacity=1000)
        restored.load_state_dict(history.replay_buffer.state_dict())
        for replay_buffer in history.replay_buffer, restored:
            assert_buffer_matches_slots(
                replay_buffer, [slot for slot in history.slots if slot.action is not None]
            )


@pytest.mark.parametrize("seed", range(6))
def test_wrapped_buffer_keeps_its_transitions_when_loaded_into_a_larger_one(seed):
    history = ReplayHistory(seed)
    for _ in range(100):
        history.step()
    first_valid_slot, state = (
        Sampler(history.replay_buffer).candidate_range.start,
        history.replay_buffer.state_dict(),
    )
    history.replay_buffer = ReplayBuffer(history.replay_buffer.spec, capacity=1000)
    history.replay_buffer.load_state_dict(state)
    for _ in range(50):
        history.step()
    expected = [slot for slot in history.slots[first_valid_slot:] if slot.action is not None]
    assert_buffer_matches_slots(history.replay_buffer, expected)


def test_state_dict_keeps_the_keys_of_the_checkpoint_format():
    assert list(ReplayHistory(0).replay_buffer.state_dict()) == [
        *("frames", "actions", "rewards", "acted", "terminal", "reset", "age", "priority"),
        *("new_priority", "count", "longest", "newest_age"),
    ]


def test_graph_state_declarations_name_existing_attributes():
    names = {*ReplayBuffer.host_only_attributes, *ReplayBuffer.unsnapshotted_attributes}
    assert names <= vars(ReplayHistory(0).replay_buffer).keys()
