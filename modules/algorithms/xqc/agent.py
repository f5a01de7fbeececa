"""XQC's losses, update and schedule."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.batches import TransitionBatch, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.xqc.networks import NormalizedMLP, NormalizedPolicy
from modules.algorithms.xqc.reward_scaler import RewardScaler
from modules.core.acting import mark_capturable
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators, MinibatchAgent
from modules.core.optimization import (
    get_optimizer_parameters,
    make_adam,
    make_frozen_copy,
    set_gradients,
    set_learning_rate,
    soft_update,
)
from modules.core.schedules import LinearSchedule
from modules.core.workloads import UPDATE_WORKLOAD, Workload
from modules.networks.heads.returns import CategoricalReturn


class XQC(MinibatchAgent):
    """SAC from states with batch normalization, unit-norm weights and categorical critics on scaled rewards.

    Args:
        batch_size: The number of transitions in a minibatch.
        updates_per_step: The number of critic updates per environment step.
        actor_period: The number of critic updates per update of the actor and the temperature.
        learning_rate: Adam's initial learning rate for the actor, the critics and log α.
        decay_steps: The number of its own steps over which an optimizer's learning rate falls linearly to a
            tenth.
        discount: The discount factor γ. None is 1 − 5/T for the time limit T, clipped to [0.95, 0.995].
        actor_dim: The width of the actor's four hidden layers.
        critic_dim: The width of each critic's four hidden layers.
        atoms: The number of atoms of the critics' return distributions.
        max_return: The atoms span [−max_return, max_return], in units of the reward scale σ_G.
        tau: The coefficient τ of the target critics' soft update, which follows every update.
        temperature: The initial temperature α.
        target_entropy: The target entropy of the temperature loss. None is minus half the action dimension.
    """

    policy_module_names = ("actor",)
    compiled_methods = ("compute_critic_gradients", "compute_actor_gradients")
    uses_onednn_matmul = True
    critic_step_count: Tensor
    actor_step_count: Tensor

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 256,
        updates_per_step: int = 2,
        actor_period: int = 3,
        learning_rate: float = 3e-4,
        decay_steps: int = 2_000_000,
        discount: float | None = None,
        actor_dim: int = 256,
        critic_dim: int = 512,
        atoms: int = 101,
        max_return: float = 5.0,
        tau: float = 0.005,
        temperature: float = 0.01,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(1, updates_per_step=updates_per_step, actor_period=actor_period)
        validate_range(1, decay_steps=decay_steps, actor_dim=actor_dim, critic_dim=critic_dim)
        validate_range(2, batch_size=batch_size, atoms=atoms)
        validate_range(0, learning_rate=learning_rate)
        validate_range(1e-30, max_return=max_return, temperature=temperature)
        validate_range(0, 1, discount=discount, tau=tau)
        self.batch_size, self.updates_per_step, self.actor_period = batch_size, updates_per_step, actor_period
        self.learning_rate_schedule = LinearSchedule(0, decay_steps, learning_rate, learning_rate / 10)
        default_discount = min(max(1 - 5 / (spec.time_limit or math.inf), 0.95), 0.995)
        self.discount, self.tau = default_discount if discount is None else discount, tau
        self.target_entropy = -spec.actions / 2 if target_entropy is None else target_entropy
        self.returns = CategoricalReturn(max_return)
        (state_dim,) = spec.observation_shape

        self.actor = NormalizedPolicy(state_dim, actor_dim, spec.actions)
        self.critic = NormalizedMLP(2, state_dim + spec.actions, critic_dim, atoms)
        self.target_critic = make_frozen_copy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))
        self.reward_scaler = RewardScaler(self.discount)
        self.register_buffer("critic_step_count", torch.tensor(0))
        self.register_buffer("actor_step_count", torch.tensor(0))

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Sample from π if ``explore`` is set. Otherwise return tanh(μ). Both use running statistics."""
        states = observations.to(self.log_alpha.dtype)
        shape = (states.shape[0], self.spec.actions)
        noise = torch.randn(shape, generator=rng, device=rng.device) if explore else states.new_zeros(shape)
        return self.actor(states, noise)[0].float()

    def update(
        self, batch: TransitionBatch, random_inputs: RandomInputs, is_periodic_update: bool
    ) -> Metrics:
        """Step the critics on ``batch``, with scaled rewards. A periodic update also steps π and α."""
        gradients, metrics = self.compute_critic_gradients(batch, random_inputs["next_action"])
        self.step_optimizer("critic", gradients, self.critic_step_count)
        self.critic.normalize_weights()
        soft_update(self.target_critic, self.critic, self.tau)

        if not is_periodic_update:
            with torch.no_grad():  # the actor's running statistics move on every update
                self.actor.network(batch.observation, batch_statistics=True)
            return metrics
        gradients, actor_metrics = self.compute_actor_gradients(batch.observation, random_inputs["action"])
        self.step_optimizer("actor", gradients, self.actor_step_count)
        self.actor.network.normalize_weights()
        return metrics | actor_metrics

    def compute_critic_gradients(
        self, batch: TransitionBatch, noise: Tensor
    ) -> tuple[Sequence[Tensor], Metrics]:
        """Differentiate the critics' cross-entropy on ``batch``. ``noise`` samples the next actions."""
        states, actions, rewards, discounts, next_states = batch
        current_rows, next_rows = slice(len(states)), slice(len(states), None)

        with torch.no_grad():
            next_actions, next_log_probs = self.actor(next_states, noise)
            # (s, a) and (s′, a′) form one batch, so that both are normalized with the same statistics.
            pairs = torch.cat([torch.cat([states, actions], -1), torch.cat([next_states, next_actions], -1)])
            next_logits = self.target_critic(pairs, batch_statistics=True, output_rows=next_rows)
            next_q1, next_q2 = self.returns.compute_expected_return(next_logits)
            lower_logits = torch.where((next_q1 <= next_q2)[:, None], next_logits[0], next_logits[1])
            soft_rewards = rewards - discounts * self.log_alpha.exp() * next_log_probs
            targets = self.returns.compute_target(soft_rewards, discounts, lower_logits)

        logits = self.critic(pairs, batch_statistics=True, output_rows=current_rows)
        loss = self.returns.compute_loss(logits, targets).mean(1).sum()

        metrics = {
            "loss/critic": loss.detach(),
            "q": self.returns.compute_expected_return(logits.detach()).mean(),
            "boundary_mass": (targets[:, 0] + targets[:, -1]).mean(),
        }
        return torch.autograd.grad(loss, list(self.critic.parameters())), metrics

    def compute_actor_gradients(self, states: Tensor, noise: Tensor) -> tuple[Sequence[Tensor], Metrics]:
        """Differentiate the actor's and the temperature's losses at ``states``, for the action ``noise``."""
        alpha = self.log_alpha.exp()
        actions, log_probs = self.actor(states, noise, batch_statistics=True)
        q_values = self.returns.compute_expected_return(self.critic(torch.cat([states, actions], -1)))
        actor_loss = (alpha.detach() * log_probs - q_values.amin(0)).mean()

        entropy = -log_probs.detach().mean()
        temperature_loss = alpha * (entropy - self.target_entropy)

        gradients = torch.autograd.grad(actor_loss + temperature_loss, self.get_actor_parameters())
        metrics = {"loss/actor": actor_loss, "loss/temperature": temperature_loss}
        metrics |= {"alpha": alpha, "entropy": entropy}
        return gradients, {name: value.detach() for name, value in metrics.items()}

    def step_optimizer(self, name: str, gradients: Sequence[Tensor], step_count: Tensor) -> None:
        """Step the optimizer ``name`` at the learning rate for its ``step_count``, and increment that."""
        optimizer = self.optimizers_by_name[name]
        (group,) = optimizer.param_groups
        set_learning_rate(group, self.learning_rate_schedule.get_value(step_count))
        ranks.all_reduce_mean_(list(gradients))
        set_gradients(get_optimizer_parameters(optimizer), gradients)
        optimizer.step()
        step_count.add_(1)

    def write_transition(self, step: StepContext) -> None:
        super().write_transition(step)
        if not self.is_learning(step):  # otherwise run_updates records it, in the step's graph
            self.run_acting_function(self.reward_scaler.record_newest_transition, step.replay_buffer)

    def run_updates(
        self, replay_buffer: ReplayBuffer, generators: Generators, periodic_flags: Sequence[bool]
    ) -> Metrics:
        self.reward_scaler.record_newest_transition(replay_buffer)
        reward_scale = self.reward_scaler.compute_scale().to(self.log_alpha.dtype)
        metrics = {"reward_scale": reward_scale}
        for is_periodic in periodic_flags:
            with time_phase("sampling"):
                batch = self.sample_batch(replay_buffer, generators["sample"])
                random_inputs = self.sample_random_inputs(generators["update"])
            metrics |= self.update(
                batch._replace(reward=batch.reward / reward_scale), random_inputs, is_periodic
            )
        return metrics

    def sample_batch(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> TransitionBatch:
        """Sample this rank's shard of a minibatch, with unscaled rewards."""
        start_indices = ranks.get_local_shard(Sampler(replay_buffer).sample_indices(self.batch_size, rng))
        return gather_transitions(replay_buffer, start_indices, 1, self.discount, self.log_alpha.dtype)

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        """Sample this rank's policy noise for one update."""
        noise = torch.randn((2, self.batch_size, self.spec.actions), generator=rng, device=rng.device)
        return dict(zip(("action", "next_action"), ranks.get_local_shard(noise, axis=1), strict=True))

    def get_periodic_flags(self) -> tuple[bool, ...]:
        update_indices = range(self.updates, self.updates + self.updates_per_step)
        return tuple(index % self.actor_period == 0 for index in update_indices)

    def get_actor_parameters(self) -> list[nn.Parameter]:
        return [*self.actor.parameters(), self.log_alpha]

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        parameters = {"critic": list(self.critic.parameters()), "actor": self.get_actor_parameters()}
        # The rate is a tensor, so that a graph reads its current value. Fused Adam requires float32.
        rate = torch.tensor(self.learning_rate_schedule.start_value, dtype=torch.float32)
        return {name: make_adam(group, self.device, lr=rate.clone()) for name, group in parameters.items()}

    def start_executor(self) -> None:
        if ranks.get_world_size() > 1:  # BatchNorm's collective operations cannot be compiled
            self.compile_enabled = False
        super().start_executor()

    def get_workloads(self) -> dict[str, Workload]:
        return {UPDATE_WORKLOAD: super().get_workloads()[UPDATE_WORKLOAD]._replace(period=self.actor_period)}

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size}

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)
