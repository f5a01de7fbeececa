"""SAC from states."""

import math

import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from datamodules import MuJoCoTask, ReplayDataModule
from datamodules.replay.samplers import Sampler
from modules.world.model_buffer import unpack_transitions
from tests.helpers.state_agents import STATE_SPEC
from tests.helpers.toys import fit_agent, make_small_state_agent


def test_real_transitions_include_terminal_states():
    data = ReplayDataModule(MuJoCoTask("hopper"), 300, warmup=300)
    agent = make_small_state_agent("sac", data.spec)
    fit_agent(agent, data)
    batch = agent.gather_real_transitions(data.replay_buffer, Sampler(data.replay_buffer).get_valid_indices())
    assert len(batch.reward) == 300 and (batch.discount == 0).sum() == data.episode_count > 5
    assert torch.equal(data.spec.is_terminal(batch.next_observation), batch.discount == 0)
    assert not data.spec.is_terminal(batch.observation).any()
    recent_indices = Sampler(data.replay_buffer, recent_count=10).sample_indices(500, torch.Generator())
    assert data.replay_buffer.write_count - 11 <= recent_indices.min() <= data.replay_buffer.write_count - 10


def test_joint_loss_gives_each_network_the_gradient_of_its_own_loss():
    agent = make_small_state_agent("sac", STATE_SPEC, target_entropy=-0.5).double()
    agent.log_alpha.data.fill_(-0.3)
    agent.target_critic.mlp[4].bias.add_(torch.tensor([0.2, -0.1])[:, None, None])
    rows, noise = torch.randn(16, 10).double(), torch.randn(2, 16, 2).double()
    states, actions, rewards, discounts, next_states = unpack_transitions(rows, 3)

    def sample_actions(states, noise):
        mean, log_std = agent.actor.mlp(states).chunk(2, -1)
        actions = (mean + log_std.exp() * noise).tanh()
        distribution = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
        return actions, distribution.log_prob(actions).sum(-1)

    alpha = math.exp(-0.3)
    policy_actions, log_probs = sample_actions(states, noise[0])
    next_actions, next_log_probs = sample_actions(next_states, noise[1])
    target_values = torch.min(*agent.target_critic(next_states, next_actions)) - alpha * next_log_probs
    targets = (rewards + discounts * target_values).detach()
    critic_loss = sum((q - targets).square().mean() / 2 for q in agent.critic(states, actions))
    actor_loss = (alpha * log_probs - torch.min(*agent.critic(states, policy_actions))).mean()
    temperature_loss = -agent.log_alpha * (log_probs.mean().item() - 0.5)
    for loss, parameters in [
        (critic_loss, list(agent.critic.parameters())),
        (actor_loss, list(agent.actor.parameters())),
        (temperature_loss, [agent.log_alpha]),
    ]:
        actual, _ = agent.compute_gradients(rows, {"action": noise[0], "next_action": noise[1]}, parameters)
        torch.testing.assert_close(actual, torch.autograd.grad(loss, parameters))
