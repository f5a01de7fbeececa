"""Double Horizon Model-Based Policy Optimization."""

from modules.algorithms.dhmbpo.agent import DHMBPO
from modules.algorithms.dhmbpo.model import ModelSettings
from modules.algorithms.dhmbpo.start_states import DistributionSettings

__all__ = ["DHMBPO", "DistributionSettings", "ModelSettings"]
