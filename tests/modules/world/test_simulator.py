"""The assignment of rows to an ensemble's elites."""

import pytest
import torch
from scipy import stats

from modules.world.ensemble import Ensemble, EnsembleSettings
from modules.world.simulator import EnsembleSimulator


@pytest.mark.parametrize("row_count", [1, 7, 2503])
def test_each_row_uses_one_uniformly_sampled_elite(row_count, rng):
    ensemble = Ensemble(2, 1, EnsembleSettings(hidden_dim=4))
    ensemble.elites.copy_(torch.tensor([6, 0, 3, 2, 5]))
    ensemble.layers[-1].weight.data.zero_()
    ensemble.layers[-1].bias.data[:, 0, :2] = torch.arange(7.0)[:, None]  # each member outputs its index
    simulator, states = EnsembleSimulator(ensemble, rng, stochastic=False), torch.randn(row_count, 2)
    steps = [simulator.step(states, torch.zeros(row_count, 1)) for _ in range(200)]
    for members, next_states in steps:
        assert torch.equal(next_states[:, 0], states[:, 0] + members)
    for row in (0, -1):
        members, counts = torch.stack([members[row] for members, _ in steps]).unique(return_counts=True)
        assert members.tolist() == [0, 2, 3, 5, 6] and stats.chisquare(counts).pvalue > 1e-3
