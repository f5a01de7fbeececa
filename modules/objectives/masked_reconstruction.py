"""MLR's loss: reconstruct the latents of a window from masked frames (Yu et al., NeurIPS 2022)."""

from typing import Any

import torch
from torch import Tensor

from datamodules.runtime.errors import UserError, validate_range
from modules.acceleration.compilation import compile_for_gpu
from modules.networks.augmentation import AugmentationParams
from modules.networks.latent_transformer import LatentTransformer
from modules.networks.representation import COMPARISON_NETWORKS, Representation
from modules.objectives.objective import Encoded, Objective


class MaskedLatentReconstruction(Objective):
    """Predicts the targets of s_0..s_(K−1) from their masked frames and the actions, with a transformer.

    The loss is the mean distance over the K steps. It requires images and continuous actions.

    Args:
        horizon: The number of observations and of actions in a window (K).
        patch_size: The height and width of a mask's cells, in pixels of the uncropped frame.
        mask_ratio: The fraction of the cells that are set to 0.
        mask_block_length: The number of consecutive steps with the same mask. All windows share the masks.
        decoder_depth: The number of transformer blocks.
        weight: The loss coefficient.
    """

    required_networks = COMPARISON_NETWORKS
    uses_first_latent = False

    def __init__(
        self,
        horizon: int = 16,
        patch_size: int = 10,
        mask_ratio: float = 0.5,
        mask_block_length: int = 8,
        decoder_depth: int = 2,
        weight: float = 1.0,
    ) -> None:
        validate_range(1, horizon=horizon, mask_block_length=mask_block_length, decoder_depth=decoder_depth)
        validate_range(0, 1, mask_ratio=mask_ratio)
        super().__init__(horizon, weight)
        self.patch_size, self.mask_ratio, self.mask_block_length = patch_size, mask_ratio, mask_block_length
        self.decoder_depth = decoder_depth

    def build(self, representation: Representation) -> None:
        spec = representation.spec
        if spec.discrete or not spec.pixels:
            raise UserError("MaskedLatentReconstruction needs images and continuous actions.")
        self.image_size = spec.observation_shape[-1]
        validate_range(1, self.image_size, patch_size=self.patch_size)
        [latent_dim] = representation.latent_shape
        self.decoder = LatentTransformer(latent_dim, spec.actions, self.horizon, self.decoder_depth)

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        augmentation = representation.augmentation
        return {
            "is_visible": self.sample_masks(rng),
            "online": augmentation.sample_params((self.horizon, size), rng),
            "first": augmentation.sample_params((1, size), rng),
        }

    def sample_masks(self, rng: torch.Generator) -> Tensor:
        """Sample from ``rng`` the mask of each step, [K, H, W], which is false at the pixels to set to 0.

        If ``patch_size`` does not divide the frame's size, the last row and column of cells are smaller.
        """
        grid_size = -(-self.image_size // self.patch_size)
        block_count, cell_count = -(-self.horizon // self.mask_block_length), grid_size**2
        permutations = torch.rand(block_count, cell_count, generator=rng, device=rng.device).argsort()
        is_visible = (permutations >= round(self.mask_ratio * cell_count)).view(-1, grid_size, grid_size)
        block_indices = torch.arange(self.horizon, device=rng.device) // self.mask_block_length
        cell_indices = torch.arange(self.image_size, device=rng.device) // self.patch_size
        return is_visible[block_indices[:, None, None], cell_indices[:, None], cell_indices]

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        model, horizon = encoded.representation, self.horizon
        observations = encoded.windows.observations[:horizon]
        targets = model.compute_target_projection(observations[0], random_inputs["first"])
        if horizon > 1:
            targets = torch.cat([targets, encoded.future_targets(horizon - 1)])
        latents = _encode_masked(model, observations, random_inputs["is_visible"], random_inputs["online"])
        reconstructed = self.decoder(latents, encoded.windows.actions[:horizon])
        return model.compute_distance(reconstructed, targets).mean(0)


@compile_for_gpu
def _encode_masked(
    model: Representation, observations: Tensor, is_visible: Tensor, params: AugmentationParams
) -> Tensor:
    """Return f(aug(masked ``observations``)). Compilation fuses the mask into the crop's kernel."""
    return model.encode(observations * is_visible[:, None, None], params)
