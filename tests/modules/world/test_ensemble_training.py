"""Refits of an ensemble on a linear-Gaussian system."""

import pytest
import torch

from modules.world.ensemble import Ensemble, EnsembleSettings
from modules.world.ensemble_training import fit_ensemble
from modules.world.simulator import EnsembleSimulator
from tests.helpers.linear_dynamics import NOISE_STD, A, B, sample_transitions, step_forward


def compute_rms_error(actual, expected):
    return (actual - expected).square().mean().sqrt()


@pytest.mark.parametrize("is_backward", [False, True])
def test_ensemble_recovers_linear_dynamics_and_noise(is_backward, rng):
    ensemble = Ensemble(2, 1, EnsembleSettings(hidden_dim=24, learning_rate=4e-3), is_backward)
    fit_ensemble(ensemble, sample_transitions(5000), ensemble.build_optimizer(), rng)

    states, actions, _, _, next_states = sample_transitions(4000)
    input_states, expected_mean, expected_std = states, step_forward(states, actions)[1], NOISE_STD
    if is_backward:  # Bayes' rule for Gaussians
        precision = torch.diag(NOISE_STD**-2)
        covariance = (torch.eye(2) + A.T @ precision @ A).inverse()
        input_states, expected_std = next_states, covariance.diag().sqrt()
        expected_mean = (next_states - actions @ B.T) @ precision @ A @ covariance
    expected_rewards = step_forward(expected_mean if is_backward else states, actions)[0]

    simulator = EnsembleSimulator(ensemble, rng)
    mean_rewards, mean_states = simulator.step_mean(input_states, actions)
    assert compute_rms_error(mean_states, expected_mean) < 0.04
    assert compute_rms_error(mean_rewards, expected_rewards) < 0.04
    _, sampled_states = simulator.step(input_states, actions)
    assert (sampled_states - expected_mean).std(0) == pytest.approx(expected_std, rel=0.12)


def test_refit_stops_at_its_limits_and_restores_best_weights(rng):
    transitions = sample_transitions(100)

    def run_refit(ensemble):
        return fit_ensemble(ensemble, transitions, ensemble.build_optimizer(), rng)

    constant_ensemble = Ensemble(2, 1, EnsembleSettings(hidden_dim=8, learning_rate=0, batch_size=32))
    assert run_refit(constant_ensemble)[1] == 7 * 3  # seven passes over 80 rows
    assert run_refit(Ensemble(2, 1, EnsembleSettings(hidden_dim=8, batch_size=32, max_updates=4)))[1] == 4

    ensemble, recorded_errors = Ensemble(2, 1, EnsembleSettings(hidden_dim=8, learning_rate=0.3)), []

    def record_errors(batch):
        recorded_errors.append(Ensemble.compute_member_errors(ensemble, batch))
        return recorded_errors[-1]

    ensemble.compute_member_errors = record_errors
    elite_error, _ = run_refit(ensemble)
    *pass_errors, restored_errors = recorded_errors
    assert (restored_errors <= torch.stack(pass_errors).amin(0) / 0.99).all()
    assert (restored_errors < pass_errors[-1]).any()
    assert ensemble.elites.tolist() == restored_errors.argsort()[:5].tolist()
    assert elite_error == restored_errors[ensemble.elites].mean()
