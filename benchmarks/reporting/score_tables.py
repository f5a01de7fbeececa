"""The tables of a comparison's final scores: by task, aggregated, and pairwise."""

from collections.abc import Iterator

import numpy as np

from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.cross_task import CrossTaskComparison
from benchmarks.reporting.notes import format_count, format_range
from benchmarks.reporting.published import REFERENCE_METHODS, format_credits, get_preset_name
from benchmarks.reporting.selection import find_pattern_index
from benchmarks.reporting.significance import SIGNIFICANCE_LEVEL
from benchmarks.reporting.statistics import METRICS, RESAMPLE_COUNT
from benchmarks.reporting.table import PUBLISHED_SUFFIX, Entry, Number, Table, mark_best

ScoreColumn = dict[str, Number]
"""One method's mean and standard deviation, by task."""


def make_score_tables(comparison: Comparison) -> Iterator[Table]:
    yield make_scores_table(comparison)
    if isinstance(comparison, CrossTaskComparison):
        yield make_normalization_table(comparison)
    if table := make_reproduction_table(comparison):
        yield table
    if comparison.aggregates:
        yield make_aggregates_table(comparison)
    if comparison.improvements:
        yield make_pairs_table(comparison)


def make_scores_table(comparison: Comparison) -> Table:
    """Return a row per task and a column per method, as in Tables 1 and 2 of Yu et al."""
    published = _get_published_columns(comparison)
    columns = [*published.values(), *(_get_own_column(comparison, method) for method in comparison.methods)]
    bold_scope = comparison.options.bold
    is_candidate = [bold_scope == "all" and method not in REFERENCE_METHODS for method in published]
    is_candidate += [bold_scope != "none"] * len(comparison.methods)

    def make_row(label: str, numbers: list[Number | None]) -> list[Entry]:
        marked = mark_best(
            [number if flag else None for number, flag in zip(numbers, is_candidate, strict=True)]
        )
        return [label, *(candidate or number for candidate, number in zip(marked, numbers, strict=True))]

    rows = [
        make_row(comparison.get_label(task), [column.get(task) for column in columns])
        for task in comparison.tasks
    ]
    if comparison.is_normalized:
        medians = [_compute_median(comparison, column, comparison.tasks) for column in columns]
        rows.append(make_row(f"Median {comparison.scale.label}", medians))
    seed_counts = [
        format_range(len(comparison.scores.get((method, task), ())) for task in comparison.tasks)
        for method in comparison.methods
    ]
    rows.append(["Seeds", *[None] * len(published), *seed_counts])

    caption = f"{comparison.title}: mean ± standard deviation of the return over seeds."
    if _has_bold_entries(rows):
        scope = " among the unpublished columns" if published and bold_scope == "own" else ""
        if bold_scope == "all" and (references := [name for name in published if name in REFERENCE_METHODS]):
            scope = f", excluding {' and '.join(references)}"
        caption += f" Bold marks the best value in a row{scope}; it does not imply significance."
    header = [
        "Task",
        *(method if method in REFERENCE_METHODS else method + PUBLISHED_SUFFIX for method in published),
        *map(comparison.get_label, comparison.methods),
    ]
    if published:
        caption += f" {format_credits(list(published), comparison.published)}"
    return Table(f"{comparison.name}-scores", caption, header, rows, [len(comparison.tasks)], len(published))


def make_reproduction_table(comparison: Comparison) -> Table | None:
    """Return a row per published column whose method was run, or None if there is no such column."""
    rows: list[list[Entry]] = []
    names = []
    for name, published_column in _get_published_columns(comparison).items():
        method = get_preset_name(name)
        own_column = _get_own_column(comparison, method)
        if tasks := [task for task in own_column if task in published_column]:
            medians = [_compute_median(comparison, each, tasks) for each in (own_column, published_column)]
            rows.append([comparison.get_label(method), name, Number(len(tasks), digits=0), *medians])
            names.append(name)
    if not rows:
        return None
    caption = (
        f"{comparison.title}: the median {comparison.scale.label} of each method and of its published "
        f"column, over the tasks that both have. {format_credits(names, comparison.published)}"
    )
    header = ["Method", "Published column", "Tasks", "Median", "Published median"]
    return Table(f"{comparison.name}-reproduction", caption, header, rows)


