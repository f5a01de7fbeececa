"""DHMBPO: Double Horizon Model-Based Policy Optimization (Kubo et al., arXiv 2512.15439)."""

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from datamodules import EnvSpec, StepContext, ranks
from datamodules.envs.episode import Trajectory
from datamodules.replay.batches import TransitionBatch, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.dhmbpo.layers import DropoutMasks
from modules.algorithms.dhmbpo.learner import ValueGradientLearner
from modules.algorithms.dhmbpo.model import DynamicsModel, ModelBatch
from modules.algorithms.dhmbpo.model_training import ModelTrainer, sample_bootstrap, train_with_early_stopping
from modules.algorithms.dhmbpo.start_states import BackwardSampler, DistributionSettings
from modules.algorithms.dhmbpo.workloads import make_workloads
from modules.core.metrics import Metrics
from modules.core.optimization import set_gradients
from modules.core.workloads import Workload
from modules.world.analysis import compute_diversity_ratio, compute_model_errors
from modules.world.inference import select_actions
from modules.world.model_buffer import ModelBuffer
from modules.world.rollout_preview import StateRollouts, predict_state_rollouts

REWARD_NOISE_STD = 0.001


class DHMBPO(ValueGradientLearner):
    """Fills a buffer with the states of long model rollouts, and learns from short rollouts that start there.

    All learning follows a refit. Between refits, the agent only acts.

    Args:
        refit_period: The number of environment steps between refits.
        updates_per_step: The number of updates after a refit, per agent step since the previous one.
        critic_updates: The number of critic-only updates before those. None is ``refit_period`` / 4.
        distribution: The rollouts that supply the start states.
    """

    compiled_methods = ("_compute_model_gradients", "_compute_model_scores")

    def __init__(
        self,
        spec: EnvSpec,
        refit_period: int = 1000,
        updates_per_step: int = 1,
        critic_updates: int | None = None,
        distribution: DistributionSettings = DistributionSettings(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        validate_range(1, refit_period=refit_period, updates_per_step=updates_per_step)
        validate_range(0, critic_updates=critic_updates)
        self.refit_period, self.updates_per_step = refit_period, updates_per_step
        self.critic_update_count = refit_period // 4 if critic_updates is None else critic_updates
        self.distribution = distribution
        self.buffer_capacity = distribution.retained_periods * distribution.period * self.batch_size
        self.buffer = ModelBuffer(self.state_dim)
        self.backward_sampler = None
        if distribution.backward_horizon:
            self.backward_sampler = BackwardSampler(
                spec, self.normalizer, self.hidden_dim, self.forward_model.settings, distribution
            )

    def learn(self, step: StepContext) -> Metrics:
        """Every ``refit_period`` steps, refit the models and run the updates of the steps since the last."""
        action_repeat = self.spec.env_steps_per_action
        if self.updates and (step.env_step - step.warmup) % self.refit_period >= action_repeat:
            return {}
        update_count = self.updates_per_step * (step.env_step // action_repeat + 1) - self.updates
        slots = Sampler(step.replay_buffer).get_valid_indices()
        transitions = self.gather_real_transitions(step.replay_buffer, slots)
        for optimizer in self.optimizers_by_name.values():
            _reset_optimizer_state(optimizer)
        metrics = self.refit_models(transitions, slots, step)
        metrics |= self.train_backward_policy(step, update_count)

        rollout_rng, update_rng = step.make_generator("rollouts"), step.make_generator("update")
        collect_states = partial(self.collect_start_states, transitions.observation, rng=rollout_rng)
        period = self.distribution.period
        collect_states(math.ceil(self.critic_update_count * self.batch_size / period))
        for _ in range(self.critic_update_count):
            self.run_sampled_update(update_rng, updates_actor=False)
        for index in range(update_count):
            if index % period == 0:
                collect_states(period * self.batch_size)
            update_metrics = self.run_sampled_update(update_rng, updates_actor=True)
        self.updates += update_count
        return metrics | update_metrics | {"rollouts/buffer": self.log_alpha.new_tensor(len(self.buffer))}

    @time_phase("updates")
    def run_sampled_update(self, rng: torch.Generator, updates_actor: bool) -> Metrics:
        """Sample start states and random inputs with ``rng``, and call :meth:`update`, as one graph."""
        return self.run_accelerated(self._sample_and_update, rng, updates_actor)

    @time_phase("rollouts")
    def collect_start_states(self, real_states: Tensor, state_count: int, rng: torch.Generator) -> None:
        """Store whole batches of rollouts from ``real_states``, [N, O], up to ``state_count`` or more."""
        self.buffer.set_capacity(self.buffer_capacity)
        while state_count > 0:
            indices = torch.randint(len(real_states), (self.batch_size,), generator=rng, device=rng.device)
            states, masks = self.run_accelerated(self.compute_distribution_rollout, real_states[indices], rng)
            self.buffer.add_rows(valid_states := states[masks])
            state_count -= len(valid_states)

    @torch.no_grad()
    def compute_distribution_rollout(self, states: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return ``states``, their successors and their predecessors, [D + 1, B, O], and which are valid."""
        all_states, masks = states[None], torch.ones_like(states[None, :, 0], dtype=torch.bool)
        if forward_horizon := self.distribution.horizon - self.distribution.backward_horizon:
            rollout = self.simulate_rollout(states, self.sample_rollout_noise(forward_horizon, rng))
            all_states, masks = torch.stack(list(rollout.states)), rollout.masks
        if self.backward_sampler is None:
            return all_states, masks
        predecessors, backward_masks = self.backward_sampler.sample_predecessors(states, rng)
        return torch.cat([all_states, predecessors]), torch.cat([masks, backward_masks])

    @time_phase("refits")
    def refit_models(self, transitions: TransitionBatch, slots: Tensor, step: StepContext) -> Metrics:
        """Fit the models to the ``transitions`` at ``slots`` on rank 0, and broadcast them."""
        limits = self.forward_model.settings.get_iteration_limits(self.state_dim, not self.updates)

        def fit_models() -> dict[str, float]:
            self.normalizer.fit_statistics(transitions.observation)
            metrics: dict[str, float] = {}
            for name, model in self.get_models().items():
                model.target_normalizer.fit_statistics(transitions.get_model_targets())
                trainer = self.make_model_trainer(name, transitions, slots, step)
                score, iteration_count = train_with_early_stopping(
                    model, trainer.compute_scores(), trainer.run_iteration, *limits
                )
                metrics[f"validation_nll/{name}"] = score.item()
                metrics[f"refit_updates/{name}"] = iteration_count * trainer.updates_per_iteration
            return metrics

        metrics = ranks.broadcast_from_rank_zero(fit_models)
        for model in self.get_models().values():
            ranks.broadcast_tensors(model.state_dict().values())  # includes the shared normalizer
        return {name: self.log_alpha.new_tensor(value) for name, value in metrics.items()}

    def make_model_trainer(
        self, name: str, transitions: TransitionBatch, slots: Tensor, step: StepContext
    ) -> ModelTrainer:
        """Return the trainer of the model ``name`` on a sample of the ``transitions`` at ``slots``."""
        model, rng = self.get_models()[name], step.make_generator(f"refit {name}")
        settings = model.settings
        is_validation, weights = sample_bootstrap(slots, settings.members, step.seed)
        states = transitions.next_observation if model.is_backward else transitions.observation
        dataset = ModelBatch(states, transitions.action, transitions.get_model_targets(), weights)
        indices = torch.randperm(len(slots), generator=rng, device=rng.device)[: settings.max_transitions]

        def update_model(batch: ModelBatch) -> None:
            # A smaller batch has a new size at each refit, so it is neither compiled nor captured.
            run_function = self.run_accelerated if len(batch.states) == settings.batch_size else operator.call
            run_function(self._sample_noise_and_update_model, name, batch, rng)

        score_rows = partial(self.run_accelerated, self._compute_model_scores, name)
        return ModelTrainer(
            dataset.select_rows(indices),
            is_validation[indices],
            settings.batch_size,
            update_model,
            score_rows,
            rng,
        )

    def update_model(
        self, name: str, batch: ModelBatch, reward_noise: Tensor, dropout_masks: DropoutMasks | None
    ) -> None:
        """Take one step of the model ``name`` on ``batch``, without averaging over the ranks."""
        model = self.get_models()[name]
        gradients = self._compute_model_gradients(model, batch, reward_noise, dropout_masks)
        set_gradients(model.parameters(), gradients)
        self.optimizers_by_name[name].step()

    @time_phase("refits")
    def train_backward_policy(self, step: StepContext, update_count: int) -> Metrics:
        """Take ``update_count`` steps of the backward policy, if there is one."""
        metrics: Metrics = {}
        rng = step.make_generator("backward policy")
        for _ in range(update_count if self.backward_sampler else 0):
            metrics = self.run_accelerated(self._update_backward_policy, step.replay_buffer, rng)
        return metrics

    def get_models(self) -> dict[str, DynamicsModel]:
        backward_models = {"backward_model": self.backward_sampler.model} if self.backward_sampler else {}
        return {"forward_model": self.forward_model} | backward_models

    def gather_real_transitions(self, replay_buffer: ReplayBuffer, slots: Tensor) -> TransitionBatch:
        return gather_transitions(replay_buffer, slots, 1, self.discount, self.log_alpha.dtype)

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        if not self.updates:
            return {}
        errors = compute_model_errors(
            trajectories, *(model.step_mean for model in self.get_models().values())
        )
        policy, dynamics = (
            partial(select_actions, self.actor, rng=rng),
            partial(self.forward_model.step, rng=rng),
        )
        return errors | {"dtw_ratio": compute_diversity_ratio(trajectories, policy, dynamics)}

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> StateRollouts:
        models = (partial(model.step, rng=rng) for model in self.get_models().values())
        return predict_state_rollouts(observations, actions, *models)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizers = super().build_optimizers()
        optimizers |= {name: model.build_optimizer() for name, model in self.get_models().items()}
        if self.backward_sampler:
            optimizers |= self.backward_sampler.policy.build_optimizers(self.device, self.learning_rate)
        return optimizers

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)

    def estimate_buffer_bytes(self, learning_steps: int) -> int:
        return self.buffer_capacity * self.state_dim * self.buffer.rows.element_size()

    def get_workloads(self) -> dict[str, Workload]:
        return make_workloads(self)

    def _sample_and_update(self, rng: torch.Generator, updates_actor: bool) -> Metrics:
        states = self.get_local_rows(self.buffer.sample((self.batch_size,), rng), axis=0)
        return self.update(states, self.sample_random_inputs(rng), updates_actor)

    def _sample_noise_and_update_model(self, name: str, batch: ModelBatch, rng: torch.Generator) -> None:
        mlp, row_count = self.get_models()[name].mlp, len(batch.states)
        noise = torch.randn(mlp.member_count, row_count, generator=rng, device=rng.device)
        self.update_model(name, batch, REWARD_NOISE_STD * noise, mlp.sample_dropout_masks(row_count, rng))

    def _update_backward_policy(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Metrics:
        assert self.backward_sampler is not None
        sampler = Sampler(replay_buffer, recent_count=self.distribution.backward_window)
        slots = ranks.get_local_shard(sampler.sample_indices(self.batch_size, rng))
        batch = self.gather_real_transitions(replay_buffer, slots)
        return self.backward_sampler.update_policy(
            batch.next_observation, batch.action, self.optimizers_by_name
        )

    def _compute_model_gradients(
        self, model: DynamicsModel, batch: ModelBatch, reward_noise: Tensor, masks: DropoutMasks | None
    ) -> Sequence[Tensor]:
        return torch.autograd.grad(model.compute_loss(batch, reward_noise, masks), list(model.parameters()))

    def _compute_model_scores(self, name: str, batch: ModelBatch) -> Tensor:
        with torch.no_grad():
            return self.get_models()[name].compute_validation_scores(batch)


def _reset_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Zero Adam's moments and step counts in place, so that captured graphs stay valid."""
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
