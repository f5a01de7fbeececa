"""PPO's network, targets and loss, and the real steps that it and the simulations use."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from datamodules import EnvSpec
from datamodules.replay.buffer import ReplayBuffer
from modules.algorithms.simple import PPOSettings, ppo
from modules.algorithms.simple.real_steps import gather_real_rollouts, sample_start_slots

SPEC = EnvSpec((4, 2, 2), actions=2, discrete=True, frame_stack=4)


def make_replay_buffer(episode_lengths, capacity=200, terminal=True):
    """The frame before step t of the run is filled with t. The last episode is in progress."""
    replay_buffer, step = ReplayBuffer(SPEC, capacity), 0
    for episode_index, length in enumerate(episode_lengths):
        replay_buffer.start_episode(np.full(SPEC.observation_shape, step, np.uint8))
        for position in range(1, length + 1):
            step += 1
            is_last = position == length and episode_index < len(episode_lengths) - 1
            observation = np.full(SPEC.observation_shape, step, np.uint8)
            replay_buffer.add_transition(
                step % 2, 5.0 * (step % 3 - 1), observation, is_last and terminal, is_last
            )
    return replay_buffer


def make_constant_policy(value):
    policy = ppo.PolicyNetwork(SPEC, (2,), (1,), (1,), hidden_dim=2).double()
    nn.init.zeros_(policy.logit_head.weight)
    nn.init.zeros_(policy.value_head.weight)
    nn.init.constant_(policy.value_head.bias, value)
    return policy


def test_default_policy_has_17280_features():
    with torch.device("meta"):
        spec = EnvSpec((12, 105, 80), 6, discrete=True, frame_stack=4)
        policy = ppo.PolicyNetwork(spec, (32, 32), (5, 5), (2, 2), 128)
        logits, values = policy(torch.empty(3, 2, 12, 105, 80, dtype=torch.uint8))
    assert policy.trunk[-2].weight.shape == (128, 17_280)
    assert (logits.shape, values.shape) == ((3, 2, 6), (3, 2))


@pytest.mark.parametrize(("advantage", "expected_loss", "expected_gradient"), [(1, -1.1, 0), (-1, 1.5, 1)])
def test_policy_loss_is_clipped_only_where_it_improves(advantage, expected_loss, expected_gradient):
    ratio = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    loss = ppo.compute_clipped_losses(ratio, ratio.new_tensor(advantage), PPOSettings().clip_range)
    loss.backward()
    assert (loss.item(), ratio.grad.item()) == pytest.approx((expected_loss, expected_gradient))


def test_targets_and_loss_of_a_constant_policy():
    policy, settings = make_constant_policy(value=2), PPOSettings(discount=0.5, gae_lambda=0.5)
    rollouts = ppo.Rollouts(
        observations=torch.zeros(4, 1, *SPEC.observation_shape, dtype=torch.uint8),
        actions=torch.tensor([[0], [1], [0]]),
        rewards=torch.tensor([[1.0], [1.0], [-1.0]], dtype=torch.float64),
        not_done=torch.tensor([[True], [False], [True]]),
    )
    batch = ppo.compute_targets(policy, rollouts, settings)
    advantages = np.array([-0.25, -1, -2])  # the TD errors are 0, −1 and −2
    np.testing.assert_allclose(batch.returns[:, 0], advantages + 2)
    np.testing.assert_allclose(batch.advantages[:, 0], (advantages - advantages.mean()) / advantages.std())
    loss, _ = ppo.compute_ppo_loss(policy, batch, settings)
    assert loss.item() == pytest.approx(np.mean(advantages**2) - 0.01 * math.log(2))


@pytest.mark.parametrize(("transition_count", "minibatch_count"), [(49, 7), (199, 29)])
def test_minibatches_are_cut_from_three_permutations(transition_count, minibatch_count):
    indices = PPOSettings().sample_minibatch_indices(transition_count, torch.Generator())
    assert indices.shape == (minibatch_count, 20) == (PPOSettings().count_minibatches(transition_count), 20)
    assert (indices.flatten()[: 2 * transition_count].bincount() == 2).all()


@pytest.mark.parametrize("terminal", [False, True])
def test_real_rollouts_are_the_latest_steps_in_order(terminal):
    replay_buffer = make_replay_buffer([30, 4, 6], capacity=24, terminal=terminal)
    rollouts = gather_real_rollouts(replay_buffer, step_count=12, row_count=3, dtype=torch.float64)
    steps = torch.arange(28, 40).view(3, 4).T
    assert rollouts.observations[:, :, -1, 0, 0].long().equal(steps)
    next_steps = steps[1:]
    assert rollouts.actions.equal(next_steps % 2) and rollouts.rewards.equal((next_steps % 3 - 1).double())
    assert rollouts.not_done.equal((next_steps != 30) & (next_steps != 34))


def test_starts_are_uniform_over_the_latest_episodes_and_then_their_steps():
    replay_buffer = make_replay_buffer([50, 5, 23, 2])
    slots = sample_start_slots(replay_buffer, 30, 4000, torch.Generator().manual_seed(0))
    assert slots[0] == 58  # the last episode has no unpadded frame stack yet
    assert slots.unique().tolist() == [53, 54, *range(58, 78)]
    assert (slots < 55).double().mean().item() == pytest.approx(0.5, abs=0.03)


def test_starts_are_padded_if_every_episode_is_short():
    slots = sample_start_slots(make_replay_buffer([2, 2, 2]), 6, 50, torch.Generator().manual_seed(0))
    assert slots.unique().tolist() == [1, 3, 5]
