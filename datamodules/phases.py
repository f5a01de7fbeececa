"""Training phases: learning between two agent steps, in iterations that are each one Lightning batch."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, takewhile
from typing import NamedTuple


class TrainingPhase(NamedTuple):
    """``iteration_count`` iterations that start once ``env_steps`` environment steps are collected."""

    name: str
    env_steps: int
    iteration_count: int


class PhaseIteration(NamedTuple):
    """Iteration ``index``, counted from 0, of a phase of ``iteration_count`` iterations."""

    name: str
    index: int  # type: ignore[assignment]
    iteration_count: int


class PhaseSchedule:
    """The phases within a budget. A position in it is the number of completed iterations of all phases.

    Args:
        phases: An agent's phases, ascending in ``env_steps``. The iterable may be endless.
        steps: The budget in environment steps. A phase that starts at the budget is included.
    """

    def __init__(self, phases: Iterable[TrainingPhase] = (), steps: int = 0) -> None:
        self.phases = list(takewhile(lambda phase: phase.env_steps <= steps, phases))
        starts = [phase.env_steps for phase in self.phases]
        if starts != sorted(starts):
            raise ValueError("iterate_training_phases must yield its phases in ascending order of env_steps.")
        self._offsets = [0, *accumulate(phase.iteration_count for phase in self.phases)]
        self.iteration_count = self._offsets[-1]

    def get_due_iteration(self, position: int, env_steps: int) -> PhaseIteration | None:
        """Return the iteration at ``position``, or None if there is none or it starts after ``env_steps``."""
        if position >= self.iteration_count:
            return None
        phase_index = bisect_right(self._offsets, position) - 1
        phase = self.phases[phase_index]
        if phase.env_steps > env_steps:
            return None
        return PhaseIteration(phase.name, position - self._offsets[phase_index], phase.iteration_count)

    def count_iterations(self, position: int = 0) -> Counter[str]:
        """Return the number of iterations from ``position`` on, by the name of their phase."""
        counts = Counter[str]()
        for phase, end in zip(self.phases, self._offsets[1:], strict=True):
            counts[phase.name] += max(0, min(phase.iteration_count, end - position))
        return +counts
