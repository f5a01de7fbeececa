"""The sizes, dropout and normalization of DHMBPO's networks."""

import pytest
import torch

from datamodules import MuJoCoTask
from modules import DHMBPO
from modules.algorithms.dhmbpo import ModelSettings
from modules.algorithms.dhmbpo.layers import ClampedNormalizer, EnsembleMLP, sample_dropout_mask
from modules.algorithms.dhmbpo.model import DynamicsModel


def test_parameter_counts_on_hopper_match_the_authors():
    agent = DHMBPO(MuJoCoTask("hopper").get_spec())
    networks = agent.actor, agent.critic.online, agent.forward_model
    counts = [sum(parameter.numel() for parameter in network.parameters()) for network in networks]
    assert counts == [136_198, 678_405, 1_108_160]


@pytest.mark.parametrize("rate", [0.001, 0.0075, 0.5])
def test_dropout_mask_is_independent_bernoulli_with_unit_mean(rate):
    rng = torch.Generator().manual_seed(0)
    masks = torch.stack([sample_dropout_mask((4, 250), rate, rng).flatten() for _ in range(1000)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    is_dropped = (masks == 0).double()
    for half in is_dropped.chunk(2, dim=1):  # too few gaps would leave the second half without zeros
        standard_error = (rate * (1 - rate) / half.numel()) ** 0.5
        assert half.mean() == pytest.approx(rate, abs=4 * standard_error)
    assert is_dropped.sum(1).var() == pytest.approx(1000 * rate * (1 - rate), rel=0.2)


def test_dropout_mask_can_drop_its_first_and_last_element():
    rng = torch.Generator().manual_seed(0)
    masks = torch.stack([sample_dropout_mask((3,), 0.5, rng) for _ in range(400)])
    assert (masks == 0).double().mean(0).tolist() == pytest.approx([0.5] * 3, abs=0.1)


def test_dropout_precedes_the_activation_and_the_layer_norm():
    mlp, inputs = EnsembleMLP(1, (3, 6, 2), [0.1], [0.5]), torch.randn(5, 3)
    [mask] = mlp.sample_dropout_masks(5, torch.Generator().manual_seed(0))
    hidden = torch.nn.functional.silu(mlp.layers[0](inputs[None]) * mask)
    expected = mlp.layers[1](torch.nn.LayerNorm(6, eps=0.1)(hidden))
    torch.testing.assert_close(mlp(inputs, [mask]), expected)


def test_normalizer_uses_the_population_deviation_with_a_lower_bound():
    normalizer = ClampedNormalizer(2)
    normalizer.fit_statistics(torch.tensor([[1.0, 5.0], [3.0, 5.0]]))
    assert (normalizer.mean.tolist(), normalizer.std.tolist()) == ([2, 5], pytest.approx([1, 1e-4]))


@pytest.mark.parametrize(("backward", "sign"), [(False, 1), (True, -1)])
def test_each_block_takes_its_mean_and_noise_from_one_member(backward, sign):
    model = DynamicsModel(ClampedNormalizer(1), 1, ModelSettings(members=3, hidden_dim=4), backward)
    with torch.no_grad():
        model.mlp.layers[-1].weight.zero_()
        model.mlp.layers[-1].bias.copy_(torch.tensor([10, 20, 30])[:, None, None])
        model.log_std.copy_(torch.tensor([1, 2, 3]).log()[:, None, None])
    states, noise = torch.zeros(6, 1), torch.tensor([1.0, 0, 0, 1, -1, 0])[:, None]
    rewards, predicted_states = model(states, states, noise, block_permutation=torch.tensor([1, 2, 0]))
    assert rewards.tolist() == [30, 30, 10, 10, 20, 20]
    assert (sign * predicted_states).flatten().tolist() == pytest.approx([33, 30, 10, 11, 18, 20])
