"""PETS: plan every action in a probabilistic ensemble (Chua et al., arXiv 1805.12114)."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from datamodules import EnvSpec, StepContext
from datamodules.envs.episode import PolicyState, Trajectory
from datamodules.replay.batches import gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from modules.core.agent import Agent
from modules.core.metrics import Metrics
from modules.core.workloads import Workload
from modules.world.analysis import compute_model_errors
from modules.world.ensemble import Ensemble, EnsembleSettings
from modules.world.ensemble_training import fit_ensemble
from modules.world.planners import CEM, compute_rollout_returns
from modules.world.rollout_preview import StateRollouts, predict_ensemble_rollouts
from modules.world.simulator import EnsembleSimulator
from modules.world.workloads import make_fit_workload, make_plan_workload

PETS_ENSEMBLE = EnsembleSettings(members=5, elites=5, batch_size=32, holdout=0.0, max_passes=5)


class PETS(Agent):
    """Plans with CEM in an ensemble. It has no actor or critic, so ``updates`` counts ensemble updates.

    Args:
        refit_period: The number of environment steps between refits.
        particles: The number of rollouts that estimate a plan's return. Each uses one member for all steps.
        planner: The settings of the cross-entropy method.
        ensemble: The size and the training settings of the ensemble.
    """

    policy_module_names = ("ensemble",)
    needs_termination_rule = True
    acts_with_termination_rule = True

    def __init__(
        self,
        spec: EnvSpec,
        refit_period: int = 1000,
        particles: int = 20,
        planner: CEM = CEM(),  # noqa: B008
        ensemble: EnsembleSettings = PETS_ENSEMBLE,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(1, refit_period=refit_period, particles=particles)
        if particles % ensemble.elites:
            raise UserError(
                f"model.particles must be a multiple of model.ensemble.elites={ensemble.elites}, "
                f"but is {particles}."
            )
        self.refit_period, self.particle_count, self.planner = refit_period, particles, planner
        self.ensemble = Ensemble(spec.observation_shape[0], spec.actions, ensemble)

    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Plan an action for each observation, warm-started from the plan in its policy state."""
        if not self.ensemble.is_fitted:
            return self.spec.sample_random_actions((len(observations),), rng)
        actions = []
        states = observations.to(self.ensemble.normaliser.mean.dtype)
        for state, policy_state in zip(states, policy_states or [PolicyState() for _ in states], strict=True):
            if "plan" not in policy_state:
                policy_state["plan"] = state.new_zeros(self.planner.horizon, self.spec.actions)
            initial_plan = policy_state["plan"].to(state)
            action, policy_state["plan"] = self.run_acting_function(
                self.plan_action, state, initial_plan, rng
            )
            actions.append(action)
        return torch.stack(actions).float()

    def plan_action(self, state: Tensor, initial_plan: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the best plan's first action, and the rest of it as the next step's ``initial_plan``."""
        score_plans = partial(self.score_plans, EnsembleSimulator(self.ensemble, rng), state)
        plan = self.planner.optimize_plan(initial_plan, score_plans, rng)
        return plan[0], torch.cat([plan[1:], torch.zeros_like(plan[:1])])

    def score_plans(self, simulator: EnsembleSimulator, state: Tensor, plans: Tensor) -> Tensor:
        """Return the mean return over the particles of each of ``plans``, [population, H, A]."""
        elite_count = simulator.elite_count
        actions = plans.repeat(self.particle_count // elite_count, 1, 1).expand(elite_count, -1, -1, -1)
        returns = compute_rollout_returns(
            states=state.expand(*actions.shape[:2], -1),
            select_actions=lambda _, step: actions[:, :, step],
            horizon=plans.shape[1],
            dynamics=simulator.step_per_member,
            is_terminal=self.spec.is_terminal,
        )
        return returns.view(self.particle_count, len(plans)).mean(0)

    def learn(self, step: StepContext) -> Metrics:
        """Every ``refit_period`` steps, refit the ensemble on all stored transitions."""
        is_refit_step = self.spec.is_interval_boundary(step.env_step - step.warmup, self.refit_period)
        if self.ensemble.is_fitted and not is_refit_step:
            return {}
        start_indices = Sampler(step.replay_buffer).get_valid_indices()
        dtype = self.ensemble.normaliser.mean.dtype
        transitions = gather_transitions(step.replay_buffer, start_indices, 1, 1.0, dtype)
        optimizer, rng = self.optimizers_by_name["ensemble"], step.make_generator("refit")
        error, update_count = fit_ensemble(self.ensemble, transitions, optimizer, rng, self.run_accelerated)
        self.updates += update_count
        return {"loss/forward_model": error}

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        if not self.ensemble.is_fitted:
            return {}
        return compute_model_errors(trajectories, EnsembleSimulator(self.ensemble, rng).step_mean)

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> StateRollouts:
        return predict_ensemble_rollouts(observations, actions, rng, self.ensemble)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"ensemble": self.ensemble.build_optimizer()}

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)

    def get_workloads(self) -> dict[str, Workload]:
        """Return the ensemble update, and planning, which evaluation steps also do."""
        return {
            "fit": make_fit_workload(
                [self.ensemble], self.spec.count_agent_steps(self.refit_period), self.run_accelerated
            ),
            "plan": make_plan_workload(
                [self.ensemble], self.act, count_units=lambda budget: budget.learning + budget.evaluation
            ),
        }
