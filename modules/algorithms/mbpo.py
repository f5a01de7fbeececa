"""MBPO: SAC on short model rollouts that branch from real states (Janner et al., arXiv 1906.08253)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from datamodules import EnvSpec, StepContext, ranks
from datamodules.envs.episode import Trajectory
from datamodules.replay.batches import TransitionBatch
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.state_sac import StateSAC
from modules.core.metrics import Metrics
from modules.core.schedules import LinearSchedule, ScheduleSetting
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget, StepFunction, Workload
from modules.world.analysis import compute_diversity_ratio, compute_model_errors
from modules.world.ensemble import Ensemble, EnsembleSettings
from modules.world.ensemble_training import fit_ensemble
from modules.world.inference import select_actions
from modules.world.model_buffer import ModelBuffer, pack_transitions
from modules.world.normalizer import Normalizer
from modules.world.rollout_preview import StateRollouts, predict_ensemble_rollouts
from modules.world.rollouts import generate_rollout_steps
from modules.world.simulator import EnsembleSimulator, Policy
from modules.world.truncation import RolloutTruncation, TruncationSettings
from modules.world.uncertainty import step_with_uncertainty
from modules.world.workloads import make_fit_workload


class MBPO(StateSAC):
    """Periodically refits an ensemble and adds its rollouts to a buffer, on which SAC mostly trains.

    Args:
        updates_per_step: The number of SAC updates per agent step.
        epoch_length: The number of environment steps in an epoch. Schedules count epochs from the end of the
            warm-up, and the model buffer holds the rollouts of one epoch.
        refit_period: The number of environment steps between refits.
        rollouts: The number of start states at each refit (B).
        forward_length: The length of a forward rollout (k2), rounded down: a number, or the schedule
            [e0, e1, y0, y1], which is linear from y0 at epoch e0 to y1 at epoch e1.
        forward_scale: A multiplier of the rounded forward length, for ablations. The product is rounded up.
        real_ratio: The fraction of real transitions in a minibatch. Their number is rounded down.
        ensemble: The size and the training settings of the ensembles.
        rollout_criterion: What ends a rollout. ``length`` is the scheduled length. The others are a threshold
            on the members' ``disagreement``, on the ``cycle`` error of a step that the opposite ensemble
            takes back, or on the predicted ``variance``.
        truncation: The threshold of those three criteria.
    """

    needs_termination_rule = True
    refit_row_counts: Tensor

    def __init__(
        self,
        spec: EnvSpec,
        updates_per_step: int = 20,
        epoch_length: int = 1000,
        refit_period: int = 250,
        rollouts: int = 100_000,
        forward_length: ScheduleSetting = 1,
        forward_scale: float = 1.0,
        real_ratio: float = 0.05,
        ensemble: EnsembleSettings = EnsembleSettings(),  # noqa: B008
        rollout_criterion: Literal["length", "disagreement", "cycle", "variance"] = "length",
        truncation: TruncationSettings = TruncationSettings(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, updates_per_step=updates_per_step, **kwargs)
        validate_range(1, epoch_length=epoch_length, refit_period=refit_period)
        validate_range(1, 2**24, rollouts=rollouts)
        validate_range(0, 1, real_ratio=real_ratio)
        validate_range(0, 1000, forward_scale=forward_scale)
        if epoch_length % refit_period:
            raise UserError(
                f"model.refit_period must divide model.epoch_length={epoch_length}, but is {refit_period}."
            )
        if rollout_criterion not in ("length", "disagreement", "cycle", "variance"):
            raise UserError(
                "model.rollout_criterion must be length, disagreement, cycle or variance, "
                f"not {rollout_criterion}."
            )
        if rollout_criterion == "disagreement" and ensemble.members < 2:
            raise UserError("model.rollout_criterion=disagreement needs model.ensemble.members of 2 or more.")
        self.epoch_length, self.refit_period, self.rollout_count = epoch_length, refit_period, rollouts
        self.real_batch_size = int(real_ratio * self.batch_size)
        length_schedule = LinearSchedule.from_setting("forward_length", forward_length)
        self.length_schedules = {"forward": (length_schedule, forward_scale)}

        self.ensembles: dict[str, Ensemble] = torch.nn.ModuleDict()  # type: ignore[assignment]
        self.ensembles["forward_model"] = Ensemble(self.state_dim, spec.actions, ensemble)
        self.buffer = ModelBuffer(2 * self.state_dim + spec.actions + 2)

        self.rollout_criterion, self.truncation = rollout_criterion, truncation
        self.rows_expire = rollout_criterion != "length" and not truncation.match_length
        if rollout_criterion != "length":
            self.forward_truncation = RolloutTruncation(truncation)
            self.backward_truncation = RolloutTruncation(truncation, backward=True)
            self.step_normalizer = Normalizer(self.state_dim)
            self.register_buffer("refit_row_counts", torch.zeros(epoch_length // refit_period).long())
        if rollout_criterion == "cycle":
            self.add_backward_model()

    def add_backward_model(self) -> None:
        """Add an ensemble that predicts s from (s′, a), unless there is one."""
        if "backward_model" not in self.ensembles:
            sizes, settings = (self.state_dim, self.spec.actions), self.ensembles["forward_model"].settings
            self.ensembles["backward_model"] = Ensemble(*sizes, settings, backward=True)

    @property
    def is_fitted(self) -> bool:
        return self.ensembles["forward_model"].is_fitted

    def prepare_step(self, step: StepContext) -> Metrics:
        """Every ``refit_period`` steps, refit the ensembles and add their rollouts to the model buffer."""
        epoch, step_in_epoch = divmod(step.env_step - step.warmup, self.epoch_length)
        if self.is_fitted and not self.spec.is_interval_boundary(step_in_epoch, self.refit_period):
            return {}
        step.replay_buffer.write_staged()  # the refit includes this step's transition
        start_indices = Sampler(step.replay_buffer).get_valid_indices()
        transitions = self.gather_real_transitions(step.replay_buffer, start_indices)
        metrics = self.train_dynamics_models(transitions, step.make_generator("refit"))
        if self.rollout_criterion != "length":
            self.step_normalizer.fit_statistics(transitions.next_observation - transitions.observation)
        rollout_rng = step.make_generator("rollouts")
        return metrics | self.refill_model_buffer(transitions.observation, epoch, rollout_rng)

    def train_dynamics_models(self, transitions: TransitionBatch, rng: torch.Generator) -> Metrics:
        """Fit the ensembles on rank 0 and broadcast them, so that early stopping is decided once."""

        def fit_ensembles() -> dict[str, float]:
            metrics: dict[str, float] = {}
            for name, ensemble in self.ensembles.items():
                optimizer = self.optimizers_by_name[name]
                error, update_count = fit_ensemble(
                    ensemble, transitions, optimizer, rng, self.run_accelerated
                )
                metrics |= {f"holdout/{name}": error.item(), f"refit_updates/{name}": update_count}
            return metrics

        metrics = ranks.broadcast_from_rank_zero(fit_ensembles)
        for ensemble in self.ensembles.values():
            ranks.broadcast_tensors(ensemble.state_dict().values())
            ensemble.mark_fitted()
        return {name: transitions.reward.new_tensor(value) for name, value in metrics.items()}

    @time_phase("rollouts")
    def refill_model_buffer(self, real_states: Tensor, epoch: int, rng: torch.Generator) -> Metrics:
        """Add rollouts from a uniform sample of ``real_states``, [N, O], to the model buffer."""
        self.buffer.set_capacity(self.get_buffer_capacity(epoch))
        indices = torch.randint(len(real_states), (self.rollout_count,), generator=rng, device=rng.device)
        metrics: Metrics = {}
        dropped_count = 0
        if self.rows_expire:  # the oldest refit's rollouts are now one epoch old
            self.buffer.keep_newest(int(self.refit_row_counts[1:].sum()))
        write_count = self.buffer.write_count
        for transitions in self.generate_rollouts(real_states[indices], epoch, rng, metrics):
            dropped_count += self.buffer.add_rows(pack_transitions(transitions))
        if self.rows_expire:
            self.refit_row_counts[0] = self.buffer.write_count - write_count
            self.refit_row_counts.copy_(self.refit_row_counts.roll(-1))

        counts = {
            f"length/{direction}": self.get_rollout_length(direction, epoch)
            for direction in self.length_schedules
        }
        counts |= {"rollouts/not_finite": dropped_count, "rollouts/buffer": len(self.buffer)}
        return metrics | {name: real_states.new_tensor(count) for name, count in counts.items()}

    def generate_rollouts(
        self, start_states: Tensor, epoch: int, rng: torch.Generator, metrics: Metrics
    ) -> Iterator[TransitionBatch]:
        """Yield each step of the rollouts from ``start_states``, [B, O]. Overrides add to ``metrics``."""
        policy = partial(select_actions, self.actor, rng=rng)
        return self.generate_directed_rollouts("forward", start_states, policy, epoch, rng, metrics)

    def generate_directed_rollouts(
        self,
        direction: Literal["forward", "backward"],
        start_states: Tensor,
        policy: Policy,
        epoch: int,
        rng: torch.Generator,
        metrics: Metrics,
    ) -> Iterator[TransitionBatch]:
        """Yield each step of the rollouts in ``direction``, and add their mean length to ``metrics``."""
        if not (length := self.get_rollout_length(direction, epoch)):
            return
        simulator = EnsembleSimulator(self.ensembles[f"{direction}_model"], rng)
        is_backward, is_terminal = direction == "backward", self.spec.is_terminal
        steps: Iterable[TransitionBatch]
        if self.rollout_criterion == "length":
            steps = generate_rollout_steps(
                start_states, length, policy, simulator.step, is_terminal, self.discount, is_backward
            )
        else:
            inverse_dynamics = None
            if self.rollout_criterion == "cycle":
                inverse_model = self.ensembles["forward_model" if is_backward else "backward_model"]
                inverse_dynamics = EnsembleSimulator(inverse_model, rng, stochastic=False).step
            step_std = self.step_normalizer.std
            truncation = self.backward_truncation if is_backward else self.forward_truncation
            dynamics = partial(
                step_with_uncertainty, self.rollout_criterion, simulator, inverse_dynamics, step_std
            )
            steps = truncation.generate_steps(
                start_states, length, policy, dynamics, is_terminal, self.discount
            )
            metrics[f"threshold/{direction}"] = truncation.threshold.clone()

        transition_count = 0
        for transitions in steps:
            transition_count += len(transitions.reward)
            yield transitions
        metrics[f"mean_length/{direction}"] = start_states.new_tensor(transition_count / len(start_states))

    def sample_batches(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Tensor:
        """Fill each minibatch with ``real_batch_size`` real transitions, and the rest from the model."""
        if self.buffer.is_empty:  # all rollout lengths are 0 in this epoch
            return super().sample_batches(replay_buffer, rng)
        model_rows = self.buffer.sample((self.updates_per_step, self.batch_size - self.real_batch_size), rng)
        real_rows = self.sample_real_batches(replay_buffer, self.real_batch_size, rng)
        return torch.cat([real_rows, model_rows], dim=1)

    def get_rollout_length(self, direction: str, epoch: int) -> int:
        if direction not in self.length_schedules:
            return 0
        schedule, scale = self.length_schedules[direction]
        return math.ceil(scale * int(schedule.get_value(epoch)))

    def get_total_rollout_length(self, epoch: int) -> int:
        return sum(self.get_rollout_length(direction, epoch) for direction in self.length_schedules)

    def get_buffer_capacity(self, epoch: int) -> int:
        refits_per_epoch = self.epoch_length // self.refit_period
        lengths = [self.get_rollout_length(direction, epoch) for direction in self.length_schedules]
        total_length = sum(map(self.truncation.get_max_length, lengths) if self.rows_expire else lengths)
        return total_length * self.rollout_count * refits_per_epoch

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        if not self.is_fitted:
            return {}
        simulators = [EnsembleSimulator(ensemble, rng) for ensemble in self.ensembles.values()]
        errors = compute_model_errors(trajectories, *(simulator.step_mean for simulator in simulators))
        policy = partial(select_actions, self.actor, rng=rng)
        return errors | {"dtw_ratio": compute_diversity_ratio(trajectories, policy, simulators[0].step)}

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> StateRollouts:
        return predict_ensemble_rollouts(observations, actions, rng, *self.ensembles.values())

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return super().build_optimizers() | {
            name: ensemble.build_optimizer() for name, ensemble in self.ensembles.items()
        }

    def estimate_buffer_bytes(self, learning_steps: int) -> int:
        last_epoch = max(0, learning_steps - 1) // self.epoch_length
        max_capacity = max(self.get_buffer_capacity(0), self.get_buffer_capacity(last_epoch))
        return max_capacity * self.buffer.rows.shape[1] * self.buffer.rows.element_size()

    def get_workloads(self) -> dict[str, Workload]:
        """Return the SAC update, the ensemble update, and one refit's rollouts in the first epoch."""

        def prepare_rollouts(step: StepContext) -> StepFunction:
            states = step.replay_buffer.frames[: step.replay_buffer.write_count]
            return lambda step: self.refill_model_buffer(states, 0, step.make_generator("rollouts"))

        def prepare_updates(step: StepContext) -> StepFunction:
            prepare_rollouts(step)(step)  # fills the model buffer
            return self.learn_from_minibatches

        def count_rollout_steps(budget: StepBudget) -> int:
            refit_steps = range(0, budget.learning * self.spec.env_steps_per_action, self.refit_period)
            return sum(self.get_total_rollout_length(step // self.epoch_length) for step in refit_steps)

        rollout_length = max(1, self.get_total_rollout_length(0))
        return {
            UPDATE_WORKLOAD: super().get_workloads()[UPDATE_WORKLOAD]._replace(prepare=prepare_updates),
            "fit": make_fit_workload(
                list(self.ensembles.values()),
                self.spec.count_agent_steps(self.refit_period),
                self.run_accelerated,
            ),
            "rollout": Workload(prepare_rollouts, count_rollout_steps, units_per_operation=rollout_length),
        }
