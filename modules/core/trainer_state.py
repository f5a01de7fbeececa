"""Reads and advances the state of a Trainer whose one epoch is a whole run."""

from collections.abc import Mapping

import torch
from lightning import Trainer

from datamodules import get_datamodule


def advance_global_step(trainer: Trainer, step_count: int = 1) -> None:
    """Add ``step_count`` to ``trainer.global_step``, which would otherwise count each optimizer's steps."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    for tracker in progress.total, progress.current:
        tracker.ready += step_count
        tracker.completed += step_count


def has_reached_max_steps(trainer: Trainer) -> bool:
    return 0 < trainer.max_steps <= trainer.global_step


def is_last_step(trainer: Trainer) -> bool:
    """Return whether the latest agent step reached the budget or the Trainer's ``max_steps``."""
    return get_datamodule(trainer).is_finished or has_reached_max_steps(trainer)


def is_stopping_early(trainer: Trainer) -> bool:
    """Return whether the fit ends after the latest agent step, although its budget is not spent."""
    is_stop_allowed = trainer.global_step >= (trainer.min_steps or 0)
    is_ending = is_last_step(trainer) or (trainer.should_stop and is_stop_allowed)
    return is_ending and not get_datamodule(trainer).is_finished


def publish_metrics(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    """Write ``metrics`` to ``trainer.callback_metrics``, and to the loggers at the current environment step.

    This replaces ``self.log``, which costs about 0.45 ms per key and logs by batch index.
    """
    tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in metrics.items()}
    trainer.callback_metrics.update(tensors)
    trainer.logged_metrics.update(tensors)
    trainer.progress_bar_metrics.update({name: metrics[name] for name in metrics if name.endswith("/return")})
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), get_datamodule(trainer).env_steps)
