"""The video model's loss on sequences of real frames, with its random inputs and their schedules."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.replay.histories import HistoryBatch
from modules.algorithms.simple.latent import discretize_bits
from modules.algorithms.simple.layers import Noise, compute_cross_entropies, sample_dropout_masks
from modules.algorithms.simple.video_model import VideoModel, decode_frames
from modules.core.metrics import Metrics
from modules.core.schedules import LinearSchedule

PIXEL_LOSS_THRESHOLD = 0.03
"""A color value whose cross-entropy is below this has no gradient, so the background does not dominate."""

BIT_NOISE_STD = 0.2
BIT_FLIP_PROBABILITY = 0.1
INITIAL_PROBABILITY = 0.01
MAX_PRIOR_PROBABILITY = 0.5
MAX_LATENT_PROBABILITY = 0.8


class NoiseProbabilities(NamedTuple):
    """The scheduled probabilities of an update."""

    hard_bit: Tensor  # that a bit is discrete
    prior_bit: Tensor  # that a bit is replaced by the prior's
    latent: Tensor  # that a row uses its bits
    predicted_input: Tensor  # that an input frame is the previous prediction


class StepOutputs(NamedTuple):
    """The results of N training predictions."""

    pixel_losses: Tensor  # [N]
    reward_logits: Tensor  # [N, 3]
    features: Tensor  # the input of the prior
    is_bit_set: Tensor  # [N, bits]; the target of the prior
    frames: Tensor  # the predicted frames of the last ``feedback_count`` rows


type StepFunction = Callable[[Tensor, Tensor, Tensor, Tensor, Noise, int], StepOutputs]
""":func:`predict_training_step`, bound to a model."""


def compute_noise_probabilities(update_count: Tensor, annealing_updates: int) -> NoiseProbabilities:
    """Return the probabilities after ``update_count`` updates. They rise until ``annealing_updates``."""
    ramp = LinearSchedule(0, annealing_updates, INITIAL_PROBABILITY, 1).get_value(update_count)
    latent_ramp = LinearSchedule(0, annealing_updates / 2, INITIAL_PROBABILITY, 1).get_value(update_count)
    log_factor = LinearSchedule(0, annealing_updates / 4, math.log(INITIAL_PROBABILITY), 0)
    return NoiseProbabilities(
        hard_bit=ramp,
        prior_bit=MAX_PRIOR_PROBABILITY * ramp,
        latent=MAX_LATENT_PROBABILITY * latent_ramp,
        predicted_input=log_factor.get_value(update_count).exp() * ramp,
    )


def sample_training_noise(model: VideoModel, horizon: int, batch_size: int, rng: torch.Generator) -> Noise:
    """Sample the random inputs of the next update of ``model``, each [``horizon``, ``batch_size``, ...]."""
    bits = model.settings.bits
    probabilities = compute_noise_probabilities(model.update_count, model.settings.annealing_updates)

    def sample_quantiles(*shape: int) -> Tensor:
        return torch.rand(horizon, batch_size, *shape, generator=rng, device=rng.device)

    # The inverse CDF of a normal distribution that is truncated at 2σ.
    truncated_normal = math.sqrt(2) * (math.erf(math.sqrt(2)) * (2 * sample_quantiles(bits) - 1)).erfinv()
    return sample_dropout_masks(model, (horizon, batch_size), rng) | {
        "bit_noise": BIT_NOISE_STD * truncated_normal,
        "is_flipped": sample_quantiles(bits) < BIT_FLIP_PROBABILITY,
        "is_hard": sample_quantiles(bits) < probabilities.hard_bit,
        "uses_prior": sample_quantiles(bits) < probabilities.prior_bit,
        "uses_latent": sample_quantiles(1, 1, 1) < probabilities.latent,
        "uses_prediction": sample_quantiles(1, 1, 1) < probabilities.predicted_input,
        "prior_quantiles": model.sample_prior_quantiles((horizon, batch_size), rng),
    }


def predict_training_step(
    model: VideoModel,
    images: Tensor,
    state: Tensor,
    actions: Tensor,
    next_frames: Tensor,
    noise: Noise,
    feedback_count: int,
) -> StepOutputs:
    """Predict ``next_frames`` with the posterior's bits. Decode only the last ``feedback_count`` rows."""
    action_embeddings = model.action_embedding(actions)
    features, skips = model.encode_images(images, state, action_embeddings, noise)
    bit_logits = model.posterior(images, model.standardize_frames(next_frames), action_embeddings)
    with torch.no_grad():
        prior_bits = model.prior.sample_bits(features.detach(), noise["prior_quantiles"])
    bits = torch.where(noise["uses_prior"], prior_bits, discretize_bits(bit_logits, noise))
    latent_features = torch.where(noise["uses_latent"], model.latent_modulation(features, bits), features)
    pixel_logits, reward_logits = model.decode_features(latent_features, skips, action_embeddings, noise)
    cross_entropies = compute_cross_entropies(pixel_logits, next_frames.permute(0, 2, 3, 1))
    pixel_losses = (cross_entropies - PIXEL_LOSS_THRESHOLD).relu().mean((1, 2, 3))
    frames = decode_frames(pixel_logits.detach()[len(images) - feedback_count :])
    return StepOutputs(pixel_losses, reward_logits, features, bit_logits > 0, frames)


