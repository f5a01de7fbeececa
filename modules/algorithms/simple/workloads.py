"""The parts of a SimPLe run, for ``benchmarks.speed`` and ``--dry_run``."""

from typing import TYPE_CHECKING

import torch

from datamodules import StepContext
from modules.algorithms.simple.ppo import compute_targets
from modules.algorithms.simple.real_steps import gather_real_rollouts, sample_start_slots
from modules.algorithms.simple.rounds import MODEL_PHASE, REAL_PHASE, SIMULATED_PHASE
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget, StepFunction, Workload

if TYPE_CHECKING:
    from modules.algorithms.simple.agent import SimPLe


def make_workloads(agent: "SimPLe") -> dict[str, Workload]:
    """Return the model update, one simulated step of all rollouts, and one PPO update of ``agent``."""

    def prepare_simulation(step: StepContext) -> StepFunction:
        rng, replay_buffer = step.make_generator("rollouts"), step.replay_buffer
        slots = sample_start_slots(replay_buffer, agent.schedule.collection_steps, agent.rollout_count, rng)
        observations = replay_buffer.gather_observations(slots)
        state = agent.video_model.compute_context_state(observations)
        return lambda _: agent.run_simulated_step(observations, state, rng)

    def prepare_policy_update(step: StepContext) -> StepFunction:
        rollouts = gather_real_rollouts(
            step.replay_buffer, 2 * agent.rollout_count, agent.rollout_count, agent.policy.weight_dtype
        )
        batch = compute_targets(agent.policy, rollouts, agent.ppo)
        time_indices = torch.zeros(agent.ppo.minibatch_length, dtype=torch.long, device=agent.device)
        return lambda _: agent.run_policy_update(batch, time_indices)

    def count_model_updates(budget: StepBudget) -> int:
        return agent.count_phase_iterations(MODEL_PHASE, budget)

    def count_simulated_steps(budget: StepBudget) -> int:
        return agent.count_phase_iterations(SIMULATED_PHASE, budget) * (agent.rollout_length - 1)

    def count_policy_updates(budget: StepBudget) -> int:
        lengths = {
            SIMULATED_PHASE: agent.rollout_length,
            REAL_PHASE: agent.schedule.real_iteration_steps // agent.rollout_count,
        }
        return sum(
            agent.count_phase_iterations(name, budget) * agent.ppo.count_minibatches(length - 1)
            for name, length in lengths.items()
        )

    return {
        UPDATE_WORKLOAD: Workload(lambda _: agent.train_model, count_model_updates),
        "rollout": Workload(prepare_simulation, count_simulated_steps),
        "ppo": Workload(prepare_policy_update, count_policy_updates),
    }
