"""EncDecInv-Cat, an idea from the discussion of the PlayVirtual talk. Experimental: its settings are ours."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from datamodules.runtime.errors import validate_range
from modules.networks.decoders import Decoder
from modules.networks.initializers import init_orthogonal_linear_
from modules.networks.mlp import make_mlp
from modules.networks.representation import Representation
from modules.objectives.objective import Encoded, Objective


class EncDecInv(Objective):
    """Splits z into an appearance half, constant across a step, and a policy half that predicts the action.

    Args:
        weight: The loss coefficient.
        appearance_weight: The coefficient λ of 1 − cos between consecutive appearance halves.
        reconstruction_weight: The coefficient β of the L1 error of the image decoded from both halves.
    """

    required_networks = ()

    def __init__(
        self, weight: float = 1.0, appearance_weight: float = 0.1, reconstruction_weight: float = 1.0
    ) -> None:
        super().__init__(1, weight)
        validate_range(0, appearance_weight=appearance_weight, reconstruction_weight=reconstruction_weight)
        self.appearance_weight, self.reconstruction_weight = appearance_weight, reconstruction_weight

    def build(self, representation: Representation) -> None:
        self.decoder = Decoder(representation.encoder, representation.get_image_size())
        half_dim = representation.latent_shape[0] // 2
        self.inverse_model = make_mlp(
            (2 * half_dim, 256, representation.spec.actions), init_orthogonal_linear_
        )

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        return {"next": representation.augmentation.sample_params((size,), rng)}

    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        next_z = encoded.representation.encode(encoded.windows.observations[1], random_inputs["next"])
        (appearance, policy), (next_appearance, next_policy) = encoded.z.chunk(2, 1), next_z.chunk(2, 1)
        action = self.inverse_model(torch.cat([policy, next_policy], dim=1))
        policy_loss = (action - encoded.windows.actions[0]).square().mean(1)
        appearance_loss = 1 - functional.cosine_similarity(appearance, next_appearance)
        error = (self.decoder(encoded.z) - (encoded.pixels() / 255 - 0.5)).abs().mean((1, 2, 3))
        step_loss = (policy_loss + self.appearance_weight * appearance_loss) * encoded.windows.mask[1]
        return step_loss + self.reconstruction_weight * error
