"""SLAC's latent variable model: its sizes, its posterior, its loss and its predicted frames."""

import math

import pytest
import torch
from torch.nn import functional

from datamodules import EnvSpec
from datamodules.replay.histories import HistoryBatch, gather_histories
from modules.algorithms.slac import SLAC
from modules.algorithms.slac.conditional import ConditionalGaussian
from modules.algorithms.slac.model import Posterior
from modules.networks.leaky_autoencoder import LeakyDecoder, LeakyEncoder
from tests.helpers.slac_agents import make_small_slac
from tests.helpers.toys import make_random_replay_buffer

SPEC = EnvSpec((3, 16, 16), actions=2, discrete=False)


def make_windows(last_slots, frame_count=4):
    replay_buffer = make_random_replay_buffer(SPEC, steps=10)
    return gather_histories(replay_buffer, torch.tensor(last_slots), frame_count, torch.float64)


def sample_noise(model, windows):
    return torch.randn(*windows.is_first.shape, model.latent_dim, dtype=torch.float64)


def compute_metrics(model, windows, noise):
    return model.compute_loss(windows, model.sample_history_posterior(windows, noise))[1]


def test_default_sizes_match_the_authors():
    with torch.device("meta"):
        agent = SLAC(EnvSpec((3, 64, 64), actions=6, discrete=False))
    assert sum(parameter.numel() for parameter in agent.model.parameters()) == 4_215_365
    assert agent.actor.mlp[0].in_features == 8 * 256 + 7 * 6
    assert agent.critic.mlp[0].weight.shape == (2, 32 + 256 + 6, 256)


@pytest.mark.parametrize("image_shape", [(3, 64, 64), (1, 20, 20), (2, 9, 30)])
def test_autoencoder_equals_its_convolution_layers(image_shape):
    encoder, decoder = LeakyEncoder(image_shape, 2, 5).double(), LeakyDecoder(image_shape, 2, 5).double()
    for name, parameter in [*encoder.named_parameters(), *decoder.named_parameters()]:
        if name.endswith("bias"):
            parameter.data.normal_()

    def apply_layers(layers, x):
        for layer in layers:
            x = functional.leaky_relu(layer(x), 0.2)
        return x

    images = torch.randint(256, (2, 3, *image_shape), dtype=torch.uint8)
    features = apply_layers([*encoder.convs, encoder.output_conv], images.flatten(0, 1).double() / 255)
    torch.testing.assert_close(encoder(images), features.view(2, 3, 5))
    expected_images = apply_layers([decoder.input_conv, *decoder.convs], features).reshape(images.shape)
    torch.testing.assert_close(decoder(encoder(images)), expected_images)


def test_bound_contexts_give_the_distribution_of_concatenated_inputs():
    network = ConditionalGaussian(7, 8, 2).double()
    network.input_layer.bias.data.normal_()
    latents, contexts = torch.randn(5, 3, dtype=torch.float64), torch.randn(2, 5, 4, dtype=torch.float64)
    for step, context in zip(network.bind_contexts(contexts), contexts, strict=True):
        actual, expected = step(latents), network(latents, context)
        torch.testing.assert_close((actual.loc, actual.scale), (expected.loc, expected.scale))


def test_posterior_and_loss_equal_a_step_by_step_reference():
    model, windows = make_small_slac(SPEC).double().model, make_windows([4, 7])
    noise, images = sample_noise(model, windows), windows.observations
    latents, expected_loss = [], 0
    for index, action in enumerate(windows.previous_actions):
        features = model.encoder(images[index])
        if index == 0:
            posterior, prior = model.first_z1_posterior(features), torch.distributions.Normal(0.0, 1.0)
        else:
            z2 = latents[-1][:, 3:]
            posterior, prior = model.z1_posterior(z2, features, action), model.z1_prior(z2, action)
        z1 = posterior.loc + posterior.scale * noise[index, :, :3]
        z2_prior = model.z2_prior(z1, z2, action) if index else model.first_z2_prior(z1)
        latents.append(torch.cat([z1, z2_prior.loc + z2_prior.scale * noise[index, :, 3:]], dim=1))
        expected_loss += (model.decoder(latents[-1]) - images[index].double() / 255).square().sum() / 0.2
        expected_loss += torch.distributions.kl_divergence(posterior, prior).sum()
        if index:
            reward_distribution = model.reward_head(latents[-2], action, latents[-1])
            expected_loss -= reward_distribution.log_prob(windows.rewards[index, :, None]).sum()

    posterior = model.sample_history_posterior(windows, noise)
    torch.testing.assert_close(posterior.latents, torch.stack(latents))
    torch.testing.assert_close(model.compute_loss(windows, posterior)[0], expected_loss / 2)


