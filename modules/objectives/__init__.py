"""Auxiliary losses, each written once for every learner from pixels."""

from modules.objectives.contrastive import Contrastive, MapContrastive
from modules.objectives.cycle import Cycle, CycleMetric
from modules.objectives.enc_dec_inv import EncDecInv
from modules.objectives.masked_reconstruction import MaskedLatentReconstruction
from modules.objectives.objective import Encoded, Objective
from modules.objectives.prediction import BackwardPrediction, Prediction
from modules.objectives.reconstruction import Reconstruction

__all__ = [
    "BackwardPrediction",
    "Contrastive",
    "Cycle",
    "CycleMetric",
    "EncDecInv",
    "Encoded",
    "MapContrastive",
    "MaskedLatentReconstruction",
    "Objective",
    "Prediction",
    "Reconstruction",
]
