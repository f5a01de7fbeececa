"""The training process of one run: fits the agent and keeps the run directory consistent."""

import math
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from filelock import Timeout
from lightning import Callback, Trainer
from lightning.pytorch.loggers.logger import DummyLogger

from benchmarks.config.hardware import get_thread_count
from benchmarks.config.lightning_cli import RunCLI, ValidatedRun
from benchmarks.config.settings import Settings
from benchmarks.console import PROCESS_START_TIME
from benchmarks.policy import save_policy
from benchmarks.runs.directory import STOPPED_EARLY, RunDirectory, get_identity_config
from benchmarks.runs.failures import STOP_MESSAGE_PREFIX, RunError
from benchmarks.runs.fitting import build_run, build_run_trainer, fit_agent, has_stopped_early
from benchmarks.runs.mirroring import mirror_to_wandb, record_video
from benchmarks.runs.preflight import validate_run
from benchmarks.runs.provenance import ResumeTracker, compute_weights_sha256, get_versions
from benchmarks.runs.rank_group import RankGroup, RunPlan
from benchmarks.runs.resuming import get_stored_settings
from benchmarks.runs.start_checkpoint import find_start_checkpoint, verify_start_checkpoint
from benchmarks.runs.weight_transfer import transfer_weights
from callbacks import Metrics, MetricsFile, Progress, Timesheet
from callbacks.checkpoints import handle_stop_signals
from callbacks.progress import ProgressDisplay
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import add_path_to_os_errors
from modules.core.trainer_state import has_reached_max_steps

EXIT_CODE_LOCKED = os.EX_TEMPFAIL
"""The exit code if another process is training in the run directory."""

LOCK_TIMEOUT_SECONDS = 1
"""A launcher holds the lock briefly in order to test it."""


class _HiddenDisplay(ProgressDisplay):
    def show_status(self, *_: Any) -> None:
        """Show nothing."""


def lock_and_train(run: ValidatedRun, run_directory: RunDirectory, group: RankGroup) -> int:
    """Train in ``run_directory`` as rank 0 of ``group``, unless it has finished or is locked.

    Returns:
        The exit code.
    """
    if run.settings["trainer"].get("fast_dev_run"):
        return run_dev_fit(run, group)
    # Validate before locking, so that a rejected command creates no file.
    run_directory.validate_and_merge_config(run.settings)
    if not run_directory.is_finished(run.settings["steps"]):
        validate_run(run)
        find_start_checkpoint(run, run_directory)
    with ExitStack() as cleanup:
        try:
            cleanup.enter_context(run_directory.make_lock().acquire(LOCK_TIMEOUT_SECONDS, blocking=True))
        except Timeout:
            return _exit_all_ranks(
                group, EXIT_CODE_LOCKED, f"Another process is training in {run_directory.path}."
            )
        run_directory.complete_commit()
        settings = run_directory.validate_and_merge_config(run.settings)
        if run_directory.is_finished(settings["steps"]):
            state = (
                "was stopped early" if run_directory.read_result_status() == STOPPED_EARLY else "has finished"
            )
            return _exit_all_ranks(
                group, 0, f"{run_directory.path} {state}. To train it again, choose another --out."
            )
        if checkpoint_path := find_start_checkpoint(run, run_directory):
            verify_start_checkpoint(run, checkpoint_path)
        with add_path_to_os_errors(run_directory.path):
            return train_run(_make_plan(settings, run_directory.path, checkpoint_path), run_directory, group)


def train_run(plan: RunPlan, run_directory: RunDirectory, group: RankGroup) -> int:
    """Start or resume ``plan`` in ``run_directory``, whose lock the caller holds. Return the exit code."""
    cli, settings = _build_initial_run(plan), get_stored_settings(plan.settings)
    agent, datamodule = cli.model, cli.datamodule
    evaluation, checkpoints = cli.components.evaluation, cli.components.checkpoint
    timesheet, metrics = Timesheet(PROCESS_START_TIME), Metrics(cli.components.logging.every)
    resume_tracker = ResumeTracker(get_identity_config(settings))
    progress = Progress(run_directory.name, run_directory.write_status)
    if "enable_progress_bar" in cli.trainer_settings:  # Lightning's bar, or none
        progress.display = _HiddenDisplay()
    callbacks: list[Callback] = [timesheet, progress, evaluation, metrics, resume_tracker]
    metrics_file = MetricsFile(run_directory.path / "metrics.csv")

    def make_result(status: str) -> dict[str, Any]:
        return {
            "status": status,
            **{key: settings[key] for key in ("method", "variant", "task", "seed")},
            "env_steps": datamodule.env_steps,
            "updates": agent.updates,
            "score": evaluation.score if status != "failed" and _is_evaluated(cli) else None,
            "evaluations": list(filter(_has_finite_returns, evaluation.history)),
            "weights_sha256": compute_weights_sha256(agent) if status != "failed" else None,
            "wall_seconds": metrics.wall_seconds,
            "seconds": timesheet.seconds,
            "resumed_from": resume_tracker.resume_steps,
            "world_size": cli.hardware.world_size,
            "device": cli.hardware.device_type,
            "acceleration": agent.describe_acceleration(),
            "versions": get_versions(),
        }

    group.send_plan(plan)
    with handle_stop_signals(checkpoints.record_signal), ExitStack() as cleanup:
        run_directory.write_config(settings)
        run_directory.delete_failed_result()
        if mirror := cleanup.enter_context(mirror_to_wandb(cli, run_directory, metrics_file)):
            callbacks.append(mirror)
        try:
            trainer = build_run_trainer(cli, plan, callbacks, metrics_file)
            group.send_start()
            fit_agent(cli, trainer, plan)
            if not (status := _get_final_status(cli, trainer)):
                return _report_stop(cli, trainer)
            _validate_completed_run(cli)
            save_policy(agent, settings | {"steps": datamodule.env_steps}, run_directory.staging_directory)
            run_directory.video_path.unlink(missing_ok=True)  # of the policy before an extension
            run_directory.commit_result(make_result(status))
        except Exception as error:
            # The result of a run that is being extended stays valid. On a full disk, the write may fail.
            if run_directory.read_result_status() not in ("finished", STOPPED_EARLY):
                with suppress(OSError):
                    cause = f"{type(error).__name__}: {error}"
                    run_directory.write_result(make_result("failed") | {"error": cause})
            raise
        if cli.components.logging.video:
            record_video(cli, run_directory.video_path, mirror)
    print(f"{run_directory.name} {run_directory.format_outcome()}. Its files are in {run_directory.path}.")
    return 0


