"""TRPO's step, advantage estimates and entropy."""

import pytest
import torch
from scipy import stats

from modules.algorithms.trpo import TRPO, NormalPolicy, compute_truncated_normal_entropy
from modules.core.advantages import compute_gae


@pytest.mark.parametrize("max_kl", [0.001, 0.01, 3.0])
def test_step_improves_the_policy_within_its_kl_limit(max_kl):
    policy, states = NormalPolicy(2, 8, 1), torch.randn(2000, 2)

    def compute_cost(normal):
        return ((normal.loc - states[:, :1]).square() + normal.scale.square()).mean()

    for _ in range(3):
        with torch.no_grad():
            old_distribution = policy(states)
        actions = old_distribution.sample()
        rewards = -(actions[:, 0] - states[:, 0]).square()
        reported_kl = TRPO(max_kl).step(policy, states, actions, (rewards - rewards.mean()) / rewards.std())
        kl = torch.distributions.kl_divergence(old_distribution, policy(states)).mean().item()
        assert kl == pytest.approx(reported_kl.item()) and 0 < kl <= 1.5 * max_kl
        if max_kl <= 1:
            assert kl > max_kl / 2 and compute_cost(policy(states)) < compute_cost(old_distribution)


def test_zero_advantages_leave_the_policy_unchanged():
    policy, states = NormalPolicy(2, 8, 1), torch.randn(50, 2)
    initial_mean = policy(states).loc.detach()
    assert TRPO().step(policy, states, torch.randn(50, 1), torch.zeros(50)) == 0
    assert torch.equal(policy(states).loc, initial_mean)


def test_gae_matches_known_values():
    rewards, values = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[1.0], [2.0], [3.0], [10.0]])
    advantages = compute_gae(rewards, values, torch.tensor([[True], [False], [True]]), 0.5, 0.5)
    assert advantages.flatten().tolist() == [1 + 0.25 * 0, 0, 6]
    advantages = compute_gae(rewards, values, torch.ones(3, 1, dtype=torch.bool), 0.5, 1.0)
    assert advantages[0] == 1 + 2 / 2 + 4 / 4 + 10 / 8 - 1


def test_truncated_normal_entropy_matches_scipy():
    entropy = compute_truncated_normal_entropy(torch.distributions.Normal(0.5, 1.5))
    assert entropy == pytest.approx(stats.truncnorm(-2.5 / 1.5, 1.5 / 1.5, 0.5, 1.5).entropy(), rel=1e-5)
