"""Model diagnostics on models with known errors."""

import math

import pytest
import torch

from datamodules.envs.episode import Trajectory
from modules.world.analysis import compute_diversity_ratio, compute_model_errors, return_gap_bounds
from tests.helpers.linear_dynamics import sample_trajectories, step_backward, step_forward


def make_constant_trajectories(positions, length):
    return [
        Trajectory(torch.full((length + 1, 1), position), torch.zeros(length, 1), torch.zeros(length))
        for position in positions
    ]


def test_return_gap_bounds_match_the_paper():
    assert return_gap_bounds(5, 5, 0.01, 0.01) == pytest.approx((190.876, 200.876), abs=5e-4)


def test_exact_models_have_zero_error():
    errors = compute_model_errors(sample_trajectories(3, 7), step_forward, step_backward)
    assert max(errors.values()) < 1e-9
    assert "compounding/forward/3" in errors and "compounding/forward/5" not in errors


def test_compounding_errors_of_models_with_a_known_bias():
    # The true state is constant. The forward model adds 1 per step, and the backward model adds 2.
    errors = compute_model_errors(
        make_constant_trajectories((0.0, 50.0), length=8),
        lambda states, actions: (actions[:, 0], states + 1),
        lambda states, actions: (actions[:, 0], states + 2),
    )
    assert (errors["error/forward"], errors["error/backward"]) == (1 / 2, 4 / 2)
    assert errors["compounding/forward/2"] == (1 + 4 + 9 + 16) / 4
    assert errors["compounding/bidirectional/2"] == (1 + 4 + 4 + 16) / 4
    assert (errors["at_depth/forward/3"], errors["at_depth/backward/3"]) == (9, 36)


def test_dtw_ratio_is_one_for_an_exact_model_and_lower_for_collapsed_rollouts():
    trajectories = make_constant_trajectories((-1.0, 1.0), length=16)

    def compute_ratio(dynamics):
        return compute_diversity_ratio(trajectories, torch.zeros_like, dynamics)

    assert compute_ratio(lambda states, actions: (actions, states)) == 1
    # Only the first of a segment's nine states then differs between rollouts.
    assert compute_ratio(lambda states, actions: (actions, 0 * states)) == pytest.approx(1 / math.sqrt(9))
