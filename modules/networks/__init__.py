"""Encoders, heads, latent dynamics and augmentation."""

from modules.networks.custom_encoder import Encoder
from modules.networks.impala import ImpalaEncoder

__all__ = ["Encoder", "ImpalaEncoder"]
