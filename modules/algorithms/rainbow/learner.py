"""Rainbow's update, and the sampling of its minibatches."""

import torch
from torch import Tensor, nn

from datamodules import ranks
from datamodules.replay.batches import SequenceBatch, TransitionBatch, gather_sequences, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.priorities import compute_importance_weights
from datamodules.replay.samplers import Sampler
from datamodules.runtime.profiling import time_phase
from modules.algorithms.rainbow.annealing import Annealing
from modules.algorithms.rainbow.batch import Batch, select_actions
from modules.algorithms.rainbow.next_outputs import compute_next_outputs
from modules.algorithms.rainbow.priorities import Priorities
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators
from modules.core.optimization import backward_and_step, get_unique_parameters, soft_update
from modules.core.pixel_agent import PixelAgent, compute_latent_std
from modules.networks.heads.dueling import DuelingHead
from modules.networks.heads.returns import CategoricalReturn, ScalarReturn


class RainbowLearner(PixelAgent):
    """The update of :class:`Rainbow`, which builds the networks and declares the options."""

    gpu_compiled_methods = ("compute_rl_losses", "_gather_experience")

    head: DuelingHead
    q_target: nn.ModuleList | None
    returns: CategoricalReturn | ScalarReturn
    noise: Tensor
    importance_exponent: Tensor
    updates_since_reset: Tensor
    annealing: Annealing
    priorities: Priorities
    batch_size: int
    discount: float
    return_steps: int
    max_return_steps: int
    bootstrap_offset: int
    double_q: bool
    one_next_view: bool
    max_gradient_norm: float | None
    target_period: int
    target_tau: float
    encoder_tau: float

    def update(
        self, batch: Batch, random_inputs: RandomInputs, is_periodic_update: bool
    ) -> tuple[Metrics, Tensor]:
        """Take one gradient step. Return the metrics and the transitions' new priorities."""
        noise = random_inputs["noise"].to(self.noise.dtype)
        z, losses, divergences, metrics = self.compute_rl_losses(batch, noise, random_inputs)
        if batch.windows is not None:
            auxiliary_losses, auxiliary_metrics = self.compute_auxiliary_losses(
                z, batch.windows, batch.weights, random_inputs
            )
            losses, metrics = losses + auxiliary_losses, metrics | auxiliary_metrics
            self.update_targets(self.encoder_tau)  # before the optimizer step, so they lag by one update
        loss = (batch.weights * losses).mean()
        optimizer = self.optimizers_by_name["all"]
        grad_norm = backward_and_step(loss, optimizer, self._get_clip_groups(), self.max_gradient_norm)

        self.noise.copy_(noise)
        if is_periodic_update and self.q_target is not None:
            soft_update(self.q_target, self._get_q_network(), self.target_tau)
        priorities = self.priorities.compute_priorities(losses, divergences)
        return metrics | {"loss/total": loss.detach(), "grad_norm": grad_norm}, priorities

    def compute_rl_losses(
        self, batch: Batch, noise: Tensor, random_inputs: RandomInputs
    ) -> tuple[Tensor, Tensor, Tensor, Metrics]:
        """Return the latents, each transition's loss, its divergence from the target, and the metrics."""
        target = self.compute_td_target(batch.transitions, noise, random_inputs)
        z = self.representation.encode(batch.transitions.observation, random_inputs["online"])
        outputs = select_actions(self.head(z, noise), batch.transitions.action)
        losses = self.returns.compute_loss(outputs, target)
        metrics = {
            "loss/rl": (batch.weights * losses.detach()).mean(),
            "q": self.returns.compute_expected_return(outputs.detach()).mean(),
            "latent_std": compute_latent_std(z),
        }
        return z, losses, self.returns.compute_divergence(outputs.detach(), target), metrics

    @torch.no_grad()
    def compute_td_target(self, batch: TransitionBatch, noise: Tensor, random_inputs: RandomInputs) -> Tensor:
        """Return the n-step target. The online network selects the action that the target evaluates."""
        views = random_inputs["value"], random_inputs["value" if self.one_next_view else "choice"]
        next_observation, noises = batch.next_observation, (self.noise, noise)
        target_outputs, online_outputs = compute_next_outputs(
            self.representation, self.head, self.q_target, next_observation, views, noises, self.double_q
        )
        next_action = self.returns.compute_expected_return(online_outputs).argmax(1)
        return self.returns.compute_target(
            batch.reward, batch.discount, select_actions(target_outputs, next_action)
        )

    def get_periodic_flags(self) -> tuple[bool, ...]:
        update_indices = range(self.updates, self.updates + self.updates_per_step)
        return tuple(index % self.target_period == 0 for index in update_indices)

    def sample_and_update(
        self, replay_buffer: ReplayBuffer, generators: Generators, is_periodic: bool
    ) -> Metrics:
        with time_phase("sampling"):
            sampler = self.make_sampler(replay_buffer)
            starts = sampler.sample_indices(self.batch_size, generators["sample"], self.priorities.stratified)
            batch = self.gather_batch(replay_buffer, starts)
            random_inputs = self.sample_random_inputs(generators["update"])
        metrics, priorities = self.update(batch, random_inputs, is_periodic)
        self.priorities.write_priorities(replay_buffer, starts, priorities)
        if self.annealing.is_enabled:
            n_step, discount = self._compute_return_schedule()
            metrics |= {
                "return_steps": n_step.to(self.noise.dtype),
                "discount": discount.to(self.noise.dtype),
            }
            self.updates_since_reset.add_(1)
        return metrics

    def gather_batch(self, replay_buffer: ReplayBuffer, starts: Tensor) -> Batch:
        """Return this rank's shard of the minibatch that begins at the slots ``starts``."""
        weights = compute_importance_weights(replay_buffer, starts, self.importance_exponent)
        transitions, windows = self._gather_experience(replay_buffer, ranks.get_local_shard(starts))
        return Batch(transitions, windows, ranks.get_local_shard(weights).to(self.noise.dtype))

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        def sample_inputs(batch_size: int, rng: torch.Generator) -> RandomInputs:
            inputs: RandomInputs = {"noise": torch.randn(self.noise.shape, generator=rng, device=rng.device)}
            for purpose in ("online", "choice", "value"):
                inputs[purpose] = self.representation.augmentation.sample_params((batch_size,), rng)
            return inputs | self.sample_objective_inputs(batch_size, rng)

        return ranks.sample_local_shard(sample_inputs, self.batch_size, rng)

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size}

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        # The margin of the authors' code. max(n, K) would suffice.
        return Sampler(
            replay_buffer,
            sequence_length=self.max_return_steps + self.horizon + 3,
            allow_episode_crossing=True,
            prioritized=True,
        )

    def _gather_experience(
        self, replay_buffer: ReplayBuffer, starts: Tensor
    ) -> tuple[TransitionBatch, SequenceBatch | None]:
        n_step, discount = (
            self._compute_return_schedule() if self.annealing.is_enabled else (None, self.discount)
        )
        transitions = gather_transitions(
            replay_buffer,
            starts,
            self.max_return_steps,
            discount,
            self.noise.dtype,
            n_step,
            self.bootstrap_offset,
        )
        windows = gather_sequences(replay_buffer, starts, self.sequence_horizon) if self.objectives else None
        return transitions, windows

    def _compute_return_schedule(self) -> tuple[Tensor, Tensor]:
        return self.annealing.compute_return_schedule(
            self.updates_since_reset, self.return_steps, self.discount
        )

    def _get_clip_groups(self) -> list[list[nn.Parameter]]:
        dynamics_models = self.representation.forward_model, self.representation.backward_model
        return [
            get_unique_parameters(self._get_q_network(), *self.objectives.values()),
            *(list(model.parameters()) for model in dynamics_models if model is not None),
        ]

    def _get_q_network(self) -> nn.ModuleList:
        return nn.ModuleList([self.representation.encoder, self.head])
