"""The workloads that the methods with ensembles share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from datamodules import StepContext
from datamodules.replay.batches import gather_transitions
from datamodules.replay.samplers import Sampler
from modules.core.workloads import StepBudget, StepFunction, Workload
from modules.world.ensemble import Ensemble

TYPICAL_PASS_COUNT = 20
"""The assumed number of passes in a refit. Early stopping determines the actual number."""


def make_fit_workload(
    ensembles: Sequence[Ensemble], refit_period: int, run_accelerated: Callable[..., Any]
) -> Workload:
    """Return the workload of one update of any of ``ensembles``, which have the same settings."""
    ensemble, settings = ensembles[0], ensembles[0].settings

    def prepare_update(step: StepContext) -> StepFunction:
        start_indices = Sampler(step.replay_buffer).get_valid_indices()
        transitions = gather_transitions(step.replay_buffer, start_indices, 1, 1.0, torch.float32)
        dataset, optimizer = ensemble.make_training_batch(transitions), ensemble.build_optimizer()
        shape = (settings.members, settings.batch_size)

        def run_update(step: StepContext) -> None:
            indices = torch.randint(len(dataset.inputs), shape, device=dataset.inputs.device)
            run_accelerated(ensemble.update, dataset.select_rows(indices), optimizer)

        return run_update

    def count_refit_updates(transition_count: int) -> float:
        training_size = transition_count - settings.get_holdout_size(transition_count)
        batch_count = math.ceil(training_size / settings.batch_size)
        pass_count = min(TYPICAL_PASS_COUNT, settings.max_passes or math.inf)
        return min(pass_count * batch_count, settings.max_updates or math.inf)

    def count_updates(budget: StepBudget) -> float:
        transition_counts = range(budget.warmup, budget.warmup + budget.learning, refit_period)
        return len(ensembles) * sum(map(count_refit_updates, transition_counts))

    return Workload(prepare_update, count_updates)


def make_plan_workload(
    ensembles: Sequence[Ensemble],
    act: Callable[..., Any],
    count_units: Callable[[StepBudget], float],
    units_per_operation: int = 1,
) -> Workload:
    """Return the workload of one call of ``act``, which plans once ``ensembles`` are fitted."""

    def plan_action(step: StepContext) -> None:
        act(step.replay_buffer.frames[:1], step.make_generator("act"), explore=True)

    def prepare_planning(step: StepContext) -> StepFunction:
        for ensemble in ensembles:
            ensemble.mark_fitted()
        return plan_action

    return Workload(prepare_planning, count_units, units_per_operation=units_per_operation)
