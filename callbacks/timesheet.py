"""The wall-clock time of a run, by phase."""

import time
from collections import Counter
from contextlib import ExitStack
from typing import Any

from lightning import Callback

from datamodules.runtime.profiling import PhaseTimer


class Timesheet(Callback):
    """Accumulates the time of each phase of a run, including the time before a resume.

    Its :class:`~datamodules.runtime.profiling.PhaseTimer` is active in the training thread from the start of
    training until ``fit`` returns or raises.

    Args:
        start_time: The ``time.monotonic()`` value from which start-up is measured. Defaults to now.
    """

    def __init__(self, start_time: float | None = None) -> None:
        self.start_time = time.monotonic() if start_time is None else start_time
        self.startup_seconds = 0.0
        self.restored_seconds: Counter[str] = Counter()
        self.timer = PhaseTimer()
        self._activation = ExitStack()

    def on_train_start(self, *_: Any) -> None:
        self.startup_seconds = time.monotonic() - self.start_time
        self.timer = self._activation.enter_context(PhaseTimer().activate())

    def teardown(self, *_: Any, **__: Any) -> None:
        # Not on_train_end, in which later callbacks still log and save.
        self._activation.close()

    def on_exception(self, *_: Any) -> None:
        self._activation.close()

    @property
    def seconds(self) -> dict[str, float]:
        """Seconds by phase, in descending order. ``other`` is Lightning's loop and all untimed code."""
        seconds = {"start-up": self.startup_seconds, **self.timer.seconds}
        seconds["other"] = time.monotonic() - self.start_time - sum(seconds.values())
        total_seconds = self.restored_seconds + Counter(seconds)
        return {phase: round(value, 3) for phase, value in total_seconds.most_common()}

    def state_dict(self) -> dict[str, Any]:
        return self.seconds

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.restored_seconds = Counter(state_dict)
