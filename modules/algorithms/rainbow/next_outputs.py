"""Evaluates Rainbow's networks on the next observations, in as few passes as possible."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from modules.networks.augmentation import AugmentationParams
from modules.networks.heads.dueling import DuelingHead
from modules.networks.representation import Representation


def compute_next_outputs(
    representation: Representation,
    head: DuelingHead,
    q_target: nn.ModuleList | None,
    observations: Tensor,
    views: tuple[AugmentationParams, AugmentationParams],
    noises: tuple[Tensor, Tensor],
    double_q: bool,
) -> tuple[Tensor, Tensor]:
    """Return the outputs that evaluate the next action, and those that select it: [B, A, atoms] each.

    Args:
        representation: Holds the online encoder and the augmentation.
        head: The online head.
        q_target: The target encoder and head. None if they equal the online ones.
        observations: The next observations.
        views: The augmentation parameters for evaluation and for selection.
        noises: The weight noise for evaluation and for selection.
        double_q: Whether the online network selects the action, instead of the target network.
    """

    def compute_outputs(network: Iterable[nn.Module], params: AugmentationParams, noise: Tensor) -> Tensor:
        encoder, network_head = network
        z = representation.augmentation.augment_and_encode(
            encoder, observations, params, representation.dtype
        )
        return network_head(z, noise)

    online = representation.encoder, head
    are_identical = views[0] is views[1] and q_target is None and not head.advantage.first.noisy
    if are_identical or not double_q:
        outputs = compute_outputs(q_target or online, views[0], noises[0])
        return outputs, outputs
    if q_target is None:  # one pass reads the weights once
        noise = torch.stack(noises)[:, None]
        outputs = compute_outputs(online, AugmentationParams.stack_views(*views), noise)
        return outputs[0], outputs[1]
    return compute_outputs(q_target, views[0], noises[0]), compute_outputs(online, views[1], noises[1])
