"""Rainbow's prioritized replay."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from datamodules import ranks
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.priorities import set_priorities
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.core.schedules import LinearSchedule


@dataclass(frozen=True)
class Priorities:
    """The settings of prioritized replay.

    Args:
        source: A transition's priority is the square root of its ``kl`` divergence or of its total ``loss``.
            ``none`` samples uniformly.
        new: The priority of a new transition: ``one``, or the ``highest`` so far.
        stratified: Whether a minibatch has one sample from each of B strata of equal total priority.
        beta: The initial importance sampling exponent β.
        beta_steps: The environment steps of learning over which β rises to 1. None keeps it constant.
    """

    source: Literal["kl", "loss", "none"] = "kl"
    new: Literal["one", "highest"] = "one"
    stratified: bool = False
    beta: float = 0.4
    beta_steps: int | None = 98_000

    def __post_init__(self) -> None:
        validate_range(0, 1, beta=self.beta)
        validate_range(1, beta_steps=self.beta_steps)

    def make_beta_schedule(self) -> LinearSchedule:
        """Return β as a function of the number of environment steps since the warm-up."""
        return LinearSchedule(1, 1 + (self.beta_steps or 1), self.beta, 1 if self.beta_steps else self.beta)

    def compute_priorities(self, losses: Tensor, divergences: Tensor) -> Tensor:
        errors = divergences if self.source == "kl" else losses
        return errors.detach().clamp(1e-6, 1e6).sqrt()

    def write_priorities(self, replay_buffer: ReplayBuffer, starts: Tensor, priorities: Tensor) -> None:
        """Assign ``priorities``, of which each rank has a shard, to the slots ``starts``."""
        if self.source == "none":
            return
        with time_phase("sampling"):
            priorities = ranks.gather(priorities)
            set_priorities(replay_buffer, starts, priorities)
            if self.new == "highest":
                replay_buffer.initial_priority.clamp_(min=priorities.max())
