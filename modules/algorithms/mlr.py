"""MLR: mask-based latent reconstruction (Yu et al., NeurIPS 2022)."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec
from datamodules.replay.batches import SequenceBatch
from datamodules.runtime.errors import validate_range
from modules.algorithms.pixel_sac import PixelSAC
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.optimization import get_optimizer_parameters, set_learning_rate
from modules.core.schedules import LinearSchedule
from modules.networks.latent_transformer import init_truncated_normal_
from modules.objectives import MaskedLatentReconstruction

INITIAL_RATE_FACTOR = 5e-4


class MLR(PixelSAC):
    """SAC, whose encoder also learns to reconstruct the latents of a window from masked frames.

    Args:
        horizon: The number of observations and of actions in a window (K).
        patch_size: The height and width of a mask's cells, in pixels of the uncropped frame.
        mask_ratio: The fraction of the cells that are set to 0.
        mask_block_length: The number of consecutive steps with the same mask. All windows share the masks.
        decoder_depth: The number of transformer blocks.
        auxiliary_rates: The objectives' peak learning rates for the encoder and the other networks, in units
            of η.
        auxiliary_warmup: The number of updates over which those rates rise linearly. They then decay with
            the inverse square root of the update count.
    """

    auxiliary_step_count: Tensor

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 16,
        patch_size: int = 10,
        mask_ratio: float = 0.5,
        mask_block_length: int = 8,
        decoder_depth: int = 2,
        auxiliary_rates: tuple[float, float] = (0.5, 0.5),
        auxiliary_warmup: int = 6000,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, auxiliary_rates=auxiliary_rates, **kwargs)
        validate_range(1, auxiliary_warmup=auxiliary_warmup)
        self.auxiliary_warmup = auxiliary_warmup
        self.register_buffer("auxiliary_step_count", torch.tensor(0))
        objective = MaskedLatentReconstruction(
            horizon, patch_size, mask_ratio, mask_block_length, decoder_depth
        )
        self.add_objectives({"mlr": objective})

        model = self.representation
        for network in self.encoder.neck, model.projection, model.target_projection, model.predictor:
            for layer in network.modules():
                if isinstance(layer, nn.Linear):
                    init_truncated_normal_(layer)
        model.target_encoder.load_state_dict(self.encoder.state_dict())

    def update_representation(self, windows: SequenceBatch, random_inputs: RandomInputs) -> Metrics:
        rate_factor = compute_rate_factor(self.auxiliary_step_count, self.auxiliary_warmup)
        groups = self.optimizers_by_name["auxiliary"].param_groups
        for group, relative_rate in zip(groups, self.auxiliary_rates, strict=True):
            set_learning_rate(group, relative_rate * self.learning_rate * rate_factor)
        self.auxiliary_step_count.add_(1)
        metrics = super().update_representation(windows, random_inputs)
        return metrics | {"auxiliary_rate_factor": rate_factor.to(self.log_alpha.dtype)}

    def get_clip_groups(self, optimizer: torch.optim.Optimizer) -> list[list[nn.Parameter]]:
        return [get_optimizer_parameters(optimizer)]

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizers = super().build_optimizers()
        for group in optimizers["auxiliary"].param_groups:
            # The rate is a tensor, so that a graph reads its current value. Fused Adam requires float32.
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=self.device)
        return optimizers


def compute_rate_factor(step_count: Tensor, warmup: int) -> Tensor:
    """Return a factor that rises linearly to 1 at ``warmup``, and is √(``warmup``/``step_count``) after."""
    warmup_factor = LinearSchedule(0, warmup, INITIAL_RATE_FACTOR, 1).get_value(step_count)
    return warmup_factor * (warmup / step_count.double().clamp(min=warmup)).sqrt()
