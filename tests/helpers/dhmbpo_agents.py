"""DHMBPO at sizes for tests."""

from modules import DHMBPO
from modules.algorithms.dhmbpo import DistributionSettings, ModelSettings

SMALL_SETTINGS = {
    "batch_size": 8,
    "hidden_dim": 8,
    "critics": 3,
    "training_horizon": 2,
    "refit_period": 15,
    "distribution": DistributionSettings(horizon=3, backward_horizon=1, period=5, retained_periods=2),
    "ensemble": ModelSettings(2, hidden_dim=8, batch_size=8, max_iterations=2, first_refit_scale=1),
    "compile": False,
}


def make_small_dhmbpo(spec, **settings):
    """Build a small agent with backward rollouts. ``settings`` override ``SMALL_SETTINGS``."""
    return DHMBPO(spec, **SMALL_SETTINGS | settings)
