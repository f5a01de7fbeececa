"""Logs the training metrics at a fixed interval of environment steps."""

from typing import Any

from lightning import LightningModule, Trainer

from callbacks.loggers import MetricsFile
from datamodules import StepContext, get_datamodule
from datamodules.runtime.profiling import time_phase
from modules.core.metric_logging import MetricAverager


class Metrics(MetricAverager):
    """Logs the mean of each metric since the previous row, and keeps a :class:`MetricsFile` consistent.

    It must follow :class:`Evaluation` in the list of callbacks.

    Args:
        every: The interval between rows, in environment steps.
    """

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        self.metrics_files = [logger for logger in trainer.loggers if isinstance(logger, MetricsFile)]
        for metrics_file in self.metrics_files:
            metrics_file.attach_datamodule(get_datamodule(trainer))
            metrics_file.save()

    def on_train_batch_end(
        self, trainer: Trainer, agent: Any, outputs: Any, step: StepContext, _: Any
    ) -> None:
        super().on_train_batch_end(trainer, agent, outputs, step, _)
        with time_phase("logging"):
            for metrics_file in self.metrics_files:  # an evaluation between two rows
                metrics_file.save()
