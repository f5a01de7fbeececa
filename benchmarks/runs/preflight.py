"""Validation that rejects a run that would make no update, or would fail after it has started."""

import math

from torch import nn

from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.runs.init_source import is_source_available
from benchmarks.runs.weight_transfer import select_matching_weights
from callbacks.wandb_mirror import validate_wandb_options
from datamodules.runtime.errors import UserError
from modules.core.agent import Agent


def validate_run(run: ValidatedRun, is_local: bool = True) -> None:
    """Raise ``UserError`` if ``run`` cannot succeed. Device memory is checked only if ``is_local``."""
    settings = run.settings
    steps, warmup = settings["steps"], settings["data"]["warmup"]
    if steps - run.agent.spec.env_steps_per_action < warmup:
        raise UserError(
            f"steps={steps} leaves no agent step after data.warmup={warmup}, so {settings['method']} on "
            f"{settings['task']} would make 0 updates. Increase steps or reduce data.warmup."
        )
    run.agent.validate_training_settings(steps, settings["data"])
    if settings["logging"]["wandb"]:
        validate_wandb_options(*(settings["logging"][key] for key in ("wandb", "project", "entity", "tags")))
    if "init_from" in settings and is_source_available(
        settings["init_from"]
    ):  # a resumed run does not need it
        select_matching_weights(run.agent, settings["init_from"])
    if is_local:
        _validate_batch_memory(run)


def _validate_batch_memory(run: ValidatedRun) -> None:
    hardware = Hardware.from_settings(run.settings)
    memory_bytes = hardware.get_memory_bytes()
    for name, batch_size in run.agent.get_batch_sizes().items():
        batch_bytes = batch_size // hardware.world_size * _get_min_sample_bytes(run.agent)
        if batch_bytes > memory_bytes:
            raise UserError(
                f"model.{name}={batch_size} needs at least {batch_bytes / 1e9:.1f} GB for one update, and "
                f"the device has {memory_bytes / 1e9:.1f} GB."
            )


def _get_min_sample_bytes(agent: Agent) -> int:
    """Return a lower bound: one float32 observation, and the output of the policy's widest linear layer."""
    prefixes = tuple(f"{name}." for name in agent.policy_module_names)
    widths = [
        module.out_features
        for name, module in agent.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(prefixes)
    ]
    return 4 * (math.prod(agent.spec.observation_shape) + max(widths, default=0))
