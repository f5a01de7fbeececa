"""BBF's schedule of the return length n and the discount γ."""

from dataclasses import dataclass

from torch import Tensor

from datamodules.runtime.errors import validate_range
from modules.core.schedules import LinearSchedule


@dataclass(frozen=True)
class Annealing:
    """Interpolates n and 1 − γ geometrically, from the start of learning and again after each reset.

    Args:
        initial_return_steps: The first value of n, which ends at ``return_steps``. None keeps n constant.
        initial_discount: The first value of γ, which ends at ``discount``. None keeps γ constant.
        update_count: The number of updates after which both have their final values.
    """

    initial_return_steps: int | None = None
    initial_discount: float | None = None
    update_count: int = 10_000

    def __post_init__(self) -> None:
        validate_range(1, **{"annealing.initial_return_steps": self.initial_return_steps})
        validate_range(0, 1, **{"annealing.initial_discount": self.initial_discount})
        validate_range(1, **{"annealing.update_count": self.update_count})

    @property
    def is_enabled(self) -> bool:
        return self.initial_return_steps is not None or self.initial_discount is not None

    def get_return_step_bounds(self, return_steps: int) -> tuple[int, int]:
        """Return the smallest and the largest n of the schedule that ends at ``return_steps``."""
        endpoints = self.initial_return_steps or return_steps, return_steps
        return min(endpoints), max(endpoints)

    def compute_return_schedule(
        self, updates_since_reset: Tensor, return_steps: int, discount: float
    ) -> tuple[Tensor, Tensor]:
        """Return n and γ after ``updates_since_reset``. They end at ``return_steps`` and ``discount``."""
        progress = LinearSchedule(0, self.update_count, 0, 1).get_value(updates_since_reset)

        def interpolate_values(initial_value: float, final_value: float) -> Tensor:
            return initial_value ** (1 - progress) * final_value**progress

        initial_discount = discount if self.initial_discount is None else self.initial_discount
        n_step = interpolate_values(self.initial_return_steps or return_steps, return_steps)
        return n_step.round().long(), 1 - interpolate_values(1 - initial_discount, 1 - discount)
