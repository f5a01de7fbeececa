"""BBF's presets at the toy tasks' sizes. As a script, it trains on two ranks and saves their weights."""

import os
import sys

import torch

from benchmarks.config.agents import build_agent, import_agent_class
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import merge_settings
from datamodules import ReplayDataModule, ranks
from modules import SharedRun
from tests.helpers.toys import ToyTask, fit_agent

SMALL_BBF_SIZES = {
    "encoder.init_args": {"filters": [4, 4], "block_count": 1},
    "hidden_dim": 16,
    "horizon": 2,
    "batch_size": 4,
    "shift": 1,
    "annealing": {"initial_return_steps": 5, "update_count": 30},
    "resets": {"period": 18},  # graph_cases resumes at step 62, between two resets and during the annealing
    "compile": False,
}


def build_preset_agent(method, spec, *settings):
    """Build the Atari preset ``method`` for ``spec``, with the layers ``settings`` of model options."""
    preset = apply_presets({"method": method, "task": "pong"})
    return build_agent(import_agent_class(preset["agent"]), merge_settings(preset["model"], *settings), spec)


def make_small_bbf(spec, method="bbf", **settings):
    return build_preset_agent(method, spec, SMALL_BBF_SIZES, settings)


def train_across_reset(seed, **trainer_options):
    """Train ``bbf_cycle`` in float64 on steps 30 to 43, with a reset at step 36, and return its weights."""
    torch.manual_seed(seed)
    data = ReplayDataModule(ToyTask("catch"), 44, warmup=30)
    agent = make_small_bbf(data.spec, "bbf_cycle")
    fit_agent(agent, data, precision="64-true", **trainer_options)
    assert agent.updates_since_reset == 16
    return dict(agent.named_parameters())


if __name__ == "__main__":
    weights = train_across_reset(int(os.environ.get("LOCAL_RANK", 0)), devices=2, strategy=SharedRun())
    torch.save(weights, f"{sys.argv[1]}/rank{ranks.get_rank()}.pt")
    torch.distributed.barrier()
