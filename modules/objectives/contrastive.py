"""CURL: InfoNCE between two augmented views of each observation (Srinivas et al., arXiv 2004.04136)."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules import ranks
from modules.core.optimization import make_frozen_copy, soft_update
from modules.networks.augmentation import Augmentation
from modules.networks.representation import Representation
from modules.objectives.objective import Encoded, Objective


class Contrastive(Objective):
    """CURL for vector latents. The query is the learner's z, and the key is f̄ of another crop.

    Args:
        weight: The loss coefficient.
    """

    required_networks = ("target_encoder",)

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(0, weight)

    def build(self, representation: Representation) -> None:
        self.bilinear = nn.Parameter(torch.rand([prod(representation.latent_shape)] * 2))

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        return {"key": representation.augmentation.sample_params((size,), rng)}

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model, images = encoded.representation, encoded.windows.observations[0]
        with torch.no_grad():
            keys = model.augmentation.augment_and_encode(
                model.target_encoder, images, random_inputs["key"], model.dtype
            )
        return compute_info_nce(encoded.z.flatten(1) @ self.bilinear, keys.flatten(1))


class MapContrastive(Objective):
    """CURL for Atari's feature maps, with two views and a projection of its own.

    Args:
        weight: The loss coefficient.
    """

    required_networks = ("target_encoder",)

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(0, weight)

    def build(self, representation: Representation) -> None:
        size = representation.get_image_size()
        self.crop, self.shift = (
            Augmentation(size - 4, offset_count=5),
            Augmentation(size, 5, padding=4, allow_chunks=representation.augmentation.allow_chunks),
        )
        hidden_layer, output_layer = nn.Linear(prod(representation.latent_shape), 256), nn.Linear(256, 128)
        for layer in hidden_layer, output_layer:
            nn.init.uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        norms = [nn.LayerNorm(features, elementwise_affine=False) for features in (256, 128)]
        self.head = nn.Sequential(nn.Flatten(), hidden_layer, norms[0], nn.ReLU(), output_layer, norms[1])
        self.target_head = make_frozen_copy(self.head)
        self.bilinear = nn.Parameter(torch.rand(128, 128))

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        return {
            purpose: (self.crop.sample_params((size,), rng), self.shift.sample_params((size,), rng))
            for purpose in ("query", "key")
        }

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model = encoded.representation

        def encode_view(encoder: nn.Module, purpose: str) -> Tensor:
            cropped = self.crop.crop_uint8(encoded.windows.observations[0], random_inputs[purpose][0])
            return self.shift.augment_and_encode(encoder, cropped, random_inputs[purpose][1], model.dtype)

        with torch.no_grad():
            keys = self.target_head(encode_view(model.target_encoder, "key"))
        losses = compute_info_nce(0.1 * self.head(encode_view(model.encoder, "query")) @ self.bilinear, keys)
        # As in the authors' code, every sample's loss and priority get the batch's mean.
        return ranks.differentiable_all_reduce_mean(losses.mean()).expand(len(losses))

    def update_targets(self, tau: float) -> None:
        soft_update(self.target_head, self.head, tau)


def compute_info_nce(queries: Tensor, keys: Tensor) -> Tensor:
    """Return each query's cross-entropy [B] over the keys of all ranks. Its own key is the positive."""
    keys = ranks.gather(keys)
    labels = ranks.get_local_shard(torch.arange(len(keys), device=keys.device))
    return functional.cross_entropy(queries @ keys.T, labels, reduction="none")
