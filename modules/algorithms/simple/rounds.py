"""The schedule of a SimPLe run, as training phases."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from datamodules.phases import TrainingPhase
from datamodules.runtime.errors import UserError, validate_range

MODEL_PHASE, SIMULATED_PHASE, REAL_PHASE = "model updates", "simulated PPO", "real PPO"


@dataclass(frozen=True)
class RoundSchedule:
    """After each collection of real steps, a round trains the model and then the policy inside it.

    Args:
        collection_steps: The number of agent steps in a collection.
        real_iterations: The number of equal parts of a collection, each followed by one PPO iteration on its
            steps. With 0, the policy learns only in the model.
        rounds: The number of rounds, after which only PPO on real steps continues. None is unlimited.
        first_model_updates: The number of model updates in round 1.
        model_updates: The number of model updates in each later round.
        simulated_iterations: The number of simulated PPO iterations in a round.
        longer_rounds: Each occurrence of a round's number adds ``simulated_iterations`` more to that round.
    """

    collection_steps: int = 6400
    real_iterations: int = 2
    rounds: int | None = 15
    first_model_updates: int = 45_000
    model_updates: int = 15_000
    simulated_iterations: int = 1000
    longer_rounds: tuple[int, ...] = (8, 12, 15, 15)

    def __post_init__(self) -> None:
        validate_range(
            1, collection_steps=self.collection_steps, first_model_updates=self.first_model_updates
        )
        validate_range(1, longer_rounds=min(self.longer_rounds, default=None))
        validate_range(0, real_iterations=self.real_iterations, rounds=self.rounds)
        validate_range(0, model_updates=self.model_updates, simulated_iterations=self.simulated_iterations)
        if self.rounds == 0 == self.real_iterations:
            raise UserError("With rounds=0 and real_iterations=0, nothing is trained. Raise one of them.")

    @property
    def real_iteration_steps(self) -> int:
        """The number of agent steps that one PPO iteration on real steps uses, or 0 if there is none."""
        return self.collection_steps // self.real_iterations if self.real_iterations else 0

    def validate_real_rollouts(self, rollout_count: int, min_length: int) -> None:
        """Raise ``UserError`` unless real steps fill ``rollout_count`` rows of ``min_length`` or more."""
        row_count = self.real_iterations * rollout_count
        if row_count and (
            self.collection_steps % row_count or self.collection_steps < row_count * min_length
        ):
            raise UserError(
                f"schedule.collection_steps must be a multiple of schedule.real_iterations × rollouts = "
                f"{row_count} and at least {row_count * min_length}, not {self.collection_steps}."
            )

    def iterate_phases(self, warmup_steps: int, action_repeat: int) -> Iterator[TrainingPhase]:
        """Yield the phases after ``warmup_steps`` agent steps of ``action_repeat`` environment steps."""
        for round_number in count(1):
            start = warmup_steps + (round_number - 1) * self.collection_steps
            for part in range(1, self.real_iterations + 1):
                yield TrainingPhase(REAL_PHASE, (start + part * self.real_iteration_steps) * action_repeat, 1)
            if self.rounds is None or round_number <= self.rounds:
                for name, iteration_count in self._count_round_iterations(round_number).items():
                    if iteration_count:
                        yield TrainingPhase(
                            name, (start + self.collection_steps) * action_repeat, iteration_count
                        )
            if not self.real_iterations and not self._has_later_round(round_number):
                return

    def _count_round_iterations(self, round_number: int) -> dict[str, int]:
        return {
            MODEL_PHASE: self.first_model_updates if round_number == 1 else self.model_updates,
            SIMULATED_PHASE: self.simulated_iterations * (1 + self.longer_rounds.count(round_number)),
        }

    def _has_later_round(self, round_number: int) -> bool:
        has_work = bool(self.model_updates or self.simulated_iterations)
        return has_work and (self.rounds is None or round_number < self.rounds)
