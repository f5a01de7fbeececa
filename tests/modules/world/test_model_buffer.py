"""The model buffer and its row format."""

import numpy as np
import torch

from modules.world.model_buffer import ModelBuffer, pack_transitions, unpack_transitions
from tests.helpers.linear_dynamics import sample_transitions


def test_buffer_stays_fifo_across_resizing_and_serialization():
    rng, buffer, expected_rows, write_count = np.random.default_rng(0), ModelBuffer(1), [], 0
    for _ in range(400):
        if rng.random() < 0.3:
            buffer.set_capacity(int(rng.integers(12)))
        new_rows = range(write_count, write_count + int(rng.integers(15)))
        buffer.add_rows(torch.tensor(new_rows).float()[:, None])
        expected_rows = [*expected_rows, *new_rows][::-1][: len(buffer.rows)][::-1]
        write_count = new_rows.stop
        state_dict, buffer = buffer.state_dict(), ModelBuffer(1)
        buffer.load_state_dict(state_dict)
        assert sorted(buffer.rows[: len(buffer), 0].tolist()) == expected_rows


def test_unpacking_inverts_packing():
    transitions = sample_transitions(4)
    actual = unpack_transitions(pack_transitions(transitions), 2)
    torch.testing.assert_close(actual, transitions, rtol=0, atol=0)
