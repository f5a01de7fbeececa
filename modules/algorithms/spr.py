"""SPR: self-predictive representations (Schwarzer et al., arXiv 2007.05929)."""

from typing import Any

from datamodules import EnvSpec
from modules.algorithms.pixel_sac import PixelSAC
from modules.algorithms.rainbow import Rainbow
from modules.objectives import BackwardPrediction, Objective, Prediction


class SPRSAC(PixelSAC):
    """SPR†: SAC, whose encoder also learns to predict its own future latents.

    Args:
        horizon: The number of predicted steps (K). 0 disables the auxiliary losses.
        prediction_weight: The coefficient λ_pred of the forward prediction loss.
        backward_weight: The coefficient of the backward prediction loss.
    """

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 6,
        prediction_weight: float = 1.0,
        backward_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.add_objectives(_make_predictions(horizon, prediction_weight, backward_weight))


class SPRRainbow(Rainbow):
    """Rainbow, whose encoder also learns to predict its own future latents.

    Args:
        horizon: The number of predicted steps (K). 0 disables the auxiliary losses.
        prediction_weight: The coefficient λ_pred of the forward prediction loss.
        backward_weight: The coefficient of the backward prediction loss.
    """

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 5,
        prediction_weight: float = 1.0,
        backward_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.add_objectives(_make_predictions(horizon, prediction_weight, backward_weight))


def _make_predictions(horizon: int, forward_weight: float, backward_weight: float) -> dict[str, Objective]:
    return {
        "prediction": Prediction(horizon, forward_weight),
        "backward": BackwardPrediction(horizon, backward_weight),
    }
