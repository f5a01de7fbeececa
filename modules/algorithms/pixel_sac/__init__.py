"""Soft Actor-Critic from pixels."""

from modules.algorithms.pixel_sac.agent import PixelSAC

__all__ = ["PixelSAC"]
