"""Selects the checkpoint from which a run continues: its own, or the one that ``ckpt_path`` names."""

from pathlib import Path
from typing import Any

from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.runs.directory import RunDirectory, get_identity_config, is_run_config
from benchmarks.runs.model_file import load_tensor_file
from benchmarks.runs.provenance import ResumeTracker
from benchmarks.runs.resuming import format_differences
from callbacks.checkpoints import read_checkpoint_step, verify_checkpoint
from datamodules.runtime.errors import UserError

IGNORED_KEYS = ("variant", "trainer.callbacks", "trainer.min_steps")
IGNORED_HYPERPARAMETERS = ("compile", "cuda_graph", "bfloat16")


def find_start_checkpoint(run: ValidatedRun, run_directory: RunDirectory) -> Path | None:
    """Return the checkpoint to resume from, if any.

    The one in ``run_directory`` takes precedence, so that repeating a command never discards progress.
    """
    if run_directory.checkpoint_path.exists():
        return run_directory.checkpoint_path
    if (requested_path := run.settings.get("ckpt_path")) in (None, "last"):
        return None
    path = Path(requested_path).expanduser()
    if not path.is_file():
        raise UserError(f"ckpt_path={path} is not a file.")
    checkpoint, env_steps = load_tensor_file(path, mmap=True), read_checkpoint_step(path)
    if env_steps is None or "optimizer_states" not in checkpoint:
        raise UserError(
            f"ckpt_path={path} has no replay buffer or optimizers. To use its weights, set init_from."
        )
    if env_steps > run.settings["steps"]:
        raise UserError(f"ckpt_path={path} is at {env_steps} steps, past steps={run.settings['steps']}.")
    if differences := _compare_settings(run, path, checkpoint):
        raise UserError(
            f"ckpt_path={path} belongs to a run with different settings ({differences}). To use only its "
            "weights, set init_from."
        )
    return path


def verify_start_checkpoint(run: ValidatedRun, path: Path) -> None:
    """Verify the checksums in ``path``, and print a note if it replaces the run's ``ckpt_path``."""
    verify_checkpoint(path)
    requested_path = run.settings.get("ckpt_path", "last")
    if requested_path != "last" and Path(requested_path).expanduser().resolve() != path.resolve():
        print(f"note: resuming from {path}. To start from ckpt_path, choose another --out.", flush=True)


def _compare_settings(run: ValidatedRun, path: Path, checkpoint: dict[str, Any]) -> str:
    stored = checkpoint.get("callbacks", {}).get(ResumeTracker.STATE_KEY, {}).get("identity")
    if not stored and path.with_name("config.yaml").exists() and is_run_config(path.with_name("config.yaml")):
        stored = get_identity_config(RunDirectory(path.parent).read_config())  # format 1
    if stored:
        requested = get_identity_config(run.settings)
        return format_differences(_omit_keys(stored, IGNORED_KEYS), _omit_keys(requested, IGNORED_KEYS))
    if "hyper_parameters" not in checkpoint:
        raise UserError(f"ckpt_path={path} records no settings. Put its run's config.yaml beside it.")
    stored, requested = (
        _omit_keys(flatten_settings(arguments), IGNORED_HYPERPARAMETERS)
        for arguments in (checkpoint["hyper_parameters"], run.agent.get_init_arguments())
    )
    return format_differences(stored, requested)


def _omit_keys(settings: Settings, keys: tuple[str, ...]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}
