"""Wall-clock time by phase. :func:`time_phase` reports to the active :class:`PhaseTimer`, if there is one."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, Self

Phase = Literal[
    "updates",
    "sampling",
    "refits",
    "rollouts",
    "acting",
    "simulation",
    "rendering",
    "evaluation",
    "logging",
    "saving",
]


class PhaseTimer:
    """Accumulates the time of the :func:`time_phase` blocks that run while it is active.

    Attributes:
        seconds: The exclusive time of each phase: nested phases are subtracted.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._active_phases: list[tuple[Phase, float]] = []  # a stack of (phase, start time)

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Make this the active timer of the current thread for the duration of the block."""
        token = _active_timer.set(self)
        try:
            yield self
        finally:
            _active_timer.reset(token)

    def start_phase(self, phase: Phase) -> None:
        """Start timing ``phase``. Every phase nested in an evaluation counts as ``evaluation``."""
        if self._active_phases and self._active_phases[-1][0] == "evaluation":
            phase = "evaluation"
        self._active_phases.append((phase, time.perf_counter()))

    def end_phase(self) -> None:
        """Add the elapsed time to the innermost phase, and subtract it from the enclosing one."""
        phase, start_time = self._active_phases.pop()
        elapsed_seconds = time.perf_counter() - start_time
        self.seconds[phase] += elapsed_seconds
        if self._active_phases:
            self.seconds[self._active_phases[-1][0]] -= elapsed_seconds


_active_timer: ContextVar[PhaseTimer | None] = ContextVar("active_timer", default=None)


@contextmanager
def time_phase(phase: Phase) -> Iterator[None]:
    """Time a block or, as a decorator, each call of a function. Without an active timer it is a no-op."""
    if (timer := _active_timer.get()) is None:
        yield
        return
    timer.start_phase(phase)
    try:
        yield
    finally:
        timer.end_phase()