def test_kl_matches_the_closed_form():
    model = make_small_slac(SPEC).double().model
    ones = torch.ones(2, 1, 3, dtype=torch.float64)
    posterior = Posterior(ones, ones.new_zeros(2, 1, 8), z1_mean=ones, z1_std=ones / 2)
    first_kl = model.compute_kl(posterior, ones.new_zeros(1, 1, 2))[0]
    assert first_kl.item() / 3 == pytest.approx(0.8181, abs=1e-4)


def test_zero_output_layers_give_the_known_losses():
    model, windows = make_small_slac(SPEC, z1_dim=32).double().model, make_windows([5])
    for module in model.modules():
        if isinstance(module, ConditionalGaussian):
            module.mlp[-1].weight.data.zero_()
    model.decoder.convs[-1].weight.data.zero_()
    posterior = model.sample_history_posterior(windows, sample_noise(model, windows))
    kl = model.compute_kl(posterior, windows.previous_actions[1:])
    assert kl.flatten().tolist() == pytest.approx([3.4154, 0, 0, 0], abs=1e-4)

    metrics, variance = model.compute_loss(windows, posterior)[1], (math.log(2) + 1e-5) ** 2
    reward_losses = windows.rewards[1:].square() / variance + math.log(2 * math.pi * variance)
    torch.testing.assert_close(metrics["loss/reward"], reward_losses.sum() / 2)
    squared_error = (windows.observations.double() / 255).square().sum()
    torch.testing.assert_close(metrics["loss/reconstruction"], squared_error / (2 * 0.1))


def test_padded_window_equals_the_window_of_its_real_frames():
    model, padded, unpadded = make_small_slac(SPEC).double().model, make_windows([1], 6), make_windows([1], 3)
    noise = sample_noise(model, padded)
    real_noise = noise[[0, 4, 5]]
    torch.testing.assert_close(
        model.sample_history_posterior(padded, noise).latents,
        model.sample_history_posterior(unpadded, real_noise).latents[[0, 0, 0, 0, 1, 2]],
    )
    torch.testing.assert_close(
        compute_metrics(model, padded, noise), compute_metrics(model, unpadded, real_noise)
    )


def test_missing_terminal_image_has_no_loss():
    model, windows = make_small_slac(SPEC).double().model, make_windows([5])
    noise, truncated = sample_noise(model, windows), HistoryBatch(*(field[:3].clone() for field in windows))
    windows.is_valid[-1] = False
    torch.testing.assert_close(
        compute_metrics(model, windows, noise), compute_metrics(model, truncated, noise[:3])
    )


def test_predicted_frames_depend_on_the_context_and_the_actions_only():
    agent = make_small_slac(SPEC)
    agent.model.decoder.convs[-1].bias.data.fill_(0.5)  # so that no pixel is clamped
    agent.model.decoder.convs[-1].weight.data.mul_(30)
    images, actions = torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8), torch.rand(7, 2)

    def find_changed_frames(new_images, new_actions):
        original, changed = (
            agent.predict_rollouts(*episode, torch.Generator().manual_seed(0))
            for episode in [(images, actions), (new_images, new_actions)]
        )
        assert original.real_frames.equal(images) and original.context_length == 3
        assert original.predicted_frames.dtype == torch.uint8
        return (original.predicted_frames != changed.predicted_frames).flatten(1).any(1).tolist()

    assert find_changed_frames(images.index_fill(0, torch.arange(3, 8), 0), actions) == [False] * 8
    assert find_changed_frames(images.index_fill(0, torch.tensor(2), 0), actions)[:3] == [False, False, True]
    changed_actions = actions.index_fill(0, torch.tensor(4), -1)
    assert find_changed_frames(images, changed_actions)[:6] == [False] * 5 + [True]


@pytest.mark.parametrize(("step_count", "expected"), [(1, (2, 1)), (2, (3, 1)), (50, (19, 3))])
def test_rollout_fits_the_episode(step_count, expected):
    images = torch.zeros(step_count + 1, 3, 16, 16, dtype=torch.uint8)
    rollouts = make_small_slac(SPEC).predict_rollouts(images, torch.zeros(step_count, 2), torch.Generator())
    assert rollouts.predicted_frames.shape == rollouts.real_frames.shape
    assert (len(rollouts.real_frames), rollouts.context_length) == expected
