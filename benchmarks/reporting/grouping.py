"""Groups records into comparisons, and tests the pairs of methods across all of them."""

import math
from dataclasses import replace
from functools import cache

from benchmarks.reporting import significance
from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.cross_task import build_cross_task_comparison
from benchmarks.reporting.dmc_states import DMCStateComparison
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.pooling import deduplicate_seeds, disambiguate_names
from benchmarks.reporting.published import get_normalization_range
from benchmarks.reporting.records import Record, group_records
from benchmarks.reporting.selection import is_method_selected, validate_options
from benchmarks.reporting.state_task_names import DMC_STATES, is_dmc_state_task
from benchmarks.reporting.task_names import suggest_task_name
from datamodules.envs.registry import find_benchmark_task
from datamodules.runtime.errors import UserError

MAX_SECTIONS = 200
"""The maximum number of comparisons that score files may add to a report."""


def build_comparisons(records: list[Record], options: ReportOptions | None = None) -> list[Comparison]:
    """Group the ``records`` that ``options`` selects by benchmark and budget, and test the pairs of methods.

    The aggregate over MuJoCo tasks, if there is one, comes last.
    """
    options = options or ReportOptions()
    _fill_missing_budgets(records)
    # No schedule depends on the budget, so a 500k run at step 100k equals a finished 100k run.
    records = records + [
        replace(
            record,
            steps=100_000,
            score=record.scores.get(100_000),
            status="finished" if 100_000 in record.scores else record.status,
        )
        for record in records
        if record.line_number is None
        and record.family == "dmc"
        and record.steps == 500_000
        and (100_000 in record.scores or record.score is None)
    ]
    groups = group_by_section(records)
    if sum(any(record.line_number for record in group) for group in groups.values()) > MAX_SECTIONS:
        raise UserError(
            f"The score files exceed the maximum of {MAX_SECTIONS} sections, one per benchmark or task and "
            "budget. Keep only the final score of each run."
        )
    validate_options(options, [record for group in groups.values() for record in group])
    comparisons = []
    for (subject, steps), group in groups.items():
        methods = {record.method for record in group}
        excluded = sorted(method for method in methods if not is_method_selected(method, options))
        if selected := deduplicate_seeds([record for record in group if record.method not in excluded]):
            comparison_class = DMCStateComparison if subject == DMC_STATES else Comparison
            comparisons.append(comparison_class(subject, steps, selected, options, excluded))
    _assign_p_values(comparisons)
    _assign_task_suggestions(comparisons)
    aggregate = build_cross_task_comparison(comparisons, options)
    return [*comparisons, aggregate] if aggregate else comparisons


def group_by_section(records: list[Record]) -> dict[tuple[str, int | None], list[Record]]:
    """Group ``records`` by subject and budget, in sorted order, and disambiguate each group's methods."""
    groups = group_records(records, lambda record: (_get_subject(record.task), record.steps))
    return {
        key: disambiguate_names(groups[key]) for key in sorted(groups, key=lambda key: (key[0], key[1] or 0))
    }


@cache
def _get_subject(task: str) -> str:
    """Return the benchmark on whose scale ``task`` is normalized, or else ``task``."""
    if is_dmc_state_task(task):
        return DMC_STATES
    match = find_benchmark_task(task)
    return match[0].family if match and get_normalization_range(match[0].family, task) else task


def _assign_p_values(comparisons: list[Comparison]) -> None:
    """Correct all pairs of the report together. Untested pairs count, since the scores select the others."""
    pair_count = sum(math.comb(len(comparison.complete_scores), 2) for comparison in comparisons)
    tests = [(comparison, pair) for comparison in comparisons for pair in comparison.pairs]
    p_values = [
        significance.compute_p_value(*comparison.get_pair_scores(pair), pair_count)
        for comparison, pair in tests
    ]
    for (comparison, pair), p_value in zip(
        tests, significance.adjust_p_values(p_values, pair_count), strict=True
    ):
        comparison.p_values[pair], comparison.report_pair_count = p_value, pair_count


def _assign_task_suggestions(comparisons: list[Comparison]) -> None:
    """Show each suggestion in the unknown task's comparison and in the one that it is missing from."""
    for source in comparisons:
        record = source.records[0]
        if record.line_number and not record.family and (suggestion := suggest_task_name(record.task)):
            for comparison in comparisons:
                if comparison.subject in (record.task, *suggestion):
                    comparison.suggested_tasks[record.task] = suggestion[1]


def _fill_missing_budgets(records: list[Record]) -> None:
    """Set missing ``steps`` in place: 100k on Atari, else the budget of the same benchmark or task."""
    groups = group_records(
        records, lambda record: "dmc" if _get_subject(record.task) == "dmc" else record.task
    )
    for subject, group in groups.items():
        is_atari, budgets = group[0].family == "atari", {record.steps for record in group if record.steps}
        default_budget = 100_000 if is_atari else min(budgets, default=None)
        for record in group:
            if not (record.steps or is_atari) and len(budgets) > 1:
                raise UserError(
                    f"{record.source} has no steps column, and needs one: "
                    f"other scores on {subject} have budgets of {sorted(budgets)}."
                )
            record.steps = record.steps or default_budget
