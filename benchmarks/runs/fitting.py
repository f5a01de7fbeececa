"""The part of a run that every rank executes: building the agent and the Trainer, and fitting."""

import json
import logging
import os
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.trainer_options import instantiate_trainer_arguments
from benchmarks.runs.failures import RunError
from benchmarks.runs.rank_group import RankGroup, RunPlan
from benchmarks.runs.signals import RANK_ZERO_PID_VARIABLE
from callbacks import AtomicIO, Metrics
from callbacks.checkpoints import handle_stop_signals
from datamodules.runtime.errors import UserError
from modules.acceleration.cpu_backend import disable_malloc_trim
from modules.core.ddp_strategy import SharedRun
from modules.core.loop_adapter import get_callbacks

PLAN_VARIABLE = "ROUNDTRIP_RUN_PLAN"
"""Holds the plan for the ranks that Lightning starts on this node."""

RANK_ZERO_OPTIONS = ("logger", "profiler")


class SessionTimer(Timer):
    """Applies ``max_time`` to one invocation. Lightning's timer would stop a resumed run immediately."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do not restore the elapsed time."""


class EarlyStopRestorer(Callback):
    """Ends the fit at once if the checkpoint was saved after ``EarlyStopping`` had ended it."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop |= has_stopped_early(trainer)


def has_stopped_early(trainer: Trainer) -> bool:
    """Return whether the criterion of an ``EarlyStopping`` callback of ``trainer`` has been met."""
    return any(
        callback.stopping_reason is not EarlyStoppingReason.NOT_STOPPED
        for callback in get_callbacks(trainer, EarlyStopping)
    )


def build_run(plan: RunPlan) -> RunCLI:
    """Configure this rank's process for ``plan``, and build the agent, DataModule and callbacks."""
    # First, because the QR decomposition of orthogonal initialization depends on the thread count.
    torch.set_num_threads(plan.settings["threads"])
    # Without OMP_NUM_THREADS, Lightning chooses the thread count of each rank.
    os.environ["OMP_NUM_THREADS"] = str(plan.settings["threads"])
    cli = RunCLI(plan.settings)
    if cli.trainer_settings["precision"] == "64-true":
        cli.model.double()  # Lightning converts it only after loading, which would round the weights
    if cli.hardware.device_type == "cpu":
        disable_malloc_trim()
    return cli


def build_run_trainer(
    cli: RunCLI, plan: RunPlan, callbacks: list[Callback], metrics_logger: Logger | None
) -> Trainer:
    """Build the Trainer from the ``trainer`` settings of ``plan``.

    Args:
        cli: The run's objects.
        plan: The run's plan.
        callbacks: The harness's callbacks, which precede the user's.
        metrics_logger: The logger of ``metrics.csv``. None on a rank above 0, which writes no file.
    """
    directory = Path(plan.directory)
    options = {
        name: value
        for name, value in cli.trainer_settings.items()
        if name != "accelerator" and (metrics_logger or name not in RANK_ZERO_OPTIONS)
    }
    arguments = instantiate_trainer_arguments(options, directory)
    callbacks = [
        cli.components.cycle_warmup,
        *callbacks,
        *(arguments["callbacks"] or []),
        EarlyStopRestorer(),
    ]
    if (max_time := arguments.pop("max_time", None)) is not None:
        callbacks.append(SessionTimer(max_time, verbose=False))
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(directory / "checkpoints")
        if isinstance(callback, ProgressBar):
            arguments["enable_progress_bar"] = True
    if arguments.get("strategy") == "ddp":
        arguments["strategy"] = SharedRun()
    if arguments.get("profiler"):  # it logs its report at this level
        logging.getLogger("lightning.pytorch.profilers").setLevel(logging.INFO)
    is_torchrun = TorchElasticEnvironment.detect()
    arguments |= {
        "default_root_dir": directory,
        "logger": [metrics_logger or DummyLogger(), *_list_loggers(arguments.get("logger"), directory)],
        "callbacks": [*callbacks, cli.components.checkpoint],
        # With the default SLURMEnvironment, Lightning would start no ranks inside a Slurm job.
        "plugins": [AtomicIO(), TorchElasticEnvironment() if is_torchrun else LightningEnvironment()],
    }
    return cli.build_trainer(**arguments)


def fit_agent(cli: RunCLI, trainer: Trainer, plan: RunPlan) -> None:
    """Fit the agent of ``cli``. Lightning starts this node's other ranks, unless torchrun has."""
    os.environ[RANK_ZERO_PID_VARIABLE] = str(os.getpid())
    if cli.hardware.devices > 1:
        os.environ[PLAN_VARIABLE] = json.dumps(plan)
    cli.seed_process()
    try:
        trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=plan.checkpoint_path)
    except SystemExit as error:
        raise RunError(
            f"The environment or a callback raised {error!r} at environment step {cli.datamodule.env_steps}."
        ) from error


def run_worker_rank() -> int:
    """Train as a rank that Lightning has started. Its parent reports the errors that all ranks share."""
    plan = RunPlan(*json.loads(os.environ[PLAN_VARIABLE]))
    try:
        cli = build_run(plan)
        fit_agent(cli, _build_worker_trainer(cli, plan), plan)
    except (UserError, FloatingPointError, ConnectionError):
        return 1
    return 0


def run_group_member(group: RankGroup) -> int:
    """Train as a rank above 0 that the user has launched, with the settings of rank 0."""
    if isinstance(plan := group.receive_plan(), int):
        return plan
    with group.report_readiness():
        cli = build_run(plan)
        cli.hardware.check_capacity(cli.replay_bytes)
        if plan.checkpoint_path and not Path(plan.checkpoint_path).exists():
            raise UserError(f"{plan.checkpoint_path} must be on a file system that every node can read.")
        trainer = _build_worker_trainer(cli, plan)
    with handle_stop_signals(cli.components.checkpoint.record_signal):
        fit_agent(cli, trainer, plan)
    return 0


def _build_worker_trainer(cli: RunCLI, plan: RunPlan) -> Trainer:
    return build_run_trainer(
        cli, plan, [cli.components.evaluation, Metrics(cli.components.logging.every)], None
    )


def _list_loggers(option: list[Logger] | bool | None, directory: Path) -> list[Logger]:
    """Return the user's loggers. True selects Lightning's default: TensorBoard if installed, else CSV."""
    if option is not True:
        return list(option or [])
    try:
        return [TensorBoardLogger(directory)]
    except ModuleNotFoundError:
        return [CSVLogger(directory)]
