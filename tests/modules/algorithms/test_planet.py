"""PlaNet's preprocessing, free nats and planning."""

import pytest
import torch

from modules.world.planners import ClippedCEM
from tests.helpers.rssm_agents import make_small_planet
from tests.helpers.toys import ToyTask

SPEC = ToyTask("reach").get_spec()


def test_preprocessing_fills_bins_of_five_bits():
    observations = torch.tensor([0, 7, 8, 255], dtype=torch.uint8).view(4, 1, 1).expand(-1, 40, 40)
    images = make_small_planet(SPEC).preprocess_observations(observations, torch.Generator().manual_seed(0))
    bins = 32 * (images + 0.5)
    assert bins.amin((0, 1)).tolist() == pytest.approx([0, 0, 1, 31], abs=0.01)
    assert bins.amax((0, 1)).tolist() == pytest.approx([1, 1, 2, 32], abs=0.01)


def test_free_nats_apply_to_each_frame():
    kl = torch.tensor([1.0, 4.0], requires_grad=True)
    loss = make_small_planet(SPEC).compute_kl_loss(kl)
    assert loss == 0.5 and torch.autograd.grad(loss, kl)[0].tolist() == [0, 0.5]


def test_each_episode_is_planned_from_its_own_state():
    """The state moves by the action, and the reward is its negative squared distance from 0."""
    agent = make_small_planet(SPEC, planner=ClippedCEM(2, 200, 20, 10))
    agent.rssm.imagine_step = lambda features, actions, _: features + actions
    agent.reward_model.forward = lambda features: -features.square().sum(-1, keepdim=True)
    features = torch.tensor([[0.5, -0.2], [-0.7, 0.1], [3.0, -3.0]])
    actions = agent.select_actions(features, torch.Generator().manual_seed(0), explore=False)
    torch.testing.assert_close(actions, -features.clamp(-1, 1), rtol=0, atol=0.02)
