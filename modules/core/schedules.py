"""The schedule of every value that changes with a step or epoch count."""

import math
from dataclasses import dataclass
from typing import Self, overload

from torch import Tensor

from datamodules.runtime.errors import UserError, validate_range

ScheduleSetting = float | tuple[float, float, float, float]
"""A schedule as an option: a constant, or the fields of a :class:`LinearSchedule`."""


@dataclass(frozen=True)
class LinearSchedule:
    """``start_value`` up to ``start``, ``end_value`` from ``end`` on, and linear interpolation in between."""

    start: float
    end: float
    start_value: float
    end_value: float

    @classmethod
    def from_setting(cls, name: str, setting: ScheduleSetting) -> Self:
        """Validate the option ``name``, and return its schedule."""
        schedule = cls(0, 1, setting, setting) if isinstance(setting, int | float) else cls(*setting)
        if not schedule.start < schedule.end:
            raise UserError(f"{name} must be a number or [e0, e1, y0, y1] with e0 < e1, not {setting}.")
        for value in schedule.start_value, schedule.end_value:
            validate_range(0, 1e6, **{name: value})
        return schedule

    @property
    def max_value(self) -> float:
        return max(self.start_value, self.end_value)

    @overload
    def get_value(self, position: float) -> float: ...

    @overload
    def get_value(self, position: Tensor) -> Tensor: ...

    def get_value(self, position: float | Tensor) -> float | Tensor:
        """Return the value at ``position``. For a tensor it is computed without a host read."""
        clamped: float | Tensor = (
            position.double().clamp(self.start, self.end)
            if isinstance(position, Tensor)
            else min(max(position, self.start), self.end)
        )
        value_range = self.end_value - self.start_value
        return self.start_value + value_range * (clamped - self.start) / (self.end - self.start)


@dataclass(frozen=True)
class GaussianRamp:
    """``peak`` · exp(−5 · (1 − p)²), where the progress p rises linearly to 1 over ``steps`` steps."""

    steps: int = 50_000
    peak: float = 1.0

    def get_value(self, step: int) -> float:
        progress = LinearSchedule(-1, self.steps - 1, 0, 1).get_value(step)
        return self.peak * math.exp(-5 * (1 - progress) ** 2)
