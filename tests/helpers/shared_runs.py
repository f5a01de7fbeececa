"""Small float64 runs. As a script, it trains them on two ranks and saves each rank's weights."""

import os
import sys
from functools import partial

import torch

from datamodules import ReplayDataModule, ranks
from modules import SharedRun
from tests.helpers.dhmbpo_agents import make_small_dhmbpo
from tests.helpers.rssm_agents import make_small_dreamer, make_small_planet
from tests.helpers.simple_agents import make_small_simple
from tests.helpers.slac_agents import make_small_slac
from tests.helpers.toys import (
    ToyTask,
    fit_agent,
    make_small_pixel_agent,
    make_small_playvirtual,
    make_small_state_agent,
)

CASES = {
    "playvirtual": ("reach", partial(make_small_playvirtual, backward_weight=1.0)),
    "rainbow": ("catch", partial(make_small_playvirtual, horizon=0)),
    "batch_norm": ("catch", make_small_playvirtual),
    "curl": ("reach", partial(make_small_pixel_agent, "curl")),
    "drq": ("reach", partial(make_small_pixel_agent, "drq")),
    "mlr_cycle": ("reach", partial(make_small_pixel_agent, "mlr_cycle", horizon=8, auxiliary_warmup=10)),
    "atari_curl": ("catch", partial(make_small_pixel_agent, "curl")),
    "slac": ("reach", make_small_slac),
    "planet": ("reach", partial(make_small_planet, updates_per_phase=6, free_nats=0.2)),
    # In some updates, free_nats lies between the mean KL divergences of the two shards.
    "dreamer": ("reach", partial(make_small_dreamer, updates_per_phase=6, free_nats=0.2)),
    "simple": ("catch", make_small_simple),
    "dhmbpo": ("steer", make_small_dhmbpo),
    "sac": ("steer", partial(make_small_state_agent, "sac")),
    "bmpo": (
        "steer",
        partial(make_small_state_agent, "bmpo", epoch_length=10, refit_period=10, backward_loss="gan"),
    ),
}


def train_case(case, seed, **trainer_options):
    task, make_agent = CASES[case]
    torch.manual_seed(seed)
    datamodule = ReplayDataModule(ToyTask(task), 50, warmup=30)
    agent = make_agent(datamodule.spec)
    fit_agent(agent, datamodule, precision="64-true", **trainer_options)
    return dict(agent.named_parameters()) | {
        "priority": datamodule.replay_buffer.priority,
        "updates": agent.updates,
    }


if __name__ == "__main__":
    for case in CASES:
        # Rank 1 has different initial weights, which the broadcast from rank 0 must overwrite.
        weights = train_case(case, int(os.environ.get("LOCAL_RANK", 0)), devices=2, strategy=SharedRun())
        torch.save(weights, f"{sys.argv[1]}/{case}{ranks.get_rank()}.pt")
    torch.distributed.barrier()
