"""A small SLAC agent."""

from modules.algorithms.slac import SLAC

SMALL_SETTINGS = {
    "batch_size": 6,
    "model_batch_size": 2,
    "sequence_length": 3,
    "pretraining_updates": 6,
    "filters": 2,
    "feature_dim": 8,
    "z1_dim": 3,
    "z2_dim": 5,
    "model_hidden_dim": 16,
    "hidden_dim": 16,
    "compile": False,
}


def make_small_slac(spec, **settings):
    return SLAC(spec, **SMALL_SETTINGS | settings)