def run_dev_fit(run: ValidatedRun, group: RankGroup) -> int:
    """Update and evaluate under ``trainer.fast_dev_run``, without a run directory. Return the exit code."""
    if "ckpt_path" in run.settings:
        raise UserError("trainer.fast_dev_run starts at step 0. Remove ckpt_path.")
    validate_run(run)
    with tempfile.TemporaryDirectory() as directory:
        plan = _make_plan(run.settings, Path(directory), None)
        cli = _build_initial_run(plan)
        callbacks = [cli.components.evaluation, Metrics(cli.components.logging.every)]
        trainer = build_run_trainer(cli, plan, callbacks, DummyLogger())
        group.send_plan(plan)
        group.send_start()
        fit_agent(cli, trainer, plan)
    if signal_number := cli.components.checkpoint.received_signal:
        return 128 + signal_number
    _validate_completed_run(cli)
    print(
        f"{STOP_MESSAGE_PREFIX}{cli.datamodule.env_steps:,} steps by trainer.fast_dev_run, after "
        f"{cli.model.updates} update(s) and {len(cli.components.evaluation.history)} evaluation(s). "
        "Nothing was saved."
    )
    return 0


def _exit_all_ranks(group: RankGroup, exit_code: int, message: str) -> int:
    print(message, flush=True)
    group.send_exit_code(exit_code, message)
    return exit_code


def _make_plan(settings: Settings, directory: Path, checkpoint_path: Path | None) -> RunPlan:
    return RunPlan(
        settings | {"threads": get_thread_count(settings, torch.get_num_threads())},
        str(directory.absolute()),
        str(checkpoint_path.absolute()) if checkpoint_path else None,
    )


def _build_initial_run(plan: RunPlan) -> RunCLI:
    """Build the objects of rank 0, whose weights the other ranks receive when the fit starts."""
    cli = build_run(plan)
    if (source := plan.settings.get("init_from")) and not plan.checkpoint_path:
        print(f"note: {transfer_weights(cli.model, source)}", flush=True)
    return cli


def _get_final_status(cli: RunCLI, trainer: Trainer) -> str | None:
    """Return the status of the result, or None if the run is resumable."""
    if cli.datamodule.is_finished:
        return "finished" if _is_evaluated(cli) else None
    has_min_steps = trainer.global_step >= cli.trainer_settings.get("min_steps", 0)
    return STOPPED_EARLY if has_stopped_early(trainer) and has_min_steps else None


def _report_stop(cli: RunCLI, trainer: Trainer) -> int:
    """Print how to resume a run that has stopped before its budget, and return the exit code."""
    message = f"{STOP_MESSAGE_PREFIX}{cli.datamodule.env_steps:,} steps"
    if has_reached_max_steps(trainer):
        print(f"{message} by trainer.max_steps. Increase or remove it to resume.")
    else:
        print(f"{message}. Repeat the command to resume.")
    signal_number = cli.components.checkpoint.received_signal
    return 128 + signal_number if signal_number else 0


def _is_evaluated(cli: RunCLI) -> bool:
    """Return whether the current policy has been evaluated."""
    return cli.components.evaluation.is_current(cli.datamodule)


def _has_finite_returns(evaluation: dict[str, Any]) -> bool:
    return all(map(math.isfinite, evaluation["returns"]))


def _validate_completed_run(cli: RunCLI) -> None:
    """Raise ``RunError`` if a run that has ended has no meaningful score."""
    datamodule = cli.datamodule
    for evaluation in cli.components.evaluation.history:
        if not _has_finite_returns(evaluation):
            raise RunError(
                f"The evaluation of {cli.settings['task']} at environment step {evaluation['env_steps']} has "
                f"a non-finite return: {evaluation['returns']}."
            )
    # A user's agent may step its optimizers without counting updates.
    if cli.model.updates == 0 and not any(
        optimizer.state for optimizer in cli.model.optimizers_by_name.values()
    ):
        sampler = cli.model.make_sampler(datamodule.replay_buffer)
        cause = (
            f"no update was due after data.warmup={datamodule.warmup}. Increase steps."
            if sampler.is_ready
            else f"no episode has the {sampler.sequence_length} consecutive agent steps that one sample "
            "needs. Reduce model.horizon."
        )
        raise RunError(f"The agent made 0 updates in {datamodule.steps} steps: {cause}")
