"""Dreamer's free nats, actor, returns and gradients."""

import math
from copy import deepcopy

import pytest
import torch
from torch import nn

from datamodules import ranks
from modules.algorithms.dreamer import compute_lambda_returns
from modules.algorithms.rssm_agent import RSSMAgent
from tests.helpers.rssm_agents import make_small_dreamer
from tests.helpers.toys import ToyTask, make_random_replay_buffer

SPEC = ToyTask("reach").get_spec()


def test_preprocessing_scales_bytes_and_keeps_its_input():
    observations = torch.tensor([0, 51, 255], dtype=torch.uint8).view(3, 1, 1)
    images = make_small_dreamer(SPEC).preprocess_observations(observations, None)
    assert images[0, 0].tolist() == pytest.approx([-0.5, -0.3, 0.5]) and observations.max() == 255


@pytest.mark.parametrize(("second_kl", "expected_loss", "expected_gradient"), [(4, 3, 0), (7, 4, 0.5)])
def test_free_nats_apply_to_the_batch_mean(second_kl, expected_loss, expected_gradient):
    kl = torch.tensor([1.0, second_kl], requires_grad=True)
    loss = make_small_dreamer(SPEC).compute_kl_loss(kl)
    assert loss == expected_loss and torch.autograd.grad(loss, kl)[0].tolist() == [expected_gradient] * 2


def test_free_nats_apply_to_the_mean_over_the_ranks(monkeypatch):
    monkeypatch.setattr(ranks, "get_world_size", lambda: 2)
    monkeypatch.setattr(ranks, "all_reduce_mean_", lambda tensors: tensors[0].add_(7).div_(2))
    assert make_small_dreamer(SPEC).compute_kl_loss(torch.ones(1, requires_grad=True)) == 4


@pytest.mark.parametrize(("return_lambda", "expected"), [(0.5, [10.25, 17]), (0, [11, 17]), (1, [9.5, 17])])
def test_lambda_returns_have_the_known_values(return_lambda, expected):
    rewards, values = torch.tensor([1.0, 2, 3]), torch.tensor([10.0, 20, 30])
    assert compute_lambda_returns(rewards[:-1], values[1:], 0.5, return_lambda).tolist() == expected


def test_actor_has_the_known_initial_std_and_a_bounded_mean():
    agent = make_small_dreamer(SPEC).double()
    nn.init.zeros_(agent.actor[-1].weight)
    agent.actor[-1].bias.data[1] = 1000
    mean, std = agent.compute_action_distribution(torch.randn(1, 11).double())
    assert mean.tolist() == [[0, 5]] and std[0].tolist() == pytest.approx([5.0001] * 2, abs=1e-12)


def test_evaluation_selects_the_mode_after_the_tanh():
    """For u ~ N(μ, σ²), the density of tanh(u) peaks where u = μ + 2σ²·tanh(u). Here that is u = ±1."""
    agent, rng = make_small_dreamer(SPEC), torch.Generator().manual_seed(0)
    mean = (1 - 0.5 * math.tanh(1)) * torch.tensor([[1.0], [-1.0]]).repeat(500, 1)
    agent.compute_action_distribution = lambda _: (mean, torch.full_like(mean, 0.5))
    pre_tanh = agent.select_actions(None, rng, explore=False).atanh()
    assert (pre_tanh - mean.sign()).abs().mean() < 0.02
    noise = agent.select_actions(None, rng, explore=True).atanh() - mean
    assert [noise.std().item(), (noise * mean).mean().item()] == pytest.approx([0.5, 0], abs=0.04)


def test_each_network_receives_only_the_gradient_of_its_own_loss():
    agent = make_small_dreamer(SPEC, horizon=4, discount=0.9, return_lambda=0.7, free_nats=0).double()
    reference, rng = deepcopy(agent), torch.Generator().manual_seed(0)
    batch, noise = agent.sample_batch(make_random_replay_buffer(SPEC), rng), agent.sample_random_inputs(rng)
    _, metrics = agent.compute_gradients(batch, noise)

    features = [RSSMAgent.compute_gradients(reference, batch, noise)[0].flatten(0, 1)]
    for actor_noise, prior_noise in zip(noise["actor"], noise["prior"], strict=True):
        mean, std = reference.compute_action_distribution(features[-1].detach())
        features.append(
            reference.rssm.imagine_step(features[-1], (mean + std * actor_noise).tanh(), prior_noise)
        )
    returns, actor_loss, value_loss = reference.value_model(features[4]), 0, 0
    for step in 3, 2, 1:
        bootstrap = 0.3 * reference.value_model(features[step + 1]) + 0.7 * returns
        returns = reference.reward_model(features[step]) + 0.9 * bootstrap
        errors = reference.value_model(features[step].detach()) - returns.detach()
        actor_loss -= 0.9 ** (step - 1) * returns.mean() / 3
        value_loss += 0.9 ** (step - 1) * errors.square().mean() / 2 / 3
    actor_loss.backward(inputs=list(reference.actor.parameters()))
    value_loss.backward()

    torch.testing.assert_close([metrics["loss/actor"], metrics["loss/value"]], [actor_loss, value_loss])
    gradients = ({name: weight.grad for name, weight in x.named_parameters()} for x in (agent, reference))
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-12)
