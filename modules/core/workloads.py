"""How an agent declares the parts of its work, for timing and for estimating a run's duration."""

from collections.abc import Callable
from typing import Any, NamedTuple

from datamodules import StepContext

type StepFunction = Callable[[StepContext], Any]

UPDATE_WORKLOAD = ""
"""The name of the workload that is timed as ``METHOD/TASK``. Others are timed as ``METHOD/TASK:NAME``."""


class StepBudget(NamedTuple):
    """A run's agent steps, by phase."""

    warmup: int
    learning: int
    evaluation: int


class Workload(NamedTuple):
    """One repeated operation of a method, such as an update, a model fit or a plan.

    Attributes:
        prepare: Puts the agent into its steady state, and returns the function to time.
        count_units: Returns the number of work units in a run with the given budget.
        operations_per_call: The number of operations that one call of that function performs.
        units_per_operation: The number of work units in one operation, such as the steps of a rollout.
        period: The number of operations after which their cost repeats.
    """

    prepare: Callable[[StepContext], StepFunction]
    count_units: Callable[[StepBudget], float]
    operations_per_call: int = 1
    units_per_operation: int = 1
    period: int = 1
