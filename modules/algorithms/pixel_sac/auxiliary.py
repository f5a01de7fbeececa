"""The shared input and the optimizer of the auxiliary step of SAC from pixels."""

import torch
from torch import Tensor, nn

from datamodules.replay.batches import SequenceBatch
from modules.core.optimization import get_unique_parameters, make_adam
from modules.core.pixel_agent import PixelAgent
from modules.networks.augmentation import AugmentationParams


def encode_first_observations(
    agent: PixelAgent, windows: SequenceBatch, params: AugmentationParams
) -> Tensor:
    """Return f(aug(s_0)) of ``windows``, or an empty [B, 0] if no objective of ``agent`` uses it."""
    if any(objective.uses_first_latent for objective in agent.objectives.values()):
        return agent.representation.encode(windows.observations[0], params)
    return windows.actions.new_empty(windows.observations.shape[1], 0)


def make_auxiliary_optimizer(
    agent: PixelAgent, encoder_parameters: list[nn.Parameter], rate: float, factors: tuple[float, float]
) -> torch.optim.Adam:
    """Return an Adam with two groups: ``encoder_parameters``, and the networks that only objectives train.

    Their learning rates are ``factors`` times ``rate``. PlayVirtual's authors step the encoder with two
    optimizers on one gradient, which equals one optimizer with their summed rates.
    """
    encoder_factor, other_factor = factors
    other_networks = *agent.representation.get_trainable_networks(), *agent.objectives.values()
    groups = [
        {"params": encoder_parameters, "lr": encoder_factor * rate},
        {"params": get_unique_parameters(*other_networks), "lr": other_factor * rate},
    ]
    return make_adam(groups, agent.device, lr=rate)
