"""Compares the losses with numbers from the authors' implementation, 4kubo/erl_lib at 024b0b5 (MIT)."""

import math
from unittest.mock import patch

import pytest
import torch

from datamodules import EnvSpec
from modules import DHMBPO
from modules.algorithms.dhmbpo import ModelSettings
from modules.algorithms.dhmbpo.model import ModelBatch

STATE_DIM, ACTION_DIM, BATCH_SIZE, HORIZON = 3, 2, 4, 5

EXPECTED_METRIC_NAMES = ("loss/critic", "loss/actor", "grad_norm", "value_bound/lower", "value_bound/upper")
EXPECTED_METRICS_BY_UPDATE = {
    1: (54149.8583, -75.015433, 29.650182, -24.458597, 177.145973),
    2: (53403.6977, -75.047641, 29.540783, -24.458558, 177.145957),
    4: (51933.3598, -75.108788, 29.272930, -24.458363, 177.145877),
}


def make_sine_matrix(offset, row_count, column_count):
    """Return the matrix with entries sin(offset + i + 2j + ij)."""
    i, j = torch.arange(row_count).double()[:, None], torch.arange(column_count).double()
    return (offset + i + 2 * j + i * j).sin()


def set_ensemble_weights(mlp, offset):
    for layer_index, layer in enumerate(mlp.layers):
        for member, (weight, bias) in enumerate(zip(layer.weight, layer.bias, strict=True)):
            weight.copy_(make_sine_matrix(offset + 4 * member + layer_index, *weight.shape) / 2)
            bias.copy_(weight[:1])


def is_terminal(states):
    return (states[..., 0] > -1.65) & (states[..., 0] < -1.5)


@pytest.fixture
def agent():
    spec = EnvSpec((STATE_DIM,), ACTION_DIM, discrete=False, termination_rule=is_terminal)
    ensemble = ModelSettings(members=2, hidden_dim=8)
    agent = DHMBPO(spec, batch_size=BATCH_SIZE, hidden_dim=8, critics=3, ensemble=ensemble, compile=False)
    agent.double()
    model = agent.forward_model
    with torch.no_grad():
        for layer_index, layer in enumerate(agent.actor.mlp[1::2]):
            layer.weight.copy_(make_sine_matrix(layer_index, *layer.weight.T.shape).T / 2)
            layer.bias.copy_(layer.weight[:, 0])
        for mlp, offset in ((agent.critic.online, 10), (agent.critic.target, 10), (model.mlp, 30)):
            set_ensemble_weights(mlp, offset)
        model.log_std.copy_(torch.tensor([-1, -2])[:, None, None])
        agent.log_alpha.fill_(math.log(0.1))
    for normalizer, std in ((agent.normalizer, (1, 2, 3)), (model.target_normalizer, (0.4, 0.3, 0.2, 0.1))):
        normalizer.mean.fill_(0.1)
        normalizer.std.copy_(torch.tensor(std, dtype=torch.float64))
    agent.configure_optimizers()
    return agent


START_STATES = make_sine_matrix(40, BATCH_SIZE, STATE_DIM)
RANDOM_INPUTS = {
    "action_noise": torch.stack(
        [make_sine_matrix(50 + t, BATCH_SIZE, ACTION_DIM) for t in range(HORIZON + 1)]
    ),
    "model_noise": torch.stack([make_sine_matrix(60 + t, BATCH_SIZE, STATE_DIM) for t in range(HORIZON)]),
    "block_permutations": (torch.arange(HORIZON)[:, None] + torch.arange(2)) % 2,
    "target_indices": torch.tensor([0, 2]),
    "critic_dropout": None,
    "value_dropout": None,
}


def test_update_matches_reference(agent):
    metrics_by_update = {index: agent.update(START_STATES, RANDOM_INPUTS, True) for index in range(1, 5)}
    for index, expected in EXPECTED_METRICS_BY_UPDATE.items():
        actual = [metrics_by_update[index][name].item() for name in EXPECTED_METRIC_NAMES]
        assert actual == pytest.approx(expected, rel=1e-6)
    assert agent.log_alpha.exp().item() == pytest.approx(0.0998801, rel=1e-6)


def test_masks_match_reference(agent):
    assert agent.simulate_rollout(START_STATES, RANDOM_INPUTS).masks.sum(1).tolist() == [4, 4, 3, 3, 2, 2]


@pytest.mark.parametrize("updates_actor", [False, True])
def test_critic_targets_match_reference(agent, updates_actor):
    with patch.object(agent, "update_critics", wraps=agent.update_critics) as update_critics:
        agent.update(START_STATES, RANDOM_INPUTS, updates_actor)
    _, _, targets, _ = update_critics.call_args.args
    assert targets.tolist() == pytest.approx([174.976196, 1.469598, 0.942878, 161.444526], rel=1e-6)


def test_model_matches_reference(agent):
    batch = ModelBatch(
        START_STATES,
        make_sine_matrix(41, BATCH_SIZE, ACTION_DIM),
        make_sine_matrix(42, BATCH_SIZE, 1 + STATE_DIM),
        1 + make_sine_matrix(43, BATCH_SIZE, 2),
    )
    reward_noise, losses = torch.zeros(2, BATCH_SIZE), []
    for _ in range(4):
        losses.append(agent.forward_model.compute_loss(batch, reward_noise, None).item())
        agent.update_model("forward_model", batch, reward_noise, None)
    assert losses == pytest.approx([3271.0216, 3252.7296, 3234.4436, 3216.1661], rel=1e-6)
    mean_score = agent.forward_model.compute_validation_scores(batch).mean().item()
    assert mean_score == pytest.approx(112.80307, rel=1e-6)
