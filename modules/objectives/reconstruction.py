"""SAC+AE's loss: reconstruct the image from its latent (Yarats et al., arXiv 1910.01741)."""

from typing import Any

import torch
from torch import Tensor

from modules.networks.decoders import Decoder
from modules.networks.representation import Representation
from modules.objectives.objective import Encoded, Objective


class Reconstruction(Objective):
    """The squared error to the dithered 5-bit image, with L2 penalties on z and on the decoder.

    Args:
        weight: The loss coefficient.
        latent_penalty: The coefficient of ‖z‖²/2.
        weight_decay: The coefficient of ‖θ‖²/2, over the decoder's parameters.
    """

    required_networks = ()

    def __init__(self, weight: float = 1.0, latent_penalty: float = 1e-6, weight_decay: float = 1e-7) -> None:
        super().__init__(0, weight)
        self.latent_penalty, self.weight_decay = latent_penalty, weight_decay

    def build(self, representation: Representation) -> None:
        self.decoder = Decoder(representation.encoder, representation.get_image_size())

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        shape = (size, representation.spec.observation_shape[0], *[representation.augmentation.size] * 2)
        return {"dither": torch.rand(shape, generator=rng, device=rng.device)}

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        target = (encoded.pixels() // 8 + random_inputs["dither"]) / 32 - 0.5
        error = (self.decoder(encoded.z) - target).square().mean((1, 2, 3))
        decay = self.weight_decay * sum(parameter.square().sum() for parameter in self.decoder.parameters())
        return error + (self.latent_penalty * encoded.z.square().sum(1) + decay) / 2
