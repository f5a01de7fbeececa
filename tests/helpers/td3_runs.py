"""Small runs of the TD3 example. As a script, it trains in float64 on two ranks and saves their weights."""

import os
import sys

import torch

from datamodules import ReplayDataModule, ranks
from examples.td3 import TD3
from modules import SharedRun
from tests.helpers.toys import ToyTask, fit_agent


def make_small_td3(spec, agent_class=TD3, **settings):
    sizes = {"batch_size": 64, "hidden_dim": 32, "learning_rate": 3e-3, "discount": 0.8, "compile": False}
    return agent_class(spec, **sizes | settings)


def train_in_float64(seed, **trainer_options):
    torch.manual_seed(seed)
    datamodule = ReplayDataModule(ToyTask("steer"), 70, warmup=30)
    agent = make_small_td3(datamodule.spec)
    fit_agent(agent, datamodule, precision="64-true", **trainer_options)
    return dict(agent.state_dict()) | {"updates": agent.updates}


if __name__ == "__main__":
    weights = train_in_float64(int(os.environ.get("LOCAL_RANK", 0)), devices=2, strategy=SharedRun())
    torch.save(weights, f"{sys.argv[1]}/rank{ranks.get_rank()}.pt")
    torch.distributed.barrier()
