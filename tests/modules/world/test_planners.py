"""Planners on problems with known optima."""

import pytest
import torch

from modules.world.planners import CEM, ClippedCEM, compute_rollout_returns, plan_random_shooting
from tests.helpers.linear_dynamics import never_terminates


def test_rollout_returns_include_the_terminal_reward_and_no_later_ones():
    returns = compute_rollout_returns(
        torch.tensor([[0.0], [8.0], [torch.nan]]),
        select_actions=lambda states, _: states,
        horizon=3,
        dynamics=lambda states, _: (states[:, 0] + 1, states + 1),
        is_terminal=lambda states: states[:, 0] == 10,
        discount=0.5,
        value_function=lambda states: 8 * states[:, 0],
    )
    assert returns.tolist() == [1 + 2 / 2 + 3 / 4 + 24 / 8, 9 + 10 / 2, -1e6]


def test_mpc_finds_the_optimum_of_a_delayed_reward():
    # The reward is −a², and the value two steps later is −(s − 1)², so a* = γ² / (1 + γ²).
    action = plan_random_shooting(
        torch.zeros(1),
        candidates=torch.linspace(-1, 1, 2001)[:, None],
        policy=torch.zeros_like,
        horizon=2,
        dynamics=lambda states, actions: (-actions[:, 0].square(), states + actions),
        is_terminal=never_terminates,
        discount=0.5,
        value_function=lambda states: -(states[:, 0] - 1).square(),
    )
    assert action.item() == pytest.approx(0.2, abs=1e-3)


def test_cem_finds_a_known_optimum_and_stays_in_bounds(rng):
    optimum, populations = torch.tensor([[0.4, -0.3], [-0.5, 0.1]]), []

    def score_plans(plans):
        populations.append(plans)
        return -(plans - optimum).square().sum((1, 2))

    def run_cem(iterations, rng):
        return CEM(2, iterations=iterations).optimize_plan(torch.zeros(2, 2), score_plans, rng)

    assert run_cem(20, rng) == pytest.approx(optimum, abs=0.02)
    assert populations[-1].var(0).max() < 0.0015
    assert torch.equal(*(run_cem(iterations, torch.Generator().manual_seed(0)) for iterations in (19, 40)))
    optimum = torch.full((2, 2), 3.0)
    # About 2% of searches converge early in one coordinate, so the test takes a median.
    plans = torch.stack([run_cem(20, rng) for _ in range(15)])
    assert plans.amin((1, 2)).median() > 0.94
    assert torch.cat(populations).abs().max() <= 1


def test_clipped_cem_finds_the_optimum_of_each_search(rng):
    optimum = torch.linspace(-0.8, 0.8, 12)
    optima = torch.stack([optimum, -optimum], 1)[..., None]

    def score_plans(plans):
        assert plans.shape == (12, 2, 1000, 1) and plans.abs().max() <= 1
        return -(plans - optima[:, :, None]).square().sum((0, 3))

    torch.testing.assert_close(ClippedCEM().optimize_plans(2, 1, score_plans, rng), optima, rtol=0, atol=0.02)


def test_clipped_cem_reaches_the_action_bound(rng):
    plans = ClippedCEM().optimize_plans(1, 1, lambda plans: plans.sum((0, 3)), rng)
    assert 0.95 < plans.min() <= plans.max() <= 1
