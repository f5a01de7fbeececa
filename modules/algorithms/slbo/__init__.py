"""SLBO, with its deterministic model and TRPO."""

from modules.algorithms.slbo.agent import SLBO

__all__ = ["SLBO"]
