"""A linear-Gaussian system with known dynamics: s′ = A·s + B·a + noise, r = s₀ + a + noise, s ~ N(0, I)."""

import torch

from datamodules import EnvSpec
from datamodules.envs.episode import Trajectory
from datamodules.replay.batches import TransitionBatch

A = torch.tensor([[0.9, 0.3], [-0.2, 0.8]])
B = torch.tensor([[0.5], [-1.0]])
NOISE_STD = torch.tensor([0.1, 0.2])

never_terminates = EnvSpec((2,), 1, False).is_terminal


def step_forward(states, actions):
    """Return the rewards and the next states, without noise."""
    return states[..., 0] + actions[..., 0], states @ A.T + actions @ B.T


def step_backward(next_states, actions):
    """Return the rewards and the previous states, without noise."""
    states = (next_states - actions @ B.T) @ A.inverse().T
    return step_forward(states, actions)[0], states


def sample_transitions(row_count):
    """Sample independent transitions with noise."""
    states, actions = torch.randn(row_count, 2), 2 * torch.rand(row_count, 1) - 1
    rewards, next_states = step_forward(states, actions)
    rewards = rewards + 0.1 * torch.randn(row_count)
    next_states = next_states + NOISE_STD * torch.randn(row_count, 2)
    return TransitionBatch(states, actions, rewards, torch.ones(row_count), next_states)


def sample_trajectories(trajectory_count, length):
    """Sample trajectories without noise."""
    trajectories = []
    for actions in 2 * torch.rand(trajectory_count, length, 1) - 1:
        states = [torch.randn(2)]
        for action in actions:
            states.append(step_forward(states[-1], action)[1])
        states = torch.stack(states)
        trajectories.append(Trajectory(states, actions, step_forward(states[:-1], actions)[0]))
    return trajectories
