"""The video model's sizes, loss, schedules and latent variable, against derived values."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from datamodules import EnvSpec
from datamodules.replay.histories import HistoryBatch
from modules.algorithms.simple import VideoModelSettings, model_loss
from modules.algorithms.simple.latent import Prior, discretize_bits
from modules.algorithms.simple.layers import MapShape, PositionEncoding, sample_categories
from modules.algorithms.simple.video_model import VideoModel
from tests.helpers.simple_agents import SMALL_MODEL

SPEC = EnvSpec((12, 17, 3), actions=3, discrete=True, frame_stack=4)
HORIZON, BATCH_SIZE = 9, 2


def make_model(**settings):
    return VideoModel(SPEC, replace(SMALL_MODEL, **settings)).double()


def make_batch():
    shape = (HORIZON + 1, BATCH_SIZE)
    return HistoryBatch(
        observations=torch.randint(256, (*shape, *SPEC.frame_shape), dtype=torch.uint8),
        previous_actions=torch.randint(SPEC.actions, shape),
        rewards=torch.randint(-1, 2, shape).double(),
        is_first=torch.zeros(shape, dtype=torch.bool),
        is_valid=torch.ones(shape, dtype=torch.bool),
        terminal=torch.zeros(BATCH_SIZE, dtype=torch.bool),
    )


def sample_noise(model, **constant_flags):
    noise = model_loss.sample_training_noise(model, HORIZON, BATCH_SIZE, torch.Generator().manual_seed(0))
    return noise | {name: torch.full_like(noise[name], flag) for name, flag in constant_flags.items()}


def compute_losses(model, batch, noise):
    predict_step = partial(model_loss.predict_training_step, model)
    return model_loss.compute_model_losses(model, predict_step, batch, noise, SPEC.frame_stack)


def zero_output_layers(model):
    for layer in model.pixel_head, model.reward_head[-1], model.prior.output:
        nn.init.zeros_(layer.weight)


def test_default_model_has_the_published_shapes():
    with torch.device("meta"):
        model = VideoModel(EnvSpec((12, 105, 80), 6, discrete=True, frame_stack=4), VideoModelSettings())
        images, embeddings = torch.empty(1, 105, 80, 3), torch.empty(1, 96)
        features, skips = model.encode_images(images, model.make_initial_state(images), embeddings)
        pixel_logits, reward_logits = model.decode_features(features, skips, embeddings)
        first_maps, first_summary = model.posterior.first_layer(skips[0])
        second_maps, second_summary = model.posterior.second_layer(first_maps)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == 90.3
    expected_shapes = [(105, 80, 96), (53, 40, 192), (27, 20, 384), (14, 10, 768), (7, 5, 768), (4, 3, 768)]
    assert [x.shape[1:] for x in (*skips, features)] == [*expected_shapes, (2, 2, 768)]
    assert (pixel_logits.shape, reward_logits.shape) == ((1, 105, 80, 3, 256), (1, 3))
    assert (first_maps.shape[1:], second_maps.shape[1:]) == ((27, 20, 128), (7, 5, 512))
    assert first_summary.shape[1] + second_summary.shape[1] == 1280 and model.prior.byte_count == 16


def test_loss_of_zero_logits():
    zero_output_layers(model := make_model())
    losses = {
        name: loss.item() for name, loss in compute_losses(model, make_batch(), sample_noise(model)).items()
    }
    expected = {
        "loss/context_pixel": 5.5152,
        "loss/pixel": 5.5152,
        "loss/reward": 1.0986,
        "loss/prior": 5.5452,
    }
    assert losses == pytest.approx(expected, abs=1e-4)
    assert sum(losses.values()) == pytest.approx(17.674, abs=1e-3)


def test_missing_terminal_frame_keeps_only_its_reward_loss():
    zero_output_layers(model := make_model())
    batch = make_batch()
    batch.is_valid[-1] = False
    losses = compute_losses(model, batch, sample_noise(model))
    assert losses["loss/pixel"].item() == pytest.approx(5 / 6 * (math.log(256) - 0.03))
    assert losses["loss/prior"].item() == pytest.approx(8 / 9 * math.log(256))
    assert losses["loss/reward"].item() == pytest.approx(math.log(3))


def test_reward_loss_covers_the_predictions_from_a_full_context():
    model, batch = make_model(), make_batch()
    noise, losses = sample_noise(model), []
    for changed_index in 0, 3, 4:  # no prediction has the reward at index 0
        rewards = torch.zeros_like(batch.rewards).index_fill(0, torch.tensor(changed_index), 1)
        losses.append(compute_losses(model, batch._replace(rewards=rewards), noise)["loss/reward"])
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    ("update_count", "expected"),
    [
        (0, (0.01, 0.005, 0.008, 0.0001)),
        (10_000, (0.2575, 0.12875, 0.404, 0.2575)),
        (20_000, (0.505, 0.2525, 0.8, 0.505)),
        (40_000, (1, 0.5, 0.8, 1)),
        (90_000, (1, 0.5, 0.8, 1)),
    ],
)
def test_noise_probabilities_follow_their_schedules(update_count, expected):
    probabilities = model_loss.compute_noise_probabilities(torch.tensor(update_count), 40_000)
    assert [probability.item() for probability in probabilities] == pytest.approx(expected)


def test_training_noise_has_its_distributions():
    model = make_model(annealing_updates=40_000)
    model.update_count.fill_(20_000)
    noise = model_loss.sample_training_noise(model, 50, 100, torch.Generator().manual_seed(0))
    expected_means = {"is_flipped": 0.1, "is_hard": 0.505, "uses_prior": 0.2525, "uses_latent": 0.8}
    expected_means |= {"uses_prediction": 0.505, "dropout/down0": 0.85, "dropout/bottleneck1": 0.5}
    means = {name: noise[name].double().mean().item() for name in expected_means}
    assert means == pytest.approx(expected_means, abs=0.02)
    assert 0.39 < noise["bit_noise"].abs().max() <= 0.4
    assert noise["bit_noise"].std().item() == pytest.approx(0.2 * 0.8796, abs=0.002)


@pytest.mark.parametrize("uses_prediction", [False, True])
def test_training_unroll_matches_simulation(uses_prediction):
    """With the prior's bits and without dropout, training computes what a simulation does."""
    model, batch = make_model(dropout=0, bottleneck_dropout=0), make_batch()
    noise = sample_noise(model, uses_prior=True, uses_latent=True, uses_prediction=uses_prediction)
    frames, actions = batch.observations, batch.previous_actions[1:]
    predict_step = partial(model_loss.predict_training_step, model)
    outputs = model_loss.unroll_model(model, predict_step, frames, actions, noise, context_length=4)

    state, inputs = model.compute_context_state(frames[:4].transpose(0, 1).flatten(1, 2)), frames[3]
    for index, output in zip(range(3, HORIZON), outputs, strict=True):
        prediction = model.predict_step(inputs, state, actions[index], noise["prior_quantiles"][index])
        assert prediction.frames.equal(output.frames)
        assert prediction.rewards.equal(output.reward_logits[-BATCH_SIZE:].argmax(-1).double() - 1)
        state, inputs = prediction.state, prediction.frames if uses_prediction else frames[index + 1]