def make_normalization_table(comparison: CrossTaskComparison) -> Table:
    budgets = {record.task: record.steps for record in comparison.records}
    return Table(
        f"{comparison.name}-normalization",
        f"{comparison.title}: the budget and the normalization range of each task.",
        ["Task", "Steps", "Low", "High"],
        [
            [
                comparison.get_label(task),
                Number(steps, digits=0) if (steps := budgets[task]) else None,
                *map(Number, score_range),
            ]
            for task, score_range in comparison.score_ranges.items()
        ],
    )


def make_aggregates_table(comparison: Comparison) -> Table:
    scale, columns = comparison.scale, []
    for metric in comparison.metrics:
        column: list[Number | None] = [
            Number(*estimates[metric].scale_by(scale.factor), digits=scale.digits)
            for estimates in comparison.aggregates.values()
        ]
        is_bold_enabled = comparison.options.bold != "none"
        columns.append(mark_best(column, metric == "optimality_gap") if is_bold_enabled else column)
    labels = map(comparison.get_label, comparison.aggregates)
    rows: list[list[Entry]] = [list(row) for row in zip(labels, *columns, strict=True)]
    sentences = [
        f"{comparison.title}: aggregates of the {comparison.scale.label}, with 95% stratified bootstrap "
        f"intervals from {RESAMPLE_COUNT:,} resamples.",
        comparison.describe_normalization(),
        "Bold marks the best value in a column." * _has_bold_entries(rows),
    ]
    header = ["Method", *(METRICS[metric] for metric in comparison.metrics)]
    return Table(f"{comparison.name}-aggregates", " ".join(filter(None, sentences)), header, rows)


def make_pairs_table(comparison: Comparison) -> Table:
    return Table(
        f"{comparison.name}-pairs",
        f"{comparison.title}: the probability that a run of X beats a run of Y on a random task. p is from a "
        "permutation test stratified by task, with Holm's correction for the report's "
        f"{format_count([comparison.report_pair_count], 'pair')}. X is separated from Y if p is at most "
        f"{SIGNIFICANCE_LEVEL}.",
        ["X", "Y", "P(X > Y)", "p", "Separated"],
        [
            [
                *map(comparison.get_label, pair),
                Number(*probability, digits=2),
                Number(comparison.p_values[pair], digits=4),
                "yes" if comparison.is_significantly_better(pair) else "no",
            ]
            for pair, probability in comparison.improvements.items()
        ],
    )


def _get_published_columns(comparison: Comparison) -> dict[str, ScoreColumn]:
    """Return the columns that ``options.published`` selects, in its order."""
    columns: dict[str, ScoreColumn] = {}
    rows = comparison.published[["method", "task", "mean", "std", "digits"]].itertuples(index=False)
    for method, task, mean, std, digits in rows:
        columns.setdefault(method, {})[task] = Number(mean, std=None if np.isnan(std) else std, digits=digits)
    indices = {
        method: index
        for method in columns
        if (index := find_pattern_index(method, comparison.options.published)) is not None
    }
    return {method: columns[method] for method in sorted(indices, key=indices.__getitem__)}


def _get_own_column(comparison: Comparison, method: str) -> ScoreColumn:
    return {
        task: Number(scores.mean(), std=scores.std(ddof=1) if len(scores) > 1 else None)
        for task in comparison.tasks
        if (scores := comparison.scores.get((method, task))) is not None
    }


def _compute_median(comparison: Comparison, column: ScoreColumn, tasks: list[str]) -> Number | None:
    """Return the median of the normalized means on ``tasks``, or None if ``column`` lacks one of them."""
    if any(task not in column for task in tasks):
        return None
    means = [comparison.normalize_scores(task, np.array(column[task].value)) for task in tasks]
    return Number(comparison.scale.factor * float(np.median(means)), digits=comparison.scale.digits)


def _has_bold_entries(rows: list[list[Entry]]) -> bool:
    return any(isinstance(entry, Number) and entry.is_best for row in rows for entry in row)
