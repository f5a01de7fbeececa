"""The aggregate over MuJoCo tasks, which have no reference scores and are otherwise reported separately."""

from dataclasses import dataclass, field
from functools import cached_property

from benchmarks.reporting.comparison import Comparison, Pair
from benchmarks.reporting.options import ReportOptions


@dataclass
class CrossTaskComparison(Comparison):
    """The runs of several single-task comparisons, each task with its own budget and normalization range.

    It has no significance tests. The single-task comparisons already test the same runs, so this one changes
    neither their p-values nor the number of pairs in the correction.

    Attributes:
        score_ranges: The returns that normalize to 0 and 1, by task.
        omitted_tasks: The MuJoCo tasks of the report that have no normalization range.
    """

    score_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    omitted_tasks: list[str] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"MuJoCo, aggregate of {len(self.tasks)} tasks"

    @cached_property
    def benchmark_tasks(self) -> list[str]:
        return self.tasks

    @cached_property
    def tasks(self) -> list[str]:
        return list(self.score_ranges)

    @cached_property
    def pairs(self) -> list[Pair]:
        return []

    def get_score_range(self, task: str) -> tuple[float, float] | None:
        return self.score_ranges[task]

    def describe_normalization(self) -> str:
        text = "Normalized score = (return − low) / (high − low)."
        fixed_tasks = [task for task in self.tasks if task in self.options.score_ranges]
        if fixed_tasks:
            text += f" Low and high are user-supplied for {', '.join(map(self.get_label, fixed_tasks))}."
        if len(fixed_tasks) < len(self.tasks):
            text += (
                f" For each {'other ' * bool(fixed_tasks)}task, low is the lowest evaluation return and high "
                "is the highest final score of the runs in this report, so the values are not comparable "
                "between reports. The intervals treat low and high as constants."
            )
        return text


def build_cross_task_comparison(
    comparisons: list[Comparison], options: ReportOptions
) -> CrossTaskComparison | None:
    """Return the aggregate of the MuJoCo ``comparisons``, or None if there is none.

    It requires two tasks with a normalization range, and a method with a score on all such tasks.
    A task with several budgets contributes the one with the most methods, and among those the largest.
    """
    by_task = {
        comparison.subject: comparison
        for comparison in sorted(comparisons, key=lambda item: (len(item.complete_scores), item.steps or 0))
        if comparison.records[0].family == "mujoco"
    }
    score_ranges = {
        task: score_range
        for task in sorted(by_task)
        if by_task[task].scores
        and (score_range := options.score_ranges.get(task) or _compute_score_range(by_task[task]))
    }
    if len(score_ranges) < 2:
        return None
    records = [record for task in score_ranges for record in by_task[task].records]
    aggregate = CrossTaskComparison("mujoco", None, records, options, score_ranges=score_ranges)
    aggregate.omitted_tasks = sorted(by_task.keys() - score_ranges.keys())
    return aggregate if aggregate.complete_scores else None


def _compute_score_range(comparison: Comparison) -> tuple[float, float] | None:
    """Return the lowest evaluation return and the highest final score, pooled over methods.

    Return None if they are equal, or if there is one method, which would only be normalized against itself.
    """
    runs = [record for record in comparison.records if record.score is not None]
    final_scores = [float(score) for scores in comparison.scores.values() for score in scores]
    low = min([*final_scores, *(score for run in runs for score in run.scores.values())])
    high = max(final_scores)
    return (low, high) if low < high and len(comparison.complete_scores) > 1 else None
