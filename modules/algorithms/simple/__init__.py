"""Simulated Policy Learning."""

from modules.algorithms.simple.agent import SimPLe
from modules.algorithms.simple.ppo import PPOSettings
from modules.algorithms.simple.rounds import RoundSchedule
from modules.algorithms.simple.settings import VideoModelSettings

__all__ = ["PPOSettings", "RoundSchedule", "SimPLe", "VideoModelSettings"]
