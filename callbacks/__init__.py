"""Lightning callbacks and loggers: the λ_cyc warm-up, evaluation, metrics, progress and checkpoints."""

from callbacks.checkpoints import AtomicIO, Checkpoints
from callbacks.evaluation import Evaluation
from callbacks.loggers import MetricsFile
from callbacks.metrics import Metrics
from callbacks.progress import Progress
from callbacks.timesheet import Timesheet
from callbacks.warmup import CycleWarmup

__all__ = [
    "AtomicIO",
    "Checkpoints",
    "CycleWarmup",
    "Evaluation",
    "Metrics",
    "MetricsFile",
    "Progress",
    "Timesheet",
]
