"""Aggregates the returns of a trial's tasks and seeds into one score."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from benchmarks.tuning.trial import RunKey, Trial


def average_over_seeds(returns: dict[RunKey, float]) -> dict[str, float]:
    """Return the mean of ``returns`` on each task."""
    returns_by_task = defaultdict(list)
    for (task, _), value in returns.items():
        returns_by_task[task].append(value)
    return {task: fmean(values) for task, values in returns_by_task.items()}


class Scorer:
    """Computes the mean return of one task, or the mean z-score of several.

    A task's z-score uses the mean and the standard deviation of the finished trials' final returns, so
    rescaling or shifting its rewards changes no score.

    Args:
        trials: All trials of a search.
    """

    def __init__(self, trials: list[Trial]) -> None:
        self.finished_trials = [trial for trial in trials if trial.state == "finished"]
        rows = [average_over_seeds(trial.get_final_returns()) for trial in self.finished_trials]
        columns = {task: np.array([row[task] for row in rows]) for task in (rows[0] if rows else ())}
        self.is_standardized = len(columns) > 1
        # A task on which all finished trials are tied has no scale, and contributes 0.
        self.moments = {
            task: (float(column.mean()), float(column.std()) if np.ptp(column) else np.inf)
            for task, column in columns.items()
        }

    def compute_score(self, returns: dict[RunKey, float]) -> float:
        """Aggregate ``returns``, which has at least one run of every task."""
        task_means = average_over_seeds(returns)
        if not self.is_standardized:
            return fmean(task_means.values())
        return fmean((task_means[task] - mean) / scale for task, (mean, scale) in self.moments.items())

    def compute_final_score(self, trial: Trial) -> float:
        """Return the score of the finished ``trial``."""
        return self.compute_score(trial.get_final_returns())

    def compute_step_score(self, trial: Trial, run_keys: list[RunKey], step: int) -> float | None:
        """Return the score of the runs ``run_keys`` of ``trial`` at ``step``, if all were evaluated there."""
        if not all(step in trial.curves.get(key, ()) for key in run_keys):
            return None
        return self.compute_score({key: trial.curves[key][step] for key in run_keys})
