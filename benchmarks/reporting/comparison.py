"""A comparison: the records that share a benchmark and a budget, and their statistics."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.config.presets import list_benchmark_tasks
from benchmarks.reporting import significance, statistics
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.protocol_checks import find_protocol_deviations
from benchmarks.reporting.published import get_normalization_range, load_published_scores
from benchmarks.reporting.records import Record, group_records
from benchmarks.reporting.selection import get_display_name, sort_names
from benchmarks.reporting.statistics import Estimate

TITLES = {"atari": "Atari", "dmc": "DeepMind Control"}

MAX_METHODS_FOR_ALL_PAIRS = 20

Pair = tuple[str, str]


class DisplayScale(NamedTuple):
    """How tables and figures show a comparison's aggregates: multiplied by ``factor``, to ``digits``."""

    label: str
    factor: float = 1
    digits: int = 1

    @property
    def axis_label(self) -> str:
        return self.label[0].upper() + self.label[1:]


RAW_SCALE = DisplayScale("return")
DISPLAY_SCALES = {
    ("atari", "fraction"): DisplayScale("human-normalized score", digits=3),
    ("atari", "paper"): DisplayScale("human-normalized score (%)", 100),
    ("dmc", "fraction"): DisplayScale("return / 1,000", digits=3),
    ("dmc", "paper"): DisplayScale("return", 1000),
    ("mujoco", "fraction"): DisplayScale("normalized score", digits=3),
    ("mujoco", "paper"): DisplayScale("normalized score (%)", 100),
}


