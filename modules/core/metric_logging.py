"""The callback that averages an agent's training metrics. An agent adds it to a Trainer that has none."""

import time
from collections import defaultdict
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor
from torchmetrics import MeanMetric

from datamodules import StepContext, get_datamodule
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.core.trainer_state import is_last_step, publish_metrics


class MetricAverager(Callback):
    """Publishes the mean of each metric since the previous row, by environment step.

    Args:
        every: The interval between rows, in environment steps.
    """

    def __init__(self, every: int = 1000) -> None:
        validate_range(1, every=every)
        self.every = every
        # The values reach the host together with the action. They are buffered until the row is due, since a
        # torchmetrics update is slow relative to a small agent's step.
        self.pending_values: dict[str, list[float]] = defaultdict(list)
        self.start_time = time.monotonic()

    @property
    def wall_seconds(self) -> float:
        """The wall-clock time of the run, including the time before the loaded checkpoint."""
        return time.monotonic() - self.start_time

    @time_phase("logging")
    def on_train_batch_end(
        self, trainer: Trainer, agent: Any, outputs: Any, step: StepContext, _: Any
    ) -> None:
        episode_values = {"train/return": step.episode_return, "train/success": step.episode_success}
        for name, value in (outputs | episode_values).items():
            if value is not None:
                self.pending_values[name].append(float(value))

        datamodule = get_datamodule(trainer)
        if is_last_step(trainer) or datamodule.is_interval_boundary(self.every):
            row = {"updates": agent.updates, "wall_seconds": round(self.wall_seconds, 3)}
            row |= {name: _compute_mean(self.pending_values.pop(name)) for name in list(self.pending_values)}
            if datamodule.physics_error_count:
                row["train/physics_errors"] = datamodule.physics_error_count
            publish_metrics(trainer, row)
            for logger in trainer.loggers:
                logger.save()

    def state_dict(self) -> dict[str, Any]:
        return {"values": dict(self.pending_values), "wall_seconds": self.wall_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.start_time -= state_dict["wall_seconds"]
        self.pending_values |= state_dict["values"]


def _compute_mean(values: list[float]) -> float:
    mean = MeanMetric(nan_strategy="disable", sync_on_compute=False)
    mean.update(Tensor(values))
    return mean.compute().item()
