"""Latent rollouts and cycles along a real episode, for ``evaluate --rollouts``."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from modules.networks.representation import Representation
from modules.objectives.cycle import Cycle
from modules.objectives.objective import Objective
from modules.objectives.prediction import Prediction

MAX_START_COUNT = 64
ENCODING_BATCH_SIZE = 64


class LatentCycles(NamedTuple):
    """Distances as in :class:`LatentRollouts`. A cycle of depth k takes k steps forward, then k backward."""

    backward: Tensor  # [K, N, T + 1]: index k is the prediction of s_(t+k) in the cycle of depth K
    real: Tensor  # [K, N, T + 1]: index k − 1 is the end of the cycle of depth k, with the real actions
    virtual: Tensor  # [K, N, T + 1]: likewise with random actions, as in training


class LatentRollouts(NamedTuple):
    """The distances, 2 − 2·cos as in the losses, from predicted latents to all T + 1 real observations."""

    start_indices: Tensor  # [N]: the time t of each start observation
    forward: Tensor  # [K + 1, N, T + 1]: index k is the prediction of s_(t+k), and 0 is s_t itself
    cycles: LatentCycles | None


def predict_latent_rollouts(
    model: Representation,
    objectives: Iterable[Objective],
    observations: Tensor,
    actions: Tensor,
    rng: torch.Generator,
) -> LatentRollouts | None:
    """Unroll the latent dynamics as far as in training. Return None if no objective trains them.

    Args:
        model: The trained networks.
        objectives: The agent's enabled objectives. Cycles are included if one is a :class:`Cycle`.
        observations: The uint8 frame stacks of an episode, [T + 1, C, H, W], which are not augmented.
        actions: Its actions, [T, ...].
        rng: The generator of the virtual actions.
    """
    objectives = [objective for objective in objectives if isinstance(objective, Prediction | Cycle)]
    if not objectives or model.forward_model is None:
        return None
    depth = min(max(objective.horizon for objective in objectives), len(actions))
    start_count = len(observations) - depth
    start_indices = torch.arange(0, start_count, -(-start_count // MAX_START_COUNT), device=actions.device)

    def crop_images(images: Tensor) -> Tensor:
        return model.augmentation.center_crop(images, model.dtype)

    chunks = observations.split(ENCODING_BATCH_SIZE)
    targets = torch.cat(
        [model.target_projection(model.target_encoder(crop_images(chunk))) for chunk in chunks]
    )

    def compare_with_targets(projections: Tensor) -> Tensor:
        projections = functional.normalize(projections, dim=-1, eps=1e-3)
        return torch.cdist(projections, functional.normalize(targets, dim=-1, eps=1e-3)).square()

    def compute_distances(latents: Iterable[Tensor]) -> Tensor:
        return compare_with_targets(torch.stack([model.predictor(model.projection(z)) for z in latents]))

    def close_cycles(latents: list[Tensor], sequences: Tensor) -> list[Tensor]:
        return [
            model.backward_model(latent, sequences[:step_count].flip(0), last_only=True)[-1]
            for step_count, latent in enumerate(latents, start=1)
        ]

    z = model.encoder(crop_images(observations[start_indices]))
    real_actions = torch.stack([actions[start_indices + step] for step in range(depth)])
    forward_latents = model.forward_model(z, real_actions)
    cycles = None
    if any(isinstance(objective, Cycle) for objective in objectives):
        virtual_actions = model.spec.sample_random_actions((depth, len(z)), rng).to(actions.dtype)
        cycles = LatentCycles(
            backward=compute_distances(model.backward_model(forward_latents[-1], real_actions.flip(0))[::-1]),
            real=compute_distances(close_cycles(forward_latents, real_actions)),
            virtual=compute_distances(close_cycles(model.forward_model(z, virtual_actions), virtual_actions)),
        )
    # The predictor is not trained on encoded latents, so depth 0 is the target projection of s_t.
    start_distances = compare_with_targets(targets[None, start_indices])
    return LatentRollouts(
        start_indices, torch.cat([start_distances, compute_distances(forward_latents)]), cycles
    )