@dataclass
class Comparison:
    """The runs on one benchmark, or on one task that has no common scale, with one budget.

    Attributes:
        subject: ``atari``, ``dmc``, or that task.
        excluded_methods: The methods that ``options`` removed from ``records``.
        p_values: For each of ``pairs``, corrected for ``report_pair_count`` tests.
        report_pair_count: The number of method pairs in all comparisons of the report.
        suggested_tasks: For unknown tasks related to this comparison, the benchmark task with a similar name.
    """

    subject: str
    steps: int | None
    records: list[Record]
    options: ReportOptions = field(default_factory=ReportOptions)
    excluded_methods: list[str] = field(default_factory=list)
    p_values: dict[Pair, float] = field(default_factory=dict)
    report_pair_count: int = 0
    suggested_tasks: dict[str, str] = field(default_factory=dict)

    @property
    def is_normalized(self) -> bool:
        return self.get_score_range(self.records[0].task) is not None

    @property
    def scale(self) -> DisplayScale:
        return DISPLAY_SCALES[self.subject, self.options.scale] if self.is_normalized else RAW_SCALE

    @property
    def metrics(self) -> list[str]:
        """The keys of the aggregates that tables and figures show."""
        return list(statistics.METRICS) if self.is_normalized else ["iqm", "mean"]

    @property
    def name(self) -> str:
        """The prefix of the file names, such as ``atari100k`` or ``hopper-25k``."""
        budget = "" if not self.steps else str(self.steps) if self.steps % 1000 else f"{self.steps // 1000}k"
        return self.subject + ("-" if budget and not self.is_normalized else "") + budget

    @property
    def title(self) -> str:
        budget = f"{self.steps:,} steps" if self.steps else "budget not stated"
        if not self.is_normalized:
            return f"{self.get_label(self.subject)}, {budget}"
        coverage = f", {self.coverage}" if self.missing_tasks or self.extra_tasks else ""
        return f"{TITLES[self.subject]}, {budget}{coverage}"

    @property
    def coverage(self) -> str:
        """The task coverage, such as ``24 of 26 games`` or ``6 of 6 tasks and 1 more``."""
        task_count, noun = len(self.benchmark_tasks), "games" if self.subject == "atari" else "tasks"
        extra = f" and {len(self.extra_tasks)} more" if self.extra_tasks else ""
        return f"{task_count - len(self.missing_tasks)} of {task_count} {noun}{extra}"

    @cached_property
    def benchmark_tasks(self) -> list[str]:
        """All tasks of the benchmark. Empty for a task that is reported raw."""
        return list_benchmark_tasks()[self.subject] if self.is_normalized else []

    @property
    def missing_tasks(self) -> list[str]:
        return [task for task in self.benchmark_tasks if task not in self.tasks]

    @property
    def extra_tasks(self) -> list[str]:
        return [task for task in self.tasks if self.is_normalized and task not in self.benchmark_tasks]

    @cached_property
    def methods(self) -> list[str]:
        return sort_names({record.method for record in self.records}, self.options.methods)

    @cached_property
    def tasks(self) -> list[str]:
        present = {record.task for record in self.records}
        return [task for task in dict.fromkeys([*self.benchmark_tasks, *sorted(present)]) if task in present]

    @cached_property
    def scores(self) -> dict[tuple[str, str], np.ndarray]:
        """The sorted raw scores by method and task. Combinations without a score are omitted."""
        groups = group_records(
            (record for record in self.records if record.score is not None),
            lambda record: (record.method, record.task),
        )
        return {
            key: np.sort(np.array([record.score for record in group], float)) for key, group in groups.items()
        }

    @cached_property
    def complete_scores(self) -> dict[str, list[np.ndarray]]:
        """One array of scores per task, normalized if possible, for each method that has every task."""
        return {
            method: [self.normalize_scores(task, self.scores[method, task]) for task in self.tasks]
            for method in self.methods
            if all((method, task) in self.scores for task in self.tasks)
        }

    @cached_property
    def aggregates(self) -> dict[str, dict[str, Estimate]]:
        """The estimates by method and metric. A raw score has no optimality gap."""
        return {
            method: {
                name: value
                for name, value in statistics.compute_aggregates(scores).items()
                if self.is_normalized or name != "optimality_gap"
            }
            for method, scores in self.complete_scores.items()
        }

    @cached_property
    def pairs(self) -> list[Pair]:
        """The pairs to test, higher IQM first. With many methods, only those that include the best."""
        ranked = sorted(self.complete_scores, key=lambda method: -self.aggregates[method]["iqm"].value)
        if len(ranked) > MAX_METHODS_FOR_ALL_PAIRS:
            return [(ranked[0], method) for method in ranked[1:]]
        return list(combinations(ranked, 2))

    @cached_property
    def improvements(self) -> dict[Pair, Estimate]:
        """P(first > second) for each of ``pairs``."""
        return {
            pair: statistics.compute_probability_of_improvement(*self.get_pair_scores(pair))
            for pair in self.pairs
        }

    def get_pair_scores(self, pair: Pair) -> tuple[list[np.ndarray], list[np.ndarray]]:
        return self.complete_scores[pair[0]], self.complete_scores[pair[1]]

    def is_significantly_better(self, pair: Pair) -> bool:
        """Return whether the first method of ``pair`` is significantly better than the second."""
        return self.p_values[pair] <= significance.SIGNIFICANCE_LEVEL

    def get_label(self, name: str) -> str:
        """Return the display name of the method or task ``name``."""
        return get_display_name(name, self.options)

    def get_score_range(self, task: str) -> tuple[float, float] | None:
        """Return the scores on ``task`` that normalize to 0 and 1, or None if it is reported raw."""
        return get_normalization_range(self.records[0].family, task)

    def describe_normalization(self) -> str:
        """Return the definition of the normalized score, if ``scale.label`` is not sufficient."""
        return ""

    def normalize_scores(self, task: str, scores: np.ndarray) -> np.ndarray:
        low, high = self.get_score_range(task) or (0, 1)
        return (scores - low) / (high - low)

    @cached_property
    def benchmark_runs(self) -> list[Record]:
        """The records that have settings, if ``subject`` is a benchmark with a protocol."""
        return [record for record in self.records if record.settings and self.subject in TITLES]

    @cached_property
    def protocol_deviations(self) -> dict[str, list[str]]:
        """By method, the keys of the settings in which at least one run violates its method's protocol."""
        return find_protocol_deviations(self.benchmark_runs)

    @cached_property
    def published(self) -> pd.DataFrame:
        """The published scores on these tasks at this budget, unless a run violates its protocol."""
        table = load_published_scores()
        is_match = (
            (table["family"] == self.subject)
            & (table["env_steps"] == self.steps)
            & table["task"].isin(self.tasks)
        )
        return table[is_match & (not self.protocol_deviations)]
