"""A method of your own: TD3 from states (Fujimoto et al., arXiv 1802.09477).

python -m benchmarks.train --method examples/td3.yaml --task pendulum
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ranks
from datamodules.replay.batches import TransitionBatch, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from modules import MinibatchAgent, mark_capturable
from modules.core.optimization import backward_and_step, make_adam, make_frozen_copy, soft_update


def build_mlp(input_dim: int, hidden_dim: int, output_dim: int) -> nn.Sequential:
    hidden_layers = nn.Linear(input_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, hidden_dim), nn.ReLU()
    return nn.Sequential(*hidden_layers, nn.Linear(hidden_dim, output_dim))


def compute_q_values(critics: nn.ModuleList, states: Tensor, actions: Tensor) -> Tensor:
    """Return the value of each of ``critics`` for ``states`` and ``actions``: [critics, B]."""
    inputs = torch.cat([states, actions], dim=-1)
    return torch.stack([critic(inputs).squeeze(-1) for critic in critics])


class TD3(MinibatchAgent):
    """Twin critics, delayed policy updates and target policy smoothing.

    Args:
        batch_size: The number N of transitions in a minibatch.
        learning_rate: Adam's learning rate for the actor and the critics.
        discount: The discount factor γ.
        hidden_dim: The width of each network's two hidden layers.
        tau: The coefficient τ of the target networks' soft update.
        policy_delay: The number d of critic updates per update of the actor and the targets.
        exploration_noise: The standard deviation σ of the noise on a training action.
        target_noise: The standard deviation σ̃ of the noise on a target action.
        target_noise_clip: The bound c of that noise.
    """

    policy_module_names = ("actor",)

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 256,
        learning_rate: float = 3e-4,
        discount: float = 0.99,
        hidden_dim: int = 256,
        tau: float = 0.005,
        policy_delay: int = 2,
        exploration_noise: float = 0.1,
        target_noise: float = 0.2,
        target_noise_clip: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.discount, self.tau, self.policy_delay = discount, tau, policy_delay
        self.exploration_noise = exploration_noise
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip

        (state_dim,) = spec.observation_shape
        self.actor = nn.Sequential(*build_mlp(state_dim, hidden_dim, spec.actions), nn.Tanh())
        self.critics = nn.ModuleList(build_mlp(state_dim + spec.actions, hidden_dim, 1) for _ in range(2))
        self.target_actor = make_frozen_copy(self.actor)
        self.target_critics = make_frozen_copy(self.critics)

    @mark_capturable
    def act(
        self, observations: Tensor, rng: torch.Generator, explore: bool, policy_states: Sequence[dict] = ()
    ) -> Tensor:
        """Return π(s), plus ε ~ N(0, σ) if ``explore``."""
        actions = self.actor(observations.to(self.dtype))
        if explore:
            noise = torch.randn(actions.shape, generator=rng, device=rng.device)
            actions = (actions + self.exploration_noise * noise).clamp(-1, 1)
        return actions.float()

    def update(
        self, batch: TransitionBatch, random_inputs: dict[str, Tensor], is_periodic_update: bool
    ) -> dict[str, Tensor]:
        """Update the critics and, if ``is_periodic_update``, the actor and the targets: Algorithm 1."""
        states, actions, rewards, discounts, next_states = batch

        with torch.no_grad():
            noise = self.target_noise * random_inputs["target_noise"]
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (self.target_actor(next_states) + noise).clamp(-1, 1)
            next_values = compute_q_values(self.target_critics, next_states, next_actions).amin(0)
            targets = rewards + discounts * next_values
        q_values = compute_q_values(self.critics, states, actions)
        critic_loss = (q_values - targets).square().mean(1).sum()
        backward_and_step(critic_loss, self.optimizers_by_name["critics"])
        metrics = {"loss/critic": critic_loss, "q": q_values.mean()}

        if is_periodic_update:
            actor_loss = -compute_q_values(self.critics[:1], states, self.actor(states)).mean()
            backward_and_step(actor_loss, self.optimizers_by_name["actor"])
            soft_update(self.target_critics, self.critics, self.tau)
            soft_update(self.target_actor, self.actor, self.tau)
            metrics["loss/actor"] = actor_loss
        return metrics

    def sample_and_update(
        self, replay_buffer: ReplayBuffer, generators: dict[str, torch.Generator], is_periodic: bool
    ) -> dict[str, Tensor]:
        """Sample the same minibatch and noise on every rank, and update on this rank's shard of them."""
        indices = self.make_sampler(replay_buffer).sample_indices(self.batch_size, generators["sample"])
        batch = gather_transitions(
            replay_buffer, ranks.get_local_shard(indices), 1, self.discount, self.dtype
        )
        rng = generators["update"]
        noise = torch.randn(self.batch_size, self.spec.actions, generator=rng, device=rng.device)
        return self.update(batch, {"target_noise": ranks.get_local_shard(noise)}, is_periodic)

    def get_periodic_flags(self) -> tuple[bool, ...]:
        """Return one flag for the step's one update, which is set on every d-th."""
        return ((self.updates + 1) % self.policy_delay == 0,)

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "actor": make_adam(self.actor.parameters(), self.device, lr=self.learning_rate),
            "critics": make_adam(self.critics.parameters(), self.device, lr=self.learning_rate),
        }

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size}
