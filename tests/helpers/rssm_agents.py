"""PlaNet and Dreamer at sizes for tests."""

from modules import Dreamer, PlaNet
from modules.world.planners import ClippedCEM

SMALL_SETTINGS = {
    "batch_size": 4,
    "sequence_length": 4,
    "phase_period": 15,
    "updates_per_phase": 4,
    "filters": 2,
    "stochastic_dim": 3,
    "deterministic_dim": 8,
    "dynamics_dim": 8,
    "hidden_dim": 8,
    "compile": False,
}


def make_small_planet(spec, **settings):
    return PlaNet(spec, **SMALL_SETTINGS | {"planner": ClippedCEM(2, 10, 3, 2)} | settings)


def make_small_dreamer(spec, **settings):
    return Dreamer(spec, **SMALL_SETTINGS | {"horizon": 3} | settings)
