"""The parts of a DHMBPO run, for ``benchmarks.speed`` and ``--dry_run``."""

import math
from functools import partial
from typing import TYPE_CHECKING

from datamodules import StepContext
from datamodules.replay.samplers import Sampler
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget, StepFunction, Workload

if TYPE_CHECKING:
    from modules.algorithms.dhmbpo.agent import DHMBPO

TYPICAL_ITERATION_FRACTION = 0.5
"""The assumed fraction of a refit's maximum iteration count. Early stopping determines the actual one."""


def make_workloads(agent: "DHMBPO") -> dict[str, Workload]:
    """Return the update, the critic-only update, a refit's iteration and a batch of distribution rollouts."""

    def prepare_rollout(step: StepContext) -> StepFunction:
        states = step.replay_buffer.frames[: step.replay_buffer.write_count]
        return lambda step: agent.collect_start_states(states, 1, step.make_generator("rollouts"))

    def prepare_update(step: StepContext, updates_actor: bool) -> StepFunction:
        prepare_rollout(step)(step)  # fills the buffer
        return lambda step: agent.run_sampled_update(step.make_generator("update"), updates_actor)

    def prepare_iteration(step: StepContext) -> StepFunction:
        slots = Sampler(step.replay_buffer).get_valid_indices()
        transitions = agent.gather_real_transitions(step.replay_buffer, slots)
        trainer = agent.make_model_trainer("forward_model", transitions, slots, step)
        return lambda _: trainer.run_iteration()

    def count_refits(budget: StepBudget) -> int:
        return math.ceil(budget.learning * agent.spec.env_steps_per_action / agent.refit_period)

    def count_updates(budget: StepBudget) -> int:
        return agent.updates_per_step * (budget.warmup + budget.learning) if budget.learning else 0

    def count_critic_updates(budget: StepBudget) -> int:
        return agent.critic_update_count * count_refits(budget)

    def count_iterations(budget: StepBudget) -> float:
        get_limits = partial(agent.forward_model.settings.get_iteration_limits, agent.state_dim)
        max_count = sum(get_limits(is_first_refit=index == 0)[1] for index in range(count_refits(budget)))
        return TYPICAL_ITERATION_FRACTION * max_count * len(agent.get_models())

    def count_rollouts(budget: StepBudget) -> float:
        period, horizon = agent.distribution.period, agent.distribution.horizon
        valid_fraction = 1 if agent.spec.termination_rule is None else 0.5  # assumed
        return count_updates(budget) / period * math.ceil(period / (1 + valid_fraction * horizon))

    return {
        UPDATE_WORKLOAD: Workload(partial(prepare_update, updates_actor=True), count_updates),
        "critic": Workload(partial(prepare_update, updates_actor=False), count_critic_updates),
        "fit": Workload(prepare_iteration, count_iterations),
        "rollout": Workload(prepare_rollout, count_rollouts),
    }
