"""SLAC: Stochastic Latent Actor-Critic (Lee et al., arXiv 1907.00953)."""

from modules.algorithms.slac.agent import SLAC

__all__ = ["SLAC"]
