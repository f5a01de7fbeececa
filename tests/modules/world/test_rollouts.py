"""Rollouts in known dynamics, and the distribution of start states."""

import pytest
import torch

from modules.world.rollouts import generate_rollout_steps, sample_start_states
from tests.helpers.linear_dynamics import never_terminates, step_backward, step_forward


def test_backward_rollout_yields_valid_forward_transitions():
    def select_actions(states):
        return states[:, :1].tanh()

    states = torch.randn(5, 2)
    steps = list(
        generate_rollout_steps(states, 3, select_actions, step_backward, never_terminates, 0.9, True)
    )
    for step in steps:
        expected = step_forward(step.observation, step.action)
        torch.testing.assert_close((step.reward, step.next_observation), expected)
        assert torch.equal(step.next_observation, states)
        states = step.observation
    assert len(steps) == 3


@pytest.mark.parametrize(
    ("is_backward", "expected"),
    [(False, [(0, 1, 0.5), (1, 2, 0)]), (True, [(-1, 0, 0.5), (-2, -1, 0.5), (-3, -2, 0)])],
)
def test_rollout_ends_after_its_terminal_transition(is_backward, expected):
    def step_by_one(states, actions):
        return states[:, 0], states - 1 if is_backward else states + 1

    def is_terminal(states):
        return states[:, 0].abs() >= 2

    steps = generate_rollout_steps(
        torch.zeros(1, 1), 9, torch.zeros_like, step_by_one, is_terminal, 0.5, is_backward
    )
    actual = [(step.observation.item(), step.next_observation.item(), step.discount.item()) for step in steps]
    assert actual == expected


@pytest.mark.parametrize(("beta", "expected_beta"), [(0.0, 0.0), (0.7, 0.7), (50.0, 10 / 3)])
def test_start_states_follow_the_boltzmann_distribution(beta, expected_beta, rng):
    values = torch.tensor([1000.0, 1002.5, 1002.75, 1003.0])
    indices, capped_beta = sample_start_states(values.repeat(25_000), beta, rng)
    assert capped_beta == pytest.approx(expected_beta)
    frequencies = (indices % 4).bincount(minlength=4) / len(indices)
    assert frequencies == pytest.approx((expected_beta * values).softmax(0), abs=0.006)
    assert sample_start_states(torch.ones(3), beta, rng)[1] == pytest.approx(beta)
