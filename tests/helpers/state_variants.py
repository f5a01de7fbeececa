"""Small runs of XQC and of the rollout criteria. As a script, it trains them on two ranks in float64."""

import os
import sys
from functools import partial

import torch

from datamodules import ReplayDataModule, ranks
from modules import SharedRun
from modules.algorithms.xqc import XQC
from modules.world.ensemble import EnsembleSettings
from modules.world.truncation import TruncationSettings
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


def make_small_xqc(spec, **settings):
    sizes = {"batch_size": 16, "actor_dim": 16, "critic_dim": 16, "atoms": 21, "compile": False}
    return XQC(spec, **sizes | settings)


def make_truncating_agent(method, criterion, match_length, spec, **settings):
    sizes = {
        "updates_per_step": 1,
        "epoch_length": 20,
        "refit_period": 10,
        "rollouts": 50,
        "forward_length": 2,
        "ensemble": EnsembleSettings(3, 2, hidden_dim=8, batch_size=32, max_passes=2),
        "truncation": TruncationSettings(4, threshold_quantile=0.8, match_length=match_length),
    }
    return make_small_state_agent(method, spec, rollout_criterion=criterion, **sizes | settings)


VARIANTS = {
    "xqc": partial(make_small_xqc, decay_steps=50),
    "mbpo_cycle": partial(make_truncating_agent, "mbpo", "cycle", False),
    "bmpo_disagreement": partial(make_truncating_agent, "bmpo", "disagreement", False),
    "bmpo_variance_matched": partial(make_truncating_agent, "bmpo", "variance", True),
}


def train_in_float64(variant, seed, **trainer_options):
    """Return the tensors of the trained agent's ``state_dict``, which include BatchNorm's statistics."""
    torch.manual_seed(seed)
    datamodule = ReplayDataModule(ToyTask("steer"), 55, warmup=30)
    agent = VARIANTS[variant](datamodule.spec)
    fit_agent(agent, datamodule, precision="64-true", **trainer_options)
    return agent.state_dict()


if __name__ == "__main__":
    for name in VARIANTS:
        # Rank 1 has different initial weights, which the broadcast from rank 0 must overwrite.
        state = train_in_float64(name, int(os.environ.get("LOCAL_RANK", 0)), devices=2, strategy=SharedRun())
        torch.save(state, f"{sys.argv[1]}/{name}{ranks.get_rank()}.pt")
    torch.distributed.barrier()
