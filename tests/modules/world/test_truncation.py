"""The uncertainty measures and the thresholds that end rollouts."""

import math

import pytest
import torch

from modules.world.ensemble import Ensemble, EnsembleSettings
from modules.world.model_buffer import ModelBuffer
from modules.world.simulator import EnsembleSimulator
from modules.world.truncation import THRESHOLD_HISTORY_LENGTH, RolloutTruncation, TruncationSettings
from modules.world.uncertainty import compute_cycle_error, compute_disagreement, step_with_uncertainty
from tests.helpers.linear_dynamics import never_terminates, step_backward, step_forward


def test_disagreement_matches_the_reference():
    """The value is from MACURA's code, Data-Science-in-Mechanical-Engineering/macura at af4e0d8."""
    means, variances = torch.tensor([[0.0, 2, 0], [1, 1, 4]]).double()[..., None, None]
    assert compute_disagreement(means, variances.log()).item() == pytest.approx(0.307715, abs=1e-6)


@pytest.mark.parametrize(("model", "inverse"), [(step_forward, step_backward), (step_backward, step_forward)])
@pytest.mark.parametrize(("bias", "step_std", "expected"), [(0, 1.0, 0), (2, 1.0, 4), (2, 4.0, 0.25)])
def test_cycle_error_is_the_squared_scaled_bias_of_the_inverse(model, inverse, bias, step_std, expected):
    def step_with_bias(states, actions):
        rewards, predicted_states = inverse(states, actions)
        return rewards, predicted_states + torch.tensor([bias, 0])

    states, actions = torch.randn(5, 2), torch.randn(5, 1)
    step_stds = torch.tensor([step_std, 1])
    errors = compute_cycle_error(states, actions, model(states, actions)[1], step_with_bias, step_stds)
    assert errors.tolist() == pytest.approx([expected] * 5, abs=1e-5)


@torch.no_grad()
def make_constant_ensemble(means, variances):
    """Return three members for one state dimension, of which the first two are the elites."""
    ensemble = Ensemble(1, 1, EnsembleSettings(3, 2, hidden_dim=2))
    ensemble.max_log_variance.fill_(30)
    ensemble.min_log_variance.fill_(-30)
    ensemble.layers[-1].weight.zero_()
    ensemble.layers[-1].bias[:, 0, 1] = torch.tensor(means)
    ensemble.layers[-1].bias[:, 0, 3] = torch.tensor(variances).log()
    return ensemble


def measure_step(measure, ensemble, rng):
    states = torch.zeros(41, 1)
    simulator = EnsembleSimulator(ensemble, rng)
    return step_with_uncertainty(measure, simulator, None, torch.tensor([2.0]), states, states)


def test_variance_is_that_of_the_member_that_made_the_step(rng):
    ensemble = make_constant_ensemble([-100.0, 100, 0], [1.0, 8, 1])
    _, predicted_states, uncertainties = measure_step("variance", ensemble, rng)
    torch.testing.assert_close(uncertainties, torch.where(predicted_states[:, 0] < 0, 1 / 4, 8 / 4))


def test_disagreement_includes_the_members_that_are_not_elites(rng):
    uncertainties = measure_step("disagreement", make_constant_ensemble([0.0, 2, 0], [1.0, 1, 4]), rng)[2]
    assert uncertainties.tolist() == pytest.approx([0.307715] * 41, abs=1e-5)


def generate_stored_steps(truncation, uncertainties, scheduled_length=1, is_terminal=never_terminates):
    """Return each stored (row, step), for a state (row, step) whose u is ``uncertainties[row][step]``."""
    table = torch.tensor(uncertainties)

    def step_by_one(states, actions):
        return states[:, 0], states + torch.tensor([0, 1]), table[tuple(states.long().T)]

    states = torch.tensor([[float(row), 0] for row in range(len(table))])
    steps = truncation.generate_steps(states, scheduled_length, torch.zeros_like, step_by_one, is_terminal, 1)
    return sorted(tuple(state) for step in steps for state in step.observation.long().tolist())


def test_threshold_averages_over_refits_and_ends_a_rollout_at_its_first_uncertain_step():
    truncation = RolloutTruncation(TruncationSettings(3, threshold_scale=2))
    truncation.update_threshold(torch.tensor([1, math.nan, math.inf]))
    assert truncation.threshold == 2
    uncertainties = [[1, 5, 1], [3, 3, 3], [3, 4, 1], [3, math.nan, 1]]
    stored_steps = generate_stored_steps(truncation, uncertainties)
    assert truncation.threshold == 4
    assert stored_steps == [(0, 0), (1, 0), (1, 1), (1, 2), (2, 0), (3, 0)]


def test_threshold_forgets_the_refits_before_its_history():
    truncation = RolloutTruncation(TruncationSettings())
    for quantile in [1e6] + [1.0] * THRESHOLD_HISTORY_LENGTH:
        truncation.update_threshold(torch.tensor([quantile]))
    assert truncation.threshold == 1


def test_matched_length_moves_transitions_to_the_most_certain_rollouts():
    truncation = RolloutTruncation(TruncationSettings(4, match_length=True))
    uncertainties = [[1.0, 2, 1, 1], [9, 0, 0, 0], [3, 3, 3, 3]]
    assert generate_stored_steps(truncation, uncertainties, 2) == [(0, k) for k in range(4)] + [
        (2, 0),
        (2, 1),
    ]
    assert truncation.threshold == 3


@pytest.mark.parametrize("scheduled_length", [1, 3, 6])
def test_matched_length_stores_as_many_transitions_as_the_scheduled_length(scheduled_length):
    def is_terminal(states):
        return states[:, 1] > states[:, 0] % 7

    uncertainties = torch.rand(70, 6)
    truncation = RolloutTruncation(TruncationSettings(5, match_length=True))
    stored_steps = generate_stored_steps(truncation, uncertainties.tolist(), scheduled_length, is_terminal)

    peaks, max_length = uncertainties.cummax(1).values, max(5, scheduled_length)
    candidates = [(row, step) for row in range(70) for step in range(min(row % 7 + 1, max_length))]
    expected_count = sum(step < scheduled_length for _, step in candidates)
    assert stored_steps == sorted(sorted(candidates, key=lambda index: peaks[index])[:expected_count])


def test_keep_newest_discards_the_oldest_rows_of_a_wrapped_buffer():
    buffer = ModelBuffer(1)
    buffer.set_capacity(5)
    buffer.add_rows(torch.arange(7.0)[:, None])
    buffer.keep_newest(3)
    assert buffer.rows[: len(buffer), 0].tolist() == [4, 5, 6]
    assert buffer.sample((50,), torch.Generator()).unique().tolist() == [4, 5, 6]
