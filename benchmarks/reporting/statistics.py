"""The statistics of Agarwal et al. (arXiv 2108.13264). Scores are one array of runs per task."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLE_COUNT = 2000
MAX_RESAMPLED_RUNS = 50
"""A task with more runs uses the normal limit of its bootstrap distribution, which costs O(runs)."""

METRICS = {"median": "Median", "iqm": "IQM", "mean": "Mean", "optimality_gap": "Optimality gap"}

Scores = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A value and its 95% interval. There is no interval if some task has a single run."""

    value: float
    low: float | None = None
    high: float | None = None

    def scale_by(self, factor: float) -> "Estimate":
        if self.low is None or self.high is None:
            return Estimate(factor * self.value)
        return Estimate(factor * self.value, factor * self.low, factor * self.high)


def compute_aggregates(scores: Scores) -> dict[str, Estimate]:
    """Return the median and mean of the task means, and the IQM and optimality gap of all runs."""
    values = _compute_metrics(*scores)
    intervals: Sequence[Sequence[float]] = [()] * len(METRICS)
    if _has_intervals(scores):
        if max(map(len, scores)) > MAX_RESAMPLED_RUNS:
            resampled = _resample_linearized_metrics(scores)
        else:
            # Passing each task as a separate sample stratifies the bootstrap.
            resampled = stats.bootstrap(
                tuple(scores),
                _compute_metrics,
                n_resamples=RESAMPLE_COUNT,
                batch=200,
                method="percentile",
                rng=np.random.default_rng(0),
            ).bootstrap_distribution
        intervals = _compute_interval(resampled.T).T.tolist()
    return {
        name: Estimate(value, *interval)
        for name, value, interval in zip(METRICS, values.tolist(), intervals, strict=True)
    }


def compute_iqm_curve(curves: Scores) -> np.ndarray:
    """Return the IQM over all runs at each point: rows value, low and high.

    ``curves`` has one array [runs, points] per task. Whole runs are resampled within each task. The interval
    is NaN if some task has a single run.
    """
    pooled = np.concatenate(curves)
    result = np.full((3, pooled.shape[1]), np.nan)
    result[0] = stats.trim_mean(pooled, 0.25)
    if _has_intervals(curves):
        counts = np.hstack([len(runs) * _sample_weights(len(runs), seed) for seed, runs in enumerate(curves)])
        trim_count = len(pooled) // 4
        for index, values in enumerate(pooled.T):
            # Weight each run by the number of its copies that rank in the middle half of the resample.
            order = np.argsort(values)
            ranks = counts[:, order].cumsum(axis=1).clip(trim_count, len(pooled) - trim_count)
            weights = np.diff(ranks, axis=1, prepend=trim_count) / (len(pooled) - 2 * trim_count)
            result[1:, index] = _compute_interval(weights @ values[order])
    return result


def compute_profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """Return the fraction of runs above each threshold, averaged over tasks: rows value, low and high."""
    value, resampled = np.zeros(len(thresholds)), np.zeros((RESAMPLE_COUNT, len(thresholds)))
    for task_index, runs in enumerate(scores):
        is_above = (runs[:, None] > thresholds).astype(float)
        value += is_above.mean(axis=0)
        resampled += _resample_means(is_above, task_index)
    return np.vstack([value, _compute_interval(resampled)]).clip(0, len(scores)) / len(scores)


def compute_probability_of_improvement(first: Scores, second: Scores) -> Estimate:
    """Return the probability that a run of ``first`` beats one of ``second`` on a task. Ties count half."""
    value, resampled = 0.0, np.zeros(RESAMPLE_COUNT)
    for task_index, (x, y) in enumerate(zip(first, second, strict=True)):
        x_seed, y_seed = 2 * task_index, 2 * task_index + 1
        x_win_rates = _compute_win_rates(x, y)
        value += x_win_rates.mean()
        if max(len(x), len(y)) > MAX_RESAMPLED_RUNS:  # the Hájek projection of the U-statistic
            resampled += _resample_means(x_win_rates, x_seed) - x_win_rates.mean()
            resampled += 1 - _resample_means(_compute_win_rates(y, x), y_seed)
        else:
            wins = (np.sign(x[:, None] - y) + 1) / 2
            resampled += np.vecdot(_sample_weights(len(x), x_seed) @ wins, _sample_weights(len(y), y_seed))
    interval = _compute_interval(resampled / len(first)).clip(0, 1).tolist()
    return Estimate(float(value / len(first)), *(interval if _has_intervals([*first, *second]) else []))


def _has_intervals(scores: Scores) -> bool:
    return min(map(len, scores)) > 1


def _compute_interval(resampled: np.ndarray) -> np.ndarray:
    return np.percentile(resampled, [2.5, 97.5], axis=0)


def _compute_metrics(*tasks: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return ``METRICS`` stacked along the first axis. SciPy passes ``axis``, which is always the last."""
    means, runs = np.stack([task.mean(-1) for task in tasks]), np.concatenate(tasks, axis=-1)
    iqm, gap = stats.trim_mean(runs, 0.25, axis=-1), 1 - np.minimum(runs, 1).mean(-1)
    return np.stack([np.median(means, axis=0), iqm, means.mean(0), gap])


def _resample_linearized_metrics(scores: Scores) -> np.ndarray:
    """Return [metric, resample] from resampled task means. The IQM varies as twice the winsorized mean."""
    pooled = np.concatenate(scores)
    quartiles, run_counts = np.percentile(pooled, [25, 75]), [len(runs) for runs in scores]
    means, winsorized_means, capped_means = np.transpose(
        [
            _resample_means(np.column_stack([runs, runs.clip(*quartiles), np.minimum(runs, 1)]), task_index)
            for task_index, runs in enumerate(scores)
        ]
    )
    iqm_errors = 2 * (np.average(winsorized_means, 1, run_counts) - pooled.clip(*quartiles).mean())
    iqm, gap = stats.trim_mean(pooled, 0.25) + iqm_errors, 1 - np.average(capped_means, 1, run_counts)
    return np.stack([np.median(means, axis=1), iqm, means.mean(1), gap])


def _compute_win_rates(runs: np.ndarray, opponents: np.ndarray) -> np.ndarray:
    """Return the fraction of ``opponents`` below each of ``runs``. Ties count half."""
    opponents = np.sort(opponents)
    return (opponents.searchsorted(runs, "left") + opponents.searchsorted(runs, "right")) / (
        2 * len(opponents)
    )


def _resample_means(values: np.ndarray, seed: int) -> np.ndarray:
    """Return [resamples, ...] bootstrap means of ``values`` [runs, ...], valid for each column separately."""
    if len(values) <= MAX_RESAMPLED_RUNS:
        return _sample_weights(len(values), seed) @ values
    noise = np.random.default_rng(seed).standard_normal(RESAMPLE_COUNT)
    return values.mean(axis=0) + np.multiply.outer(noise, values.std(axis=0) / np.sqrt(len(values)))


@lru_cache(maxsize=64)
def _sample_weights(run_count: int, seed: int) -> np.ndarray:
    """Return each run's fraction of each bootstrap resample: [RESAMPLE_COUNT, run_count]."""
    indices = np.random.default_rng(seed).integers(run_count, size=(RESAMPLE_COUNT, run_count))
    flat_indices = (indices + run_count * np.arange(RESAMPLE_COUNT)[:, None]).ravel()
    return np.bincount(flat_indices, minlength=indices.size).reshape(indices.shape) / run_count
