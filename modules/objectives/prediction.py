"""Latent prediction losses on real trajectories, forward and backward in time."""

from typing import Any

import torch
from torch import Tensor

from modules.networks.representation import COMPARISON_NETWORKS, Representation
from modules.objectives.objective import Encoded, Objective


class Prediction(Objective):
    """SPR's loss: unroll the forward model from z_0, and sum the distances to the targets of s_1..s_K.

    Args:
        horizon: The number of predicted steps (K).
        weight: The loss coefficient.
    """

    required_networks = (*COMPARISON_NETWORKS, "forward_model")

    def __init__(self, horizon: int, weight: float = 1.0) -> None:
        super().__init__(horizon, weight)
        self.active &= horizon > 0

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model, windows, horizon = encoded.representation, encoded.windows, self.horizon
        predicted = torch.stack(model.forward_model(encoded.z, windows.actions[:horizon]))
        distances = model.compute_distance(predicted, encoded.future_targets(horizon))
        return (distances * windows.mask[1 : horizon + 1]).sum(0)


class BackwardPrediction(Prediction):
    """Unrolls the backward model from z_K, and sums the distances to the targets of s_0..s_(K−1)."""

    required_networks = (*COMPARISON_NETWORKS, "backward_model")

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        augmentation = representation.augmentation
        return {
            "last": augmentation.sample_params((size,), rng),
            "first": augmentation.sample_params((1, size), rng),
        }

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model, windows, horizon = encoded.representation, encoded.windows, self.horizon
        last_z = model.encode(windows.observations[horizon], random_inputs["last"])
        predicted = torch.stack(model.backward_model(last_z, windows.actions[:horizon].flip(0))[::-1])
        first_target = model.compute_target_projection(windows.observations[0], random_inputs["first"])
        targets = torch.cat([first_target, encoded.future_targets(horizon)[:-1]])
        # Every prediction depends on s_K, so a window with an episode end is masked entirely.
        return model.compute_distance(predicted, targets).sum(0) * windows.mask[horizon]
