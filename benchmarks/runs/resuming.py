"""What a run stores for its resumption, and what a resumed run takes from the stored settings."""

from pathlib import Path

from torch import distributed

from benchmarks.config.hardware import Hardware
from benchmarks.config.settings import Settings, flatten_settings, merge_settings
from benchmarks.runs.init_source import require_source
from callbacks.checkpoints import read_checkpoint_step
from datamodules.runtime.errors import UserError

SESSION_TRAINER_OPTIONS = ("num_nodes", "strategy", "max_steps", "max_time", "fast_dev_run", "profiler")
"""These apply to one invocation of a command, so ``config.yaml`` omits them."""


def get_stored_settings(settings: Settings) -> Settings:
    """Return ``settings`` without the options of one invocation. ``trainer.devices`` is the world size."""
    trainer = {key: value for key, value in settings["trainer"].items() if key not in SESSION_TRAINER_OPTIONS}
    trainer["devices"] = Hardware.from_settings(settings).world_size
    return {key: value for key, value in settings.items() if key != "ckpt_path"} | {"trainer": trainer}


def format_differences(stored: Settings, requested: Settings) -> str:
    """List the keys in which the flattened settings ``stored`` and ``requested`` differ, with both values."""
    return "; ".join(
        f"{key}: stored {stored.get(key)}, requested {requested.get(key)}"
        for key in stored | requested
        if stored.get(key) != requested.get(key)
    )


def require_initial_weights(settings: Settings) -> None:
    """Raise ``UserError`` if a run without a checkpoint cannot read the ``init_from`` of ``settings``."""
    if settings.get("init_from") and not settings.get("ckpt_path"):
        require_source(settings["init_from"])


def validate_checkpoint_step(checkpoint_path: Path, steps: int) -> None:
    """Raise ``UserError`` if the checkpoint at ``checkpoint_path`` is past the budget ``steps``."""
    if (checkpoint_step := read_checkpoint_step(checkpoint_path) or 0) > steps:
        raise UserError(
            f"{checkpoint_path} is at {checkpoint_step} steps, past steps={steps}. Increase steps, or choose "
            "another --out."
        )


def inherit_source_hash(settings: Settings, stored_settings: Settings) -> Settings:
    """Return ``settings`` with the stored hash of ``init_from``, if that source no longer exists."""
    source, stored_source = settings.get("init_from"), stored_settings.get("init_from")
    if source and stored_source and not source["sha256"] and source["path"] == stored_source["path"]:
        return settings | {"init_from": stored_source}
    return settings


def inherit_immutable_settings(settings: Settings, stored_settings: Settings) -> Settings:
    """Return ``settings`` with the stored values that affect floating-point results, and ``keep``."""
    inherited_keys = ["threads", "model.compile"]
    if Hardware.from_settings(settings).world_size != stored_settings["trainer"]["devices"]:
        inherited_keys.append("trainer.devices")
    if settings["checkpoint"]["keep"] is None:
        inherited_keys.append("checkpoint.keep")
    stored_values = flatten_settings(stored_settings)
    return merge_settings(settings, {key: stored_values[key] for key in inherited_keys})


def validate_world_size(settings: Settings, stored_settings: Settings, run_path: Path) -> None:
    """Raise ``UserError`` if the user has launched another world size than the run in ``run_path`` has."""
    hardware, stored_size = Hardware.from_settings(settings), stored_settings["trainer"]["devices"]
    if hardware.world_size != stored_size and (
        hardware.num_nodes > 1 or distributed.is_torchelastic_launched()
    ):
        raise UserError(
            f"{run_path} contains a run with {stored_size} rank(s), but the launch has "
            f"{hardware.num_nodes} node(s) with trainer.devices={hardware.devices}. "
            "A run keeps its world size."
        )
