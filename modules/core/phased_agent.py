"""The base class of agents that learn only between agent steps."""

from abc import abstractmethod
from collections.abc import Iterator

from datamodules import StepContext, TrainingPhase
from modules.core.agent import Agent
from modules.core.metrics import Metrics


class PhasedAgent(Agent):
    """An agent that alternates between collecting experience and training phases."""

    updates_per_step = 0

    @abstractmethod
    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]: ...

    @abstractmethod
    def run_phase_iteration(self, step: StepContext) -> Metrics: ...

    def is_learning(self, step: StepContext) -> bool:
        return step.phase is not None

    def learn(self, step: StepContext) -> Metrics:
        """Return no metrics, since an agent step has no update."""
        return {}
