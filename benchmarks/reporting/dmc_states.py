"""Reports DeepMind Control from states as a benchmark of its own, apart from pixel scores."""

from dataclasses import dataclass
from functools import cached_property

from benchmarks.reporting.comparison import DISPLAY_SCALES, TITLES, Comparison, DisplayScale
from benchmarks.reporting.published import get_normalization_range


@dataclass
class DMCStateComparison(Comparison):
    """The state runs on DMC with one budget. It has no fixed task list, protocol or published scores."""

    @property
    def scale(self) -> DisplayScale:
        return DISPLAY_SCALES["dmc", self.options.scale]

    @property
    def title(self) -> str:
        budget = f"{self.steps:,} steps" if self.steps else "budget not stated"
        return f"{TITLES['dmc']} from states, {budget}, {len(self.tasks)} task{'s' * (len(self.tasks) > 1)}"

    @cached_property
    def benchmark_tasks(self) -> list[str]:
        return sorted({record.task for record in self.records})

    def get_score_range(self, task: str) -> tuple[float, float] | None:
        return get_normalization_range("dmc", task)
