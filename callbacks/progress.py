"""Progress reporting: environment steps, the latest score and the remaining time."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, Self

import rich.progress
from lightning import Callback, LightningModule, Trainer

from callbacks.evaluation import Evaluation
from datamodules import ReplayDataModule, StepContext, get_datamodule
from datamodules.runtime.profiling import time_phase
from modules.core.loop_adapter import get_callbacks

REPORT_INTERVAL_SECONDS = 1
PRINT_INTERVAL_SECONDS = 30


class RunStatus(NamedTuple):
    env_steps: int
    budget: int
    score: float | None
    train_return: float | None
    remaining_seconds: float | None
    phase: str | None = None

    def __str__(self) -> str:
        fields = [f"{self.env_steps:,}/{self.budget:,} steps"]
        if self.phase is not None:
            fields.append(self.phase)
        if self.score is not None:
            fields.append(f"score {self.score:.1f}")
        if self.train_return is not None:
            fields.append(f"last episode {self.train_return:.1f}")
        if self.remaining_seconds is not None:
            fields.append(f"{timedelta(seconds=round(self.remaining_seconds))} left")
        return "  ".join(fields)


class ProgressDisplay:
    """One progress bar per run on a terminal. Otherwise one line per run every ``PRINT_INTERVAL_SECONDS``."""

    def __init__(self) -> None:
        self.progress_bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(None),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            transient=True,
            refresh_per_second=2,
        )
        self.is_interactive = self.progress_bars.console.is_interactive
        self.task_ids: dict[str, rich.progress.TaskID] = {}
        self.next_print_times: dict[str, float] = {}

    def __enter__(self) -> Self:
        if self.is_interactive:
            self.progress_bars.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self.is_interactive:
            self.progress_bars.stop()

    def show_status(self, name: str, status: RunStatus) -> None:
        if name not in self.task_ids:
            self.task_ids[name] = self.progress_bars.add_task(name, status=status)
        self.progress_bars.update(
            self.task_ids[name], completed=status.env_steps, total=status.budget, status=status
        )
        if not self.is_interactive and time.monotonic() >= self.next_print_times.get(name, 0):
            self.next_print_times[name] = time.monotonic() + PRINT_INTERVAL_SECONDS
            print(f"{name}  {status}", flush=True)

    def remove_run(self, name: str) -> None:
        if name in self.task_ids:
            self.progress_bars.remove_task(self.task_ids.pop(name))


class Progress(Callback):
    """Displays the status of the run every second. Use it with ``Trainer(enable_progress_bar=False)``.

    Args:
        name: The label of the run.
        on_status: Called with each status.
    """

    def __init__(self, name: str = "", on_status: Callable[[RunStatus], None] = lambda status: None) -> None:
        self.name, self.on_status = name, on_status
        self.display = ProgressDisplay()
        self.train_return: float | None = None
        self.first_update: tuple[float, int] | None = None
        self.phase_seconds: dict[str, float] = defaultdict(float)
        self.phase_iteration_counts = Counter[str]()

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        self.next_report_time = math.inf
        if trainer.is_global_zero:
            self.display.__enter__()
            self._report_status(trainer)

    def on_train_batch_start(self, *_: Any) -> None:
        self.batch_start_time = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, agent: LightningModule, outputs: Any, step: StepContext, _: Any
    ) -> None:
        if step.episode_return is not None:
            self.train_return = step.episode_return
        # Throughput is measured from the first update, which excludes the warm-up and compilation.
        if step.phase and self.first_update:
            self.phase_seconds[step.phase.name] += time.monotonic() - self.batch_start_time
            self.phase_iteration_counts[step.phase.name] += 1
        if outputs and self.first_update is None:
            self.first_update = (time.monotonic(), get_datamodule(trainer).env_steps)
        if time.monotonic() >= self.next_report_time:
            self._report_status(trainer)

    def on_train_end(self, *_: Any) -> None:
        self.display.__exit__()

    def on_exception(self, *_: Any) -> None:
        self.display.__exit__()

    @time_phase("logging")
    def _report_status(self, trainer: Trainer) -> None:
        datamodule = get_datamodule(trainer)
        score = next((evaluation.score for evaluation in get_callbacks(trainer, Evaluation)), None)
        iteration = datamodule.pending_iteration
        status = RunStatus(
            datamodule.env_steps,
            datamodule.steps,
            score,
            self.train_return,
            self._estimate_remaining_seconds(datamodule),
            f"{iteration.name} {iteration.index:,}/{iteration.iteration_count:,}" if iteration else None,
        )
        self.display.show_status(self.name, status)
        self.on_status(status)
        self.next_report_time = time.monotonic() + REPORT_INTERVAL_SECONDS

    def _estimate_remaining_seconds(self, datamodule: ReplayDataModule) -> float | None:
        """Return the time of the remaining steps and phases, or None until each kind has been timed."""
        if not self.first_update or datamodule.env_steps == self.first_update[1]:
            return None
        remaining_counts = datamodule.phase_schedule.count_iterations(datamodule.phase_position)
        if not remaining_counts.keys() <= self.phase_seconds.keys():
            return None
        first_update_time, first_update_step = self.first_update
        step_seconds = time.monotonic() - first_update_time - sum(self.phase_seconds.values())
        step_ratio = (datamodule.steps - datamodule.env_steps) / (datamodule.env_steps - first_update_step)
        return step_seconds * step_ratio + sum(
            count * self.phase_seconds[name] / self.phase_iteration_counts[name]
            for name, count in remaining_counts.items()
        )
