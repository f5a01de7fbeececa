"""Soft Actor-Critic from states, as MBPO and BMPO use it."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.batches import TransitionBatch, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.core.acting import mark_capturable
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators, MinibatchAgent
from modules.core.optimization import (
    clip_and_step,
    get_optimizer_parameters,
    get_unique_parameters,
    make_adam,
    make_frozen_copy,
    set_gradients,
    soft_update,
)
from modules.networks.heads.actor_critic import ClippedGaussianPolicy, TwinCritic
from modules.networks.initializers import init_xavier_
from modules.world.inference import select_actions
from modules.world.model_buffer import pack_transitions, unpack_transitions


class SACLearner(Protocol):
    """The attributes of an agent that :func:`compute_sac_losses` reads."""

    actor: ClippedGaussianPolicy
    critic: TwinCritic
    target_critic: TwinCritic
    log_alpha: nn.Parameter
    target_entropy: float


def compute_sac_losses(
    agent: SACLearner,
    batch: TransitionBatch,
    actor_inputs: Tensor,
    next_actor_inputs: Tensor,
    random_inputs: RandomInputs,
) -> tuple[Tensor, Metrics]:
    """Return the sum of SAC's three losses, and metrics. Each has a gradient for its own parameters only.

    Args:
        agent: The networks, the temperature and the target entropy.
        batch: The transitions, whose observations are the critics' inputs.
        actor_inputs: The actor's inputs at s, [B, features].
        next_actor_inputs: The actor's inputs at s′.
        random_inputs: The actor's standard normal noise, [B, A], as ``action`` and ``next_action``.
    """
    states, actions, rewards, discounts, next_states = batch
    alpha = agent.log_alpha.detach().exp()

    with torch.no_grad():
        next_actions, next_log_probs = agent.actor(next_actor_inputs, random_inputs["next_action"])
        target_q = agent.target_critic(next_states, next_actions).amin(0)
        target_values = target_q - alpha * next_log_probs
        targets = rewards + discounts * target_values
    q_values = agent.critic(states, actions)
    critic_loss = (q_values - targets).square().mean(1).sum() / 2

    policy_actions, log_probs = agent.actor(actor_inputs, random_inputs["action"])
    policy_q = agent.critic(states, policy_actions, frozen=True).amin(0)
    actor_loss = (alpha * log_probs - policy_q).mean()

    entropy = -log_probs.detach().mean()
    temperature_loss = agent.log_alpha * (entropy - agent.target_entropy)

    metrics = {"loss/critic": critic_loss, "loss/actor": actor_loss, "loss/temperature": temperature_loss}
    metrics |= {"q": q_values.mean(), "alpha": alpha, "entropy": entropy}
    return critic_loss + actor_loss + temperature_loss, metrics


class StateSAC(MinibatchAgent):
    """SAC from states. One optimizer step on each minibatch updates the actor, critics and temperature.

    Args:
        batch_size: The number of transitions in a minibatch.
        updates_per_step: The number of updates per agent step.
        learning_rate: Adam's learning rate for the actor, the critics and log α.
        discount: The discount factor γ.
        hidden_dim: The width of the two hidden layers of the actor and of each critic.
        tau: The coefficient τ of the target critics' soft update, which follows every update.
        target_entropy: The target entropy of the temperature loss. None is minus the action dimension.
    """

    policy_module_names = ("actor",)
    compiled_methods = ("compute_gradients",)
    uses_onednn_matmul = True

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 256,
        updates_per_step: int = 1,
        learning_rate: float = 3e-4,
        discount: float = 0.99,
        hidden_dim: int = 256,
        tau: float = 0.005,
        target_entropy: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(1, batch_size=batch_size, updates_per_step=updates_per_step, hidden_dim=hidden_dim)
        validate_range(0, learning_rate=learning_rate)
        validate_range(0, 1, discount=discount, tau=tau)
        self.batch_size, self.updates_per_step = batch_size, updates_per_step
        self.learning_rate, self.hidden_dim = learning_rate, hidden_dim
        self.discount, self.tau = discount, tau
        self.target_entropy = -spec.actions if target_entropy is None else target_entropy
        (self.state_dim,) = spec.observation_shape

        self.actor = ClippedGaussianPolicy(
            self.state_dim, hidden_dim, spec.actions, init_xavier_, exact_log_density=True
        )
        self.critic = TwinCritic(self.state_dim, hidden_dim, spec.actions, nn.init.xavier_uniform_)
        self.target_critic = make_frozen_copy(self.critic)
        self.log_alpha = nn.Parameter(torch.zeros(()))

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Sample from π if ``explore`` is set. Otherwise return tanh(μ)."""
        states = observations.to(self.log_alpha.dtype)
        return select_actions(self.actor, states, rng if explore else None).float()

    def compute_loss(self, batch: TransitionBatch, random_inputs: RandomInputs) -> tuple[Tensor, Metrics]:
        """Return SAC's summed losses on ``batch``, whose states are the inputs of actor and critics."""
        return compute_sac_losses(self, batch, batch.observation, batch.next_observation, random_inputs)

    def update(self, batch: Tensor, random_inputs: RandomInputs, is_periodic_update: bool) -> Metrics:
        """Take one SAC step on ``batch``, which holds packed transitions: [B, 2·O + A + 2]."""
        metrics = self.backpropagate_loss(batch, random_inputs)
        gradient_norm = clip_and_step(self.optimizers_by_name["sac"])
        soft_update(self.target_critic, self.critic, self.tau)
        return metrics | {"grad_norm": gradient_norm}

    def run_updates(
        self, replay_buffer: ReplayBuffer, generators: Generators, periodic_flags: Sequence[bool]
    ) -> Metrics:
        with time_phase("sampling"):
            batches = ranks.get_local_shard(self.sample_batches(replay_buffer, generators["sample"]), axis=1)
            all_random_inputs = self.sample_random_inputs(generators["update"])
        for batch, random_inputs in zip(batches, all_random_inputs, strict=True):
            metrics = self.update(batch, random_inputs, is_periodic_update=True)
        return metrics

    def backpropagate_loss(self, batch: Tensor, random_inputs: RandomInputs) -> Metrics:
        """Set each trained parameter's ``grad`` to the gradient of :meth:`compute_loss`."""
        parameters = get_optimizer_parameters(self.optimizers_by_name["sac"])
        gradients, metrics = self.compute_gradients(batch, random_inputs, parameters)
        set_gradients(parameters, gradients)
        return metrics

    def compute_gradients(
        self, batch: Tensor, random_inputs: RandomInputs, parameters: list[nn.Parameter]
    ) -> tuple[Sequence[Tensor], Metrics]:
        """Differentiate the loss on the packed ``batch``. Both passes compile into one function."""
        loss, metrics = self.compute_loss(unpack_transitions(batch, self.state_dim), random_inputs)
        detached_metrics = {name: value.detach() for name, value in metrics.items()}
        return torch.autograd.grad(loss, parameters), detached_metrics

    def sample_random_inputs(self, rng: torch.Generator) -> list[RandomInputs]:
        """Sample this rank's policy noise for each update of one step."""
        shape = (self.updates_per_step, 2, self.batch_size, self.spec.actions)
        noises = ranks.get_local_shard(torch.randn(shape, generator=rng, device=rng.device), axis=2)
        return [{"action": noise[0], "next_action": noise[1]} for noise in noises]

    def sample_batches(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Tensor:
        """Sample the packed minibatches of one step: [updates, B, 2·O + A + 2]."""
        return self.sample_real_batches(replay_buffer, self.batch_size, rng)

    def sample_real_batches(
        self, replay_buffer: ReplayBuffer, row_count: int, rng: torch.Generator
    ) -> Tensor:
        """Sample ``row_count`` packed transitions from ``replay_buffer`` for each update of one step."""
        start_indices = Sampler(replay_buffer).sample_indices(self.updates_per_step * row_count, rng)
        rows = pack_transitions(self.gather_real_transitions(replay_buffer, start_indices))
        return rows.unflatten(0, (self.updates_per_step, row_count))

    def gather_real_transitions(self, replay_buffer: ReplayBuffer, start_indices: Tensor) -> TransitionBatch:
        return gather_transitions(replay_buffer, start_indices, 1, self.discount, self.log_alpha.dtype)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        parameters = [*get_unique_parameters(self.actor, self.critic), self.log_alpha]
        return {"sac": make_adam(parameters, self.device, lr=self.learning_rate)}

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size}

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)