def test_every_parameter_receives_a_gradient():
    model = make_model(reward_dim=16)
    sum(compute_losses(model, make_batch(), sample_noise(model, uses_latent=True)).values()).backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


def test_frames_are_standardized_per_channel():
    frames = torch.randint(256, (2, *SPEC.frame_shape), dtype=torch.uint8)
    frames[:, 2] = 7
    std, mean = torch.std_mean(make_model().standardize_frames(frames), dim=(1, 2), correction=0)
    torch.testing.assert_close(mean, torch.zeros_like(mean))
    torch.testing.assert_close(std, std.new_tensor([[1, 1, 0]] * 2))


def test_position_encoding_has_sinusoids_of_the_row_and_the_column():
    encoding = PositionEncoding(MapShape(4, 6, 12))(torch.zeros(4, 6, 12))
    frequencies = torch.tensor([1, 1e-2, 1e-4])
    rows, columns = 3 * frequencies, 5 * frequencies
    torch.testing.assert_close(
        encoding[3, 5], torch.cat([rows.sin(), rows.cos(), columns.sin(), columns.cos()])
    )


def test_hard_bits_have_a_straight_through_gradient():
    logits = torch.tensor([0.3, -0.7, 0.3, 0.3], dtype=torch.float64, requires_grad=True)
    noise = {
        "bit_noise": torch.full_like(logits, 0.2),
        "is_hard": torch.tensor([True, True, True, False]),
        "is_flipped": torch.tensor([False, False, True, True]),
    }
    bits = discretize_bits(logits, noise)
    bits.sum().backward()
    slope = 1 - math.tanh(0.5) ** 2
    assert bits.tolist() == pytest.approx([1, -1, -1, math.tanh(0.5)])
    assert logits.grad.tolist() == pytest.approx([slope, slope, -slope, slope])


def test_prior_samples_the_bits_to_which_teacher_forcing_gives_a_low_loss():
    prior, features = Prior(3, replace(SMALL_MODEL, bits=32)).double(), torch.randn(5, 3).double()
    prior.output.weight.detach().mul_(1e6)  # so that every distribution is one-hot
    bits = prior.sample_bits(features, torch.rand(5, 4, 256))
    assert set(bits.unique().tolist()) == {-1, 1}
    assert prior.compute_losses(features, bits > 0, None).max() < 1e-6
    assert prior.compute_losses(features, bits < 0, None).min() > 1


def test_categories_are_sampled_in_proportion():
    probabilities = torch.tensor([0.1, 0.6, 0.3])
    samples = sample_categories(probabilities.log(), torch.rand(20_000, 3))
    torch.testing.assert_close(samples.bincount() / len(samples), probabilities, atol=0.01, rtol=0)
