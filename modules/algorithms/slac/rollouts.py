"""The frames that SLAC's model predicts along a real episode."""

import torch
from torch import Tensor

from modules.algorithms.slac.model import LatentModel
from modules.world.frame_rollouts import FrameRollouts, select_frame_window

OPEN_LOOP_FRAME_COUNT = 16


def predict_frames(
    model: LatentModel, observations: Tensor, actions: Tensor, context_length: int, rng: torch.Generator
) -> FrameRollouts:
    """Decode the posterior of up to ``context_length`` frames of an episode, and the prior of the next ones.

    Args:
        model: The latent variable model.
        observations: The episode's T + 1 uint8 observations.
        actions: Its T actions.
        context_length: The number of frames that the model observes. It is at most half of the window.
        rng: The generator of the latents' noise.
    """
    images, actions = select_frame_window(observations, actions, context_length + OPEN_LOOP_FRAME_COUNT)
    context_length = min(context_length, len(images) // 2)
    dtype, device = model.encoder.output_conv.weight.dtype, images.device
    actions = actions[:, None].to(dtype)
    noise = torch.randn((len(images), 1, model.latent_dim), generator=rng, device=device).to(dtype)
    is_first = torch.arange(context_length, device=device)[:, None] == 0
    context_latents = model.sample_posterior(
        images[:context_length, None], actions[: context_length - 1], is_first, noise[:context_length]
    ).latents
    future_latents = model.sample_prior(
        context_latents[-1], actions[context_length - 1 :], noise[context_length:]
    )
    predictions = model.decoder(torch.cat([context_latents, future_latents])[:, 0])
    return FrameRollouts(images, (255 * predictions).round().clamp(0, 255).to(torch.uint8), context_length)
