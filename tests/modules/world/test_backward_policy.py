"""The backward policy on a known conditional distribution."""

import pytest
import torch

from modules.world.backward_policy import BackwardPolicy


@pytest.mark.parametrize("loss", ["likelihood", "gan"])
def test_backward_policy_learns_the_conditional_action_distribution(loss, rng):
    policy = BackwardPolicy(2, 1, 64, loss, std=None)
    optimizers = policy.build_optimizers(torch.device("cpu"), 3e-4)
    # At a constant learning rate, the GAN's mean oscillates around the optimum by about 0.1.
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizers["backward_policy"], 2000)
    for _ in range(2000):
        states = 2 * torch.rand(128, 2) - 1
        actions = 0.5 * states[:, :1] + 0.2 * torch.randn(128, 1)
        policy.update(states, actions, torch.randn(128, 1), optimizers)
        scheduler.step()
    states = 2 * torch.rand(4000, 2) - 1
    mean, log_variance = (output.detach() for output in policy(states))
    assert (mean - 0.5 * states[:, :1]).abs().mean() < 0.03  # ignoring the state would give 0.25
    assert (log_variance / 2).exp().mean() == pytest.approx(0.2, rel=0.1)
    policy.std = 0.1
    assert (policy.sample(states, rng) - mean).abs().max() == pytest.approx(0.2, abs=0.005)