def unroll_model(
    model: VideoModel,
    predict_step: StepFunction,
    frames: Tensor,
    actions: Tensor,
    noise: Noise,
    context_length: int,
) -> list[StepOutputs]:
    """Predict ``frames[1:]`` from ``frames``, [T + 1, B, C, H, W], and ``actions``, [T, B].

    The first ``context_length`` inputs are real, so they form one batch. Each later one is the previous
    prediction where ``noise`` selects it. The rows of the results, concatenated, are time-major.
    """
    horizon, batch_size = actions.shape
    images = list(model.standardize_frames(frames[:context_length]))
    states = [model.make_initial_state(images[0])]
    for step_images in images[:-1]:
        states.append(model.advance_state(states[-1], step_images))

    def predict_steps(start: int, end: int) -> StepOutputs:
        return predict_step(
            torch.cat(images[start:end]),
            torch.cat(states[start:end]),
            actions[start:end].flatten(),
            frames[start + 1 : end + 1].flatten(0, 1),
            {name: values[start:end].flatten(0, 1) for name, values in noise.items()},
            batch_size,
        )

    outputs = [predict_steps(0, context_length)]
    for index in range(context_length, horizon):
        states.append(model.advance_state(states[-1], images[-1]))
        input_frames = torch.where(noise["uses_prediction"][index], outputs[-1].frames, frames[index])
        images.append(model.standardize_frames(input_frames))
        outputs.append(predict_steps(index, index + 1))
    return outputs


def compute_model_losses(
    model: VideoModel, predict_step: StepFunction, batch: HistoryBatch, noise: Noise, context_length: int
) -> Metrics:
    """Return the terms of the loss on ``batch``, whose observations are single frames.

    The predictions from fewer than ``context_length`` frames have their own pixel term, and no reward term.
    """
    actions, has_target = batch.previous_actions[1:], batch.is_valid[1:]
    outputs = unroll_model(model, predict_step, batch.observations, actions, noise, context_length)
    pixel_losses, reward_logits, features, is_bit_set, _ = map(torch.cat, zip(*outputs, strict=True))
    row_noise = {name: values.flatten(0, 1) for name, values in noise.items()}
    prior_losses = model.prior.compute_losses(features, is_bit_set, row_noise).view_as(actions) * has_target
    pixel_losses = pixel_losses.view_as(actions) * has_target
    reward_classes = batch.rewards[1:].sign() + 1
    reward_losses = compute_cross_entropies(reward_logits.unflatten(0, actions.shape), reward_classes)

    partial_count = context_length - 1
    return {
        "loss/pixel": pixel_losses[partial_count:].mean(),
        "loss/reward": reward_losses[partial_count:].mean(),
        "loss/prior": prior_losses.mean(),
    } | ({"loss/context_pixel": pixel_losses[:partial_count].mean()} if partial_count else {})
