"""XQC's known answers. The losses are those of the authors' code, danielpalenicek/xqc at 9a6832b."""

import numpy as np
import pytest
import torch

from datamodules import EnvSpec, MuJoCoTask
from datamodules.replay.batches import TransitionBatch
from datamodules.replay.buffer import ReplayBuffer
from datamodules.runtime.errors import UserError
from modules.algorithms.xqc import XQC
from modules.algorithms.xqc.networks import EnsembleBatchNorm
from modules.algorithms.xqc.reward_scaler import RewardScaler

SPEC = EnvSpec((3,), actions=2, discrete=False)


def make_sine_matrix(offset, row_count, column_count):
    i, j = torch.arange(row_count).double()[:, None], torch.arange(column_count).double()
    return (offset + i + 2 * j + i * j).sin()


def make_batch(rewards, discounts):
    return TransitionBatch(
        make_sine_matrix(6, 4, 3),
        make_sine_matrix(7, 4, 2),
        torch.tensor(rewards, dtype=torch.float64),
        torch.tensor(discounts, dtype=torch.float64),
        make_sine_matrix(8, 4, 3),
    )


RANDOM_INPUTS = dict.fromkeys(("action", "next_action"), make_sine_matrix(9, 4, 2))


@torch.no_grad()
def make_reference_agent(**settings):
    agent = XQC(SPEC, batch_size=4, actor_dim=8, critic_dim=8, compile=False, **settings).double()
    for network, offsets in (agent.actor.network, [0]), (agent.critic, [10, 20]):
        for layer, weight in enumerate(network.weights):
            weight.copy_(torch.stack([make_sine_matrix(layer + c, *weight.shape[1:]) for c in offsets]))
    agent.actor.network.weights[-1][0, 2:] = make_sine_matrix(5, 2, 8)  # the head of log σ
    agent.actor.network.normalize_weights()
    agent.critic.normalize_weights()
    agent.target_critic.load_state_dict(agent.critic.state_dict())
    agent.configure_optimizers()
    return agent


def test_four_updates_match_the_reference():
    agent, batch = make_reference_agent(), make_batch([1, 0, -1, 0.5], [0.995, 0.995, 0, 0.995])
    metrics = [agent.update(batch, RANDOM_INPUTS, index % 3 == 0) for index in range(4)]
    critic_losses = [update["loss/critic"].item() for update in metrics]
    assert critic_losses == pytest.approx([9.557372, 9.544385, 9.531875, 9.519654], abs=1e-6)
    actor_losses = [update["loss/actor"].item() for update in metrics if "loss/actor" in update]
    assert actor_losses == pytest.approx([-0.003509, -0.004427], abs=1e-6)
    assert agent.log_alpha.exp().item() == pytest.approx(0.009994, abs=1e-6)
    for weight in *agent.critic.weights, *agent.actor.network.weights:
        torch.testing.assert_close(weight.norm(dim=-1), weight.new_ones(weight.shape[:2]))


def test_q_approaches_the_discounted_sum_of_a_constant_reward():
    agent = make_reference_agent(learning_rate=0.03, tau=0.2, temperature=1e-30, atoms=11)
    batch = make_batch([1] * 4, [0.5] * 4)
    batch = batch._replace(next_observation=batch.observation)
    with torch.no_grad():  # the next pairs are then the ones that the critics train on
        for _ in range(1500):
            agent.actor.network(batch.observation, batch_statistics=True)
        batch = batch._replace(action=agent.actor(batch.observation, RANDOM_INPUTS["action"])[0])
    q_values = [agent.update(batch, RANDOM_INPUTS, False)["q"].item() for _ in range(150)]
    assert abs(q_values[0]) < 1 and q_values[-1] == pytest.approx(2, abs=0.02)


def test_each_learning_rate_decays_with_the_steps_of_its_own_optimizer():
    agent, batch = make_reference_agent(decay_steps=4), make_batch([1] * 4, [0.5] * 4)
    rates = {"critic": [], "actor": []}
    for index in range(7):
        agent.update(batch, RANDOM_INPUTS, index % 3 == 0)
        for name, optimizer in agent.optimizers_by_name.items():
            rates[name].append(1e4 * optimizer.param_groups[0]["lr"].item())
    assert rates["critic"] == pytest.approx([3, 2.325, 1.65, 0.975, 0.3, 0.3, 0.3])
    assert rates["actor"][::3] == pytest.approx([3, 2.325, 1.65])


def test_hopper_has_the_published_parameter_counts_and_defaults():
    with torch.device("meta"):
        agent, pendulum_agent = (XQC(MuJoCoTask(name).get_spec()) for name in ("hopper", "pendulum"))
    counts = [sum(map(torch.numel, network.parameters())) for network in (agent.critic, agent.actor)]
    assert counts == [1_699_074, 203_036]
    assert (agent.discount, pendulum_agent.discount, agent.target_entropy) == (0.995, 0.975, -1.5)


def test_batch_norm_stores_the_biased_variance():
    norm, x = EnsembleBatchNorm(1, 1), torch.tensor([[[1.0, 5.0]]])
    assert norm(x, batch_statistics=True).flatten().tolist() == pytest.approx(np.array([-2, 2]) / 4.001**0.5)
    assert (norm.running_mean.item(), norm.running_variance.item()) == pytest.approx((0.03, 1.03))
    assert norm(x, batch_statistics=False)[0, 0, 0].item() == pytest.approx(0.97 / 1.031**0.5)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_reward_scale_counts_each_transition_once(is_terminal):
    scaler, replay_buffer, state = RewardScaler(0.5), ReplayBuffer(SPEC, 64), np.zeros(3, np.float32)
    replay_buffer.start_episode(state)
    scaler.record_newest_transition(replay_buffer)  # there is none yet
    running_returns = []
    for ends_episode in False, False, True, False:
        replay_buffer.add_transition(np.zeros(2), 1.0, state, ends_episode and is_terminal, ends_episode)
        if ends_episode:
            replay_buffer.start_episode(state)
        for _ in range(2):
            scaler.record_newest_transition(replay_buffer)
        running_returns.append(scaler.running_return.item())
    assert running_returns == [1, 1.5, 1, 1.5]
    assert scaler.compute_scale().item() == pytest.approx(0.25 + 1e-8, abs=1e-12)


@pytest.mark.parametrize(
    "setting", [{"batch_size": 1}, {"temperature": 0}, {"atoms": 1}, {"actor_period": 0}]
)
def test_invalid_setting_is_named(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        XQC(SPEC, **setting)
