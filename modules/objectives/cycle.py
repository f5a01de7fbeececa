"""PlayVirtual's cycle consistency over virtual trajectories."""

from typing import Any, Literal

import torch
from torch import Tensor

from datamodules.runtime.errors import validate_range
from modules.networks.representation import COMPARISON_NETWORKS, Representation, compute_cosine_distance
from modules.objectives.objective import Encoded, Objective

CycleMetric = Literal["projection", "latent", "cosine"]


class Cycle(Objective):
    """The cycle consistency loss.

    It applies the forward model to z_0 for K random actions, applies the backward model to the reversed
    actions, and penalizes the distance between the result and the embedding of s_0.

    Args:
        horizon: The number of steps in each direction (K).
        virtual_trajectories: The number of action sequences per real state (M).
        weight: The constant coefficient λ_cyc. None is the paper's warm-up.
        metric: ``projection`` compares the reconstructed latent with target projections of s_0. ``latent``
            is its mean squared error to z_0, normalized if latents are vectors. ``cosine`` is 2 − 2·cos.
        trains_forward_model: Whether this loss trains the forward model. It trains the encoder in any case.
        shared_target: Whether the M trajectories of a state share one augmented target, which is cheaper and
            has the same expected loss.
    """

    required_networks = (*COMPARISON_NETWORKS, "forward_model", "backward_model")

    def __init__(
        self,
        horizon: int,
        virtual_trajectories: int,
        weight: float | None = None,
        metric: CycleMetric = "projection",
        trains_forward_model: bool = True,
        shared_target: bool = False,
    ) -> None:
        super().__init__(horizon, weight)
        validate_range(0, virtual_trajectories=virtual_trajectories)
        self.active &= horizon > 0 and virtual_trajectories > 0
        self.virtual_trajectories = virtual_trajectories
        self.metric = metric
        self.trains_forward_model = trains_forward_model
        self.shared_target = shared_target

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        target_count = 1 if self.shared_target else self.virtual_trajectories
        return {
            "actions": representation.spec.sample_random_actions(
                (self.horizon, self.virtual_trajectories, size), rng
            ),
            "targets": representation.augmentation.sample_params((target_count, size), rng),
        }

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model, z = encoded.representation, encoded.z
        actions = random_inputs["actions"].flatten(1, 2)  # [K, M·B, ...]
        initial_latent = torch.cat([z] * self.virtual_trajectories)
        final_forward_latent = self._apply_forward_model(model, initial_latent, actions)[-1]
        reconstructed_latent = model.backward_model(final_forward_latent, actions.flip(0), last_only=True)[-1]
        reconstructed_latent = reconstructed_latent.unflatten(0, (-1, len(z)))  # [M, B, ...]

        if self.metric == "projection":
            targets = model.compute_target_projection(
                encoded.windows.observations[0], random_inputs["targets"]
            )
            distances = model.compute_distance(reconstructed_latent, targets)
        else:
            distances = self._compute_latent_distance(
                reconstructed_latent.flatten(2), z.detach().flatten(1), model
            )
        return distances.mean(0) * encoded.windows.mask[0]

    def _apply_forward_model(self, model: Representation, z: Tensor, actions: Tensor) -> list[Tensor]:
        if self.trains_forward_model:
            return model.forward_model(z, actions, last_only=True)
        frozen_parameters = {name: value.detach() for name, value in model.forward_model.named_parameters()}
        return torch.func.functional_call(
            model.forward_model, frozen_parameters, (z, actions), {"last_only": True}
        )

    def _compute_latent_distance(self, prediction: Tensor, z: Tensor, model: Representation) -> Tensor:
        if self.metric == "cosine":
            return compute_cosine_distance(prediction, z)
        if len(model.latent_shape) == 1:
            return compute_cosine_distance(prediction, z) / z.shape[-1]
        return (prediction - z).square().mean(-1)
