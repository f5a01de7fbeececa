"""SLBO's deterministic model."""

import pytest
import torch

from datamodules.replay.batches import TransitionBatch
from modules.algorithms.slbo.model import DeterministicModel
from modules.core.optimization import make_adam
from modules.world.analysis import extract_segments
from tests.helpers.linear_dynamics import sample_trajectories


def test_multistep_loss_recovers_linear_dynamics():
    states, actions, rewards = extract_segments(sample_trajectories(100, 3), 2)
    sequences = TransitionBatch(states[:-1], actions, rewards, torch.ones_like(rewards), states[1:])
    model = DeterministicModel(2, 1, 128)
    model.fit_normalizers(TransitionBatch(*(field.flatten(0, 1) for field in sequences)))
    optimizer = make_adam(model.parameters(), torch.device("cpu"), lr=1e-3)
    # E‖x‖/√3 for three features of unit variance
    assert model.compute_loss(sequences).item() == pytest.approx(0.92, abs=0.05)
    for _ in range(1000):
        optimizer.zero_grad()
        model.compute_loss(sequences).backward()
        optimizer.step()
    torch.testing.assert_close(model(states[0], actions[0]), (rewards[0], states[1]), atol=0.15, rtol=0)
