"""A permutation test, stratified by task, of whether one method's runs outrank another's."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import combinations

import numpy as np
from scipy import stats

from benchmarks.reporting.statistics import Scores

SIGNIFICANCE_LEVEL = 0.05
MIN_PERMUTATIONS, MAX_PERMUTATIONS = 5000, 100_000
PERMUTATIONS_PER_PAIR = 200
"""Resolves p-values below ``SIGNIFICANCE_LEVEL / pair_count``, the strictest threshold of Holm's method."""

MAX_UNBINNED_RUNS, RANK_BIN_COUNT = 64, 8


def compute_p_value(first: Scores, second: Scores, pair_count: int = 1) -> float:
    """Return the two-sided p-value for equal score distributions, or 1 if ``second`` outranks ``first``.

    The statistic is P(first > second) − 1/2, summed over tasks, and method labels are permuted within each
    task. All permutations are enumerated if there are few. Otherwise they are sampled, and the result is the
    99% upper confidence bound of the p-value, so that sampling error does not raise the error rate.

    Args:
        first: One array of scores per task.
        second: The same for the other method.
        pair_count: The number of tests that will be corrected together. It sets the permutation count.
    """
    observed, strata = 0.0, []
    for first_runs, second_runs in zip(first, second, strict=True):
        levels, run_count = _assign_rank_levels(np.concatenate([first_runs, second_runs])), len(first_runs)
        level_counts = tuple(np.bincount(levels).tolist())
        observed += _compute_contributions(level_counts, run_count)[levels[:run_count]].sum()
        strata.append((level_counts, run_count))
    if observed <= 0:
        return 1.0

    threshold = observed - 1e-9  # equal statistics may differ by rounding
    sample_count = min(max(MIN_PERMUTATIONS, PERMUTATIONS_PER_PAIR * pair_count), MAX_PERMUTATIONS)
    if _compute_log_permutation_count(first, second) <= math.log(sample_count):
        null = reduce(np.add.outer, [_enumerate_null(*stratum) for stratum in strata])
        return float(np.mean(np.abs(null) >= threshold))
    null = np.sum([_sample_null(*stratum, sample_count, seed) for seed, stratum in enumerate(strata)], axis=0)
    extreme_count = int(np.count_nonzero(np.abs(null) >= threshold))
    if extreme_count == sample_count:
        return 1.0
    return float(stats.beta.ppf(0.99, extreme_count + 1, sample_count - extreme_count))


def compute_min_p_value(first: Scores, second: Scores) -> float:
    """Return the p-value if every run of ``first`` beat every run of ``second``: the minimum possible."""
    return 2 * math.exp(-_compute_log_permutation_count(first, second))  # the reversed ranking counts too


def adjust_p_values(p_values: Sequence[float], pair_count: int) -> list[float]:
    """Apply Holm's correction for ``pair_count`` tests. Tests missing from ``p_values`` count as p = 1."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(
        np.asarray(p_values)[order] * (pair_count - np.arange(len(order)))
    )
    return np.minimum(adjusted, 1).tolist()


def _compute_log_permutation_count(first: Scores, second: Scores) -> float:
    return sum(
        math.lgamma(len(x) + len(y) + 1) - math.lgamma(len(x) + 1) - math.lgamma(len(y) + 1)
        for x, y in zip(first, second, strict=True)
    )


def _assign_rank_levels(pooled: np.ndarray) -> np.ndarray:
    """Return each run's dense rank. Above ``MAX_UNBINNED_RUNS``, return its quantile bin instead.

    Binning bounds the cost of a permutation. It ignores the method labels, so the test stays valid.
    """
    _, levels, counts = np.unique(pooled, return_inverse=True, return_counts=True)
    if len(pooled) <= MAX_UNBINNED_RUNS or len(counts) <= RANK_BIN_COUNT:
        return levels
    bins = (counts.cumsum() - counts / 2) * RANK_BIN_COUNT // len(pooled)
    return np.unique(bins, return_inverse=True)[1][levels]


def _compute_contributions(level_counts: tuple[int, ...], run_count: int) -> np.ndarray:
    """Return what one of the first method's ``run_count`` runs adds to the statistic, for each rank level."""
    counts, total = np.array(level_counts), sum(level_counts)
    return (counts.cumsum() - counts / 2 - total / 2) / (run_count * (total - run_count))


def _enumerate_null(level_counts: tuple[int, ...], run_count: int) -> np.ndarray:
    """Return one task's statistic for every assignment of ``run_count`` runs to the first method."""
    contributions = np.repeat(_compute_contributions(level_counts, run_count), level_counts)
    if (other_count := len(contributions) - run_count) < run_count:  # the contributions sum to zero
        contributions, run_count = -contributions, other_count
    return np.array(list(combinations(contributions.tolist(), run_count))).sum(axis=1)


@lru_cache(maxsize=256)
def _sample_null(level_counts: tuple[int, ...], run_count: int, sample_count: int, seed: int) -> np.ndarray:
    """Return one task's statistic for ``sample_count`` random assignments. Most pairs share the arguments."""
    drawn_counts = np.random.default_rng(seed).multivariate_hypergeometric(
        level_counts,
        run_count,
        sample_count,
        method="count" if sum(level_counts) <= MAX_UNBINNED_RUNS else "marginals",
    )
    return (drawn_counts * _compute_contributions(level_counts, run_count)).sum(axis=1)
