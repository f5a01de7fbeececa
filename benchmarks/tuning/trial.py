"""A trial: one point of the search space, trained on every task and seed."""

from dataclasses import dataclass, field
from typing import Literal

from benchmarks.tuning.space import Parameters

type Curve = dict[int, float]
"""The mean return of each evaluation of one run, by environment step."""

type RunKey = tuple[str, int]
"""The task and the seed of a run."""


@dataclass
class Trial:
    """The record of a trial.

    Attributes:
        state: A trial is ``running`` from its creation until it ends, even if the search is interrupted.
        curves: The evaluations of its runs. Those of a ``finished`` trial end with the final score.
        pruned_step: The environment step of the evaluation at which it was pruned.
        cause: Why it failed.
    """

    number: int
    parameters: Parameters
    state: Literal["running", "finished", "pruned", "failed"] = "running"
    curves: dict[RunKey, Curve] = field(default_factory=dict)
    pruned_step: int | None = None
    cause: str | None = None

    @property
    def name(self) -> str:
        return f"trial-{self.number}"

    def get_final_returns(self) -> dict[RunKey, float]:
        """Return the latest evaluation of each run."""
        return {key: curve[max(curve)] for key, curve in self.curves.items() if curve}
