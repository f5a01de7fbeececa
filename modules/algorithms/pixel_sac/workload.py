"""The workload with which ``benchmarks.speed`` times SAC from pixels."""

from datamodules import StepContext
from modules.core.agent import Agent
from modules.core.workloads import StepBudget, StepFunction, Workload


def make_update_workload(agent: Agent, first_updates: int, actor_period: int) -> Workload:
    """Time ``actor_period`` steps of ``agent`` at once. The ``first_updates`` are counted, but not timed."""

    def skip_first_updates(step: StepContext) -> StepFunction:
        agent.updates = first_updates
        return agent.learn

    def count_updates(budget: StepBudget) -> int:
        return budget.learning and budget.learning + first_updates - 1

    return Workload(skip_first_updates, count_updates, period=actor_period)
