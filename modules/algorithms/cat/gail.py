"""GAIL: TRPO on the reward of a discriminator (Ho and Ermon, arXiv 1606.03476)."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules import EnvSpec, ReplayDataModule, StepContext, get_datamodule
from datamodules.envs.episode import PolicyState, Trajectory
from datamodules.imitation import ImitationDataModule, Rollout, RolloutSource
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.cat.networks import Imitator
from modules.algorithms.trpo import TRPO
from modules.core.acting import mark_capturable
from modules.core.advantages import compute_gae
from modules.core.agent import Agent
from modules.core.metrics import Metrics
from modules.core.optimization import backward_and_step, make_adam, set_gradients
from modules.core.workloads import UPDATE_WORKLOAD, StepFunction, Workload
from modules.world.analysis import compute_standardized_diversity_ratio

FISHER_STRIDE = 5
MAX_DIVERSITY_TRAJECTORIES = 10
"""The number of DTW alignments is quadratic in it."""


class GAIL(Agent):
    """Imitates the demonstrations of ``data.demonstrations``, without the task's reward.

    Args:
        rollout_steps: The number of new agent steps for one TRPO step, over all environments.
        policy_updates: The number of TRPO steps per discriminator step. Together they are one iteration.
        hidden_dim: The width of the two hidden layers of the policy, value function and discriminator.
        initial_std: The policy's initial σ, for actions in [−1, 1].
        discount: The discount factor γ.
        gae_lambda: The λ of generalized advantage estimation.
        value_epochs: The number of passes of value regression over each rollout.
        batch_size: The number of states in a minibatch of the value function.
        value_learning_rate: Adam's learning rate for the value function.
        discriminator_learning_rate: Adam's learning rate for the discriminator.
        discriminator_entropy: The coefficient of the discriminator's entropy bonus.
        trpo: The settings of the TRPO step.
    """

    policy_module_names = ("imitator.policy", "imitator.normalizer")
    compiled_methods = ("_compute_value_gradients",)
    datamodule_class: ClassVar[type[ImitationDataModule]] = ImitationDataModule
    schedule_options: ClassVar[str] = "model.rollout_steps"

    def __init__(
        self,
        spec: EnvSpec,
        rollout_steps: int = 16_384,
        policy_updates: int = 3,
        hidden_dim: int = 64,
        initial_std: float = 1.0,
        discount: float = 0.995,
        gae_lambda: float = 0.97,
        value_epochs: int = 5,
        batch_size: int = 128,
        value_learning_rate: float = 1e-3,
        discriminator_learning_rate: float = 3e-4,
        discriminator_entropy: float = 1e-3,
        trpo: TRPO = TRPO(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(2, rollout_steps=rollout_steps)
        validate_range(1, policy_updates=policy_updates, hidden_dim=hidden_dim)
        validate_range(1, value_epochs=value_epochs, batch_size=batch_size)
        validate_range(1e-6, initial_std=initial_std)
        validate_range(0, 1, discount=discount, gae_lambda=gae_lambda)
        validate_range(
            0, value_learning_rate=value_learning_rate, discriminator_entropy=discriminator_entropy
        )
        validate_range(0, discriminator_learning_rate=discriminator_learning_rate)
        self.rollout_steps, self.policy_updates, self.trpo = rollout_steps, policy_updates, trpo
        self.hidden_dim, self.initial_std = hidden_dim, initial_std
        self.discount, self.gae_lambda = discount, gae_lambda
        self.value_epochs, self.batch_size = value_epochs, batch_size
        self.learning_rates = {"value": value_learning_rate, "discriminator": discriminator_learning_rate}
        self.discriminator_entropy = discriminator_entropy
        (state_dim,) = spec.observation_shape
        self.imitator = Imitator(state_dim, state_dim, spec.actions, hidden_dim, initial_std)

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Sample the policy if ``explore`` is set, else use its mean."""
        if explore:
            return self.imitator.sample_actions(observations, rng).clamp(-1, 1)
        return self.imitator.compute_mean_actions(observations).clamp(-1, 1).float()

    def select_rollout_source(self) -> RolloutSource:
        """Return the source of the next rollout."""
        return RolloutSource.TASK

    def get_network_name(self, source: RolloutSource) -> str:
        """Return the name of the :class:`Imitator` that acts in the rollouts of ``source``."""
        return "imitator"

    def sample_actions(self, source: RolloutSource, observations: Tensor, rng: torch.Generator) -> Tensor:
        """Sample unclipped actions for the ``observations`` of a rollout from ``source``."""
        imitator = getattr(self, self.get_network_name(source))
        return self.run_acting_function(imitator.sample_actions, observations, rng)

    def is_learning(self, step: StepContext) -> bool:
        data = self._get_data()
        return data.rollout is not None and data.source is not RolloutSource.GENERATION

    def learn(self, step: StepContext) -> Metrics:
        """Learn from the rollout that ``step`` has completed."""
        data = self._get_data()
        assert data.rollout is not None
        name, expert_pairs = self.get_network_name(data.source), torch.from_numpy(data.get_expert_pairs())
        metrics = self.learn_from_rollout(name, data.rollout, expert_pairs, step.make_generator("update"))
        prefix = "" if data.source is RolloutSource.TASK else f"{name}/"
        return {prefix + key: value for key, value in metrics.items()}

    @time_phase("updates")
    def learn_from_rollout(
        self, name: str, rollout: Rollout, expert_pairs: Tensor, rng: torch.Generator
    ) -> Metrics:
        """Update the imitator ``name``. Its first ``rollout`` trains only the discriminator."""
        imitator, metrics = getattr(self, name), {}
        reference = imitator.policy.log_std
        observations, actions = rollout.observations.to(reference), rollout.actions.to(reference)
        if rollout.rollout_index:
            metrics = self.update_policy(name, observations, actions, rollout.not_done.to(self.device), rng)
        else:
            imitator.normalizer.update_statistics(observations[:-1].flatten(0, 1))
        if rollout.rollout_index % self.policy_updates == 0:
            policy_pairs = imitator.make_pairs(observations[:-1], actions).flatten(0, 1)
            indices = torch.randint(len(expert_pairs), (len(policy_pairs),), generator=rng, device=rng.device)
            metrics["loss/discriminator"] = self.run_accelerated(
                self.update_discriminator, name, policy_pairs, expert_pairs.to(reference)[indices]
            )
        self.updates += 1
        return metrics

    def update_policy(
        self, name: str, observations: Tensor, actions: Tensor, not_done: Tensor, rng: torch.Generator
    ) -> Metrics:
        """Take one TRPO step of the imitator ``name`` on a rollout's fields, and fit its value function."""
        imitator = getattr(self, name)
        with torch.no_grad():
            inputs = imitator.normalize_observations(observations)
            rewards, values = imitator.compute_rewards(observations[:-1], actions), imitator.value(inputs)
            advantages = self.run_accelerated(
                compute_gae, rewards, values.squeeze(-1), not_done, self.discount, self.gae_lambda
            ).flatten()
        value_targets = advantages + values[:-1].flatten()
        advantages = (advantages - advantages.mean()) / advantages.std().clamp_min(1e-8)
        inputs, actions = inputs[:-1].flatten(0, 1), actions.flatten(0, 1)
        kl = self.trpo.step(imitator.policy, inputs, actions, advantages, fisher_stride=FISHER_STRIDE)

        # The statistics change after the TRPO step, which needs the distribution that sampled the actions.
        imitator.normalizer.update_statistics(observations[:-1].flatten(0, 1))
        inputs = imitator.normalize_observations(observations[:-1].flatten(0, 1))
        for _ in range(self.value_epochs):
            value_loss = self.run_accelerated(self.fit_value, name, inputs, value_targets, rng)
        std = imitator.policy.log_std.detach().exp().mean()
        return {"loss/value": value_loss, "kl": kl, "policy_std": std, "imitation_reward": rewards.mean()}

    def fit_value(self, name: str, inputs: Tensor, targets: Tensor, rng: torch.Generator) -> Tensor:
        """Train the value function of ``name`` for one pass over ``inputs``. Return the last loss."""
        value, optimizer = getattr(self, name).value, self.optimizers_by_name[f"{name}.value"]
        parameters = list(value.parameters())
        for indices in torch.randperm(len(inputs), generator=rng, device=rng.device).split(self.batch_size):
            gradients, loss = self._compute_value_gradients(value, parameters, inputs, targets, indices)
            set_gradients(parameters, gradients)
            optimizer.step()
        return loss

    def update_discriminator(self, name: str, policy_pairs: Tensor, expert_pairs: Tensor) -> Tensor:
        """Take one step of the discriminator of ``name`` on both sets of pairs, and return its loss."""
        discriminator = getattr(self, name).discriminator
        discriminator.normalizer.update_statistics(torch.cat([policy_pairs, expert_pairs]))
        loss = discriminator.compute_loss(policy_pairs, expert_pairs, self.discriminator_entropy)
        backward_and_step(loss, self.optimizers_by_name[f"{name}.discriminator"])
        return loss.detach()

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        return self.compute_diversity("policy", [trajectory.observations for trajectory in trajectories])

    def compute_diversity(self, name: str, trajectories: Sequence[Tensor]) -> dict[str, float]:
        """Return the metric ``diversity/NAME`` of the states in ``trajectories``, if it is defined."""
        experts = [torch.from_numpy(episode.states) for episode in self._get_data().demonstrations]
        with suppress(ValueError):
            ratio = compute_standardized_diversity_ratio(
                trajectories[:MAX_DIVERSITY_TRAJECTORIES], experts[:MAX_DIVERSITY_TRAJECTORIES]
            )
            return {f"diversity/{name}": ratio}
        return {}

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            f"{name}.{network}": make_adam(imitator.get_submodule(network).parameters(), self.device, lr=rate)
            for name, imitator in self.named_children()
            for network, rate in self.learning_rates.items()
        }

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)

    def validate_datamodule(self, data: ReplayDataModule, world_size: int = 1) -> None:
        if not isinstance(data, self.datamodule_class):
            raise UserError(
                f"{type(self).__name__} requires datamodules.imitation.{self.datamodule_class.__name__}."
            )
        super().validate_datamodule(data, world_size)
        if self.rollout_steps % data.env_count:
            raise UserError(
                f"model.rollout_steps={self.rollout_steps} must be a multiple of "
                f"data.env_count={data.env_count}."
            )

    def validate_training_settings(self, steps: int, data_options: dict[str, Any]) -> None:
        ImitationDataModule.require_dataset_id(data_options["demonstrations"])
        rollout_count = self.count_rollouts_to_first_update()
        if steps < (min_steps := rollout_count * self.rollout_steps * self.spec.env_steps_per_action):
            raise UserError(
                f"steps={steps} ends before the evaluated policy's first update, which takes at least "
                f"{min_steps}. Increase steps, or reduce {self.schedule_options}."
            )

    def count_rollouts_to_first_update(self) -> int:
        """Return the minimum number of rollouts up to the first TRPO step of ``imitator``."""
        return 2

    def estimate_buffer_bytes(self, learning_steps: int) -> int:
        """Return the size of one rollout of float32 observations and actions."""
        return 4 * self.rollout_steps * (self.spec.observation_shape[0] + 2 * self.spec.actions)

    def get_workloads(self) -> dict[str, Workload]:
        """Return the update from one rollout, whose discriminator step recurs every ``policy_updates``."""

        def prepare_updates(step: StepContext) -> StepFunction:
            rng, env_count = step.make_generator("rollout"), 16
            length, state_dim = -(-self.rollout_steps // env_count), self.spec.observation_shape[0]
            observations = torch.randn(length + 1, env_count, state_dim, generator=rng, device=rng.device)
            actions = self.imitator.sample_actions(observations[:-1], rng)
            pairs, indices = self.imitator.make_pairs(observations[1:], actions).flatten(0, 1), count(1)
            fields = observations, actions, torch.ones_like(actions[..., 0], dtype=torch.bool)
            return lambda step: self.learn_from_rollout(
                "imitator", Rollout(next(indices), *fields), pairs, step.make_generator("update")
            )

        workload = Workload(
            prepare_updates, lambda budget: budget.learning / self.rollout_steps, period=self.policy_updates
        )
        return {UPDATE_WORKLOAD: workload}

    def _compute_value_gradients(
        self,
        value: nn.Module,
        parameters: list[nn.Parameter],
        inputs: Tensor,
        targets: Tensor,
        indices: Tensor,
    ) -> tuple[Sequence[Tensor], Tensor]:
        loss = functional.mse_loss(value(inputs[indices]).squeeze(-1), targets[indices])
        return torch.autograd.grad(loss, parameters), loss.detach()

    def _get_data(self) -> ImitationDataModule:
        data = get_datamodule(self.trainer)
        assert isinstance(data, ImitationDataModule)
        return data
