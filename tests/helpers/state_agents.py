"""Trains small state-based agents without a Trainer."""

import torch

from datamodules import EnvSpec, StepContext
from tests.helpers.toys import make_random_replay_buffer, make_small_state_agent

STATE_SPEC = EnvSpec((3,), actions=2, discrete=False)


def train_state_agent(method, step_count=1, spec=STATE_SPEC, **options):
    """Train for ``step_count`` steps. Return the agent, each step's metrics and the replay buffer."""
    torch.manual_seed(0)
    agent, replay_buffer = make_small_state_agent(method, spec, **options), make_random_replay_buffer(spec)
    agent.configure_optimizers()
    metrics = [agent.learn(StepContext(step, 0, None, replay_buffer, seed=0)) for step in range(step_count)]
    return agent, metrics, replay_buffer
