"""Demonstrations, and on-policy rollouts for the methods that imitate them."""

from datamodules.imitation.correction import CorrectionDataModule
from datamodules.imitation.datamodule import ImitationDataModule
from datamodules.imitation.rollouts import Rollout, RolloutSource

__all__ = ["CorrectionDataModule", "ImitationDataModule", "Rollout", "RolloutSource"]
