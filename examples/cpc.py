"""An auxiliary loss of your own.

python -m benchmarks.run --config configs/quickstart.yaml --config examples/cpc.yaml
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from modules.objectives import Encoded, Objective


class CPC(Objective):
    """InfoNCE: the latent predicted k steps ahead must identify the true one in its batch.

    Args:
        horizon: The largest k.
        weight: The loss coefficient.
        temperature: Divides the cosine similarities.
    """

    def __init__(self, horizon: int = 3, weight: float = 1.0, temperature: float = 0.1) -> None:
        super().__init__(horizon, weight)
        self.temperature = temperature

    def forward(self, encoded: Encoded, draws: dict[str, Any]) -> Tensor:
        model, windows, horizon = encoded.representation, encoded.windows, self.horizon
        predicted = torch.stack(model.forward_model(encoded.z, windows.actions[:horizon]))
        queries = functional.normalize(
            model.predictor(model.projection(predicted)), dim=-1
        )  # [K, B, features]
        keys = functional.normalize(encoded.future_targets()[:horizon], dim=-1)
        log_probabilities = (queries @ keys.mT / self.temperature).log_softmax(-1)  # [K, B, B]
        info_nce = -log_probabilities.diagonal(dim1=1, dim2=2)
        return (info_nce * windows.mask[1 : horizon + 1]).sum(0)  # one loss for each window
