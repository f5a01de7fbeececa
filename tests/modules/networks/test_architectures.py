"""What the parity tests do not cover at the papers' sizes: parameter counts, initialization and inputs."""

import pytest
import torch
from torch.nn import functional

from datamodules import EnvSpec
from modules import PlayVirtualRainbow, PlayVirtualSAC

DMC_SPEC = EnvSpec((9, 100, 100), 6, discrete=False, frame_stack=3)
ATARI_SPEC = EnvSpec((4, 84, 84), 18, discrete=True, frame_stack=4)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture(scope="module", name="sac")
def make_sac():
    return PlayVirtualSAC(DMC_SPEC)


@pytest.fixture(scope="module", name="rainbow")
def make_rainbow():
    return PlayVirtualRainbow(ATARI_SPEC)


def test_parameter_counts_match_the_authors(sac, rainbow):
    model = sac.representation
    networks = [model.encoder, sac.actor, sac.critic, model.forward_model, model.projection, model.predictor]
    expected_counts = [4_036_182, 1_114_124, 2 * 1_108_993, 55_858, 10_150, 10_150]
    assert list(map(count_parameters, networks)) == expected_counts
    model = rainbow.representation
    networks = [model.encoder, rainbow.head, model.backward_model, model.predictor]
    assert list(map(count_parameters, networks)) == [77_984, 3_710_354, 84_352, 262_656]
    assert [agent.objectives["cycle"].virtual_trajectories for agent in (sac, rainbow)] == [10, 36]


def test_weight_initialization_matches_the_authors(sac, rainbow):
    conv_weight = sac.encoder.convs.layers[1].weight
    center_tap = conv_weight[:, :, 1, 1]
    assert conv_weight.count_nonzero() == center_tap.count_nonzero()
    torch.testing.assert_close(center_tap @ center_tap.T, 2 * torch.eye(64))
    for weight in (sac.actor_neck.linear.weight, sac.critic.mlp[0].weight[1], sac.actor.mlp[-1].weight):
        torch.testing.assert_close(weight @ weight.T, torch.eye(len(weight)))
    assert sac.representation.target_encoder.neck.linear.weight.equal(sac.encoder.neck.linear.weight)
    assert sac.log_alpha.exp().item() == pytest.approx(0.1)

    noisy_layer = rainbow.head.value.first
    assert noisy_layer.sigma.weight.unique().item() == pytest.approx(0.1 / 56)
    assert noisy_layer.sigma.bias.unique().item() == pytest.approx(0.1 / 16)
    assert noisy_layer.mean.weight.abs().max().item() == pytest.approx(1 / 56, rel=1e-3)


def test_random_input_distributions_match_the_authors(sac, rainbow):
    random_inputs = sac.sample_random_inputs(torch.Generator().manual_seed(0))
    assert random_inputs["current"].crop_offset.unique().tolist() == list(range(16))
    assert random_inputs["future"].crop_offset.unique().tolist() == list(range(17))
    actions = random_inputs["objective/cycle"]["actions"]
    assert actions.shape == (6, 10, 128, 6)
    assert [actions.min(), actions.max(), actions.var()] == pytest.approx([-1, 1, 1 / 3], abs=0.01)
    assert random_inputs["objective/cycle"]["targets"].noise.std().item() == pytest.approx(1, abs=0.1)

    random_inputs = rainbow.sample_random_inputs(torch.Generator().manual_seed(0))
    assert random_inputs["future"].crop_offset.unique().tolist() == list(range(9))
    assert random_inputs["objective/cycle"]["actions"].unique().tolist() == list(range(18))
    assert not random_inputs["choice"].crop_offset.equal(random_inputs["value"].crop_offset)


def test_sac_acts_on_the_center_crop_and_samples_only_with_explore(sac):
    frames, rng = torch.randint(256, (2, 9, 100, 100), dtype=torch.uint8), torch.Generator()
    mean_actions = sac.act(frames, rng, explore=False)
    center_only = functional.pad(frames[..., 8:92, 8:92], [8] * 4)
    assert sac.act(center_only, rng, explore=False).equal(mean_actions)
    assert not sac.act(frames, rng, explore=True).equal(mean_actions)
