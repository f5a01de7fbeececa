"""Stochastic Latent Actor-Critic."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext, TrainingPhase
from datamodules.envs.episode import PolicyState
from datamodules.replay.batches import TransitionBatch
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.histories import HistoryBatch
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.slac.batch import Batch, BatchLayout
from modules.algorithms.slac.model import LatentModel, Posterior
from modules.algorithms.slac.rollouts import predict_frames
from modules.algorithms.state_sac import compute_sac_losses
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators, MinibatchAgent
from modules.core.optimization import (
    backward_and_step,
    get_unique_parameters,
    make_adam,
    make_frozen_copy,
    soft_update,
)
from modules.core.recurrence import RecurrentState, act_recurrently
from modules.core.workloads import Workload
from modules.networks.heads.actor_critic import ClippedGaussianPolicy, TwinCritic
from modules.networks.initializers import init_xavier_
from modules.world.frame_rollouts import FrameRollouts
from modules.world.inference import select_actions

PRETRAINING_PHASE = "pretraining"


class SLAC(MinibatchAgent):
    """SAC whose critics see the latent of a sequential model, and whose actor sees recent frames' features.

    Args:
        batch_size: The number of windows in a minibatch. The last transition of each trains SAC.
        model_batch_size: The number of those windows that train the model.
        sequence_length: The number of transitions in a window, and of frames in the actor's input.
        pretraining_updates: The number of updates of the model alone, at the end of the warm-up.
        updates_per_step: The number of updates of all networks per agent step.
        model_learning_rate: Adam's learning rate for the model.
        sac_learning_rate: Adam's learning rate for the actor, the critics and log α.
        discount: The discount γ per agent step.
        tau: The coefficient τ of the target critics' soft update, which follows every update.
        target_entropy: The target entropy of the temperature loss. None is minus the action dimension.
        decoder_variance: The variance of the likelihood of a pixel, whose range is [0, 1].
        filters: The number of channels of the first convolution. Each of the next three doubles it.
        feature_dim: The size of a frame's features e.
        z1_dim: The size of the latent z¹.
        z2_dim: The size of the latent z².
        model_hidden_dim: The width of the two hidden layers of each of the model's MLPs.
        hidden_dim: The width of the two hidden layers of the actor and of each critic.
        stochastic_evaluation: Whether evaluation samples the policy, as the authors' does, or takes tanh(μ).
        bfloat16: Whether an update's feature maps are bfloat16 on a GPU. Weights and latents stay float32.
    """

    policy_module_names = ("model.encoder", "actor")
    gpu_compiled_methods = ("compute_model_loss", "compute_sac_loss")
    uses_onednn_matmul = True
    is_recurrent = True

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 256,
        model_batch_size: int = 32,
        sequence_length: int = 8,
        pretraining_updates: int = 100_000,
        updates_per_step: int = 1,
        model_learning_rate: float = 1e-4,
        sac_learning_rate: float = 3e-4,
        discount: float = 0.99,
        tau: float = 0.005,
        target_entropy: float | None = None,
        decoder_variance: float = 0.1,
        filters: int = 32,
        feature_dim: int = 256,
        z1_dim: int = 32,
        z2_dim: int = 256,
        model_hidden_dim: int = 256,
        hidden_dim: int = 256,
        stochastic_evaluation: bool = False,
        bfloat16: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=True, discrete=False)
        validate_range(1, model_batch_size=model_batch_size, sequence_length=sequence_length)
        validate_range(1, batch_size=batch_size, updates_per_step=updates_per_step, filters=filters)
        validate_range(1, feature_dim=feature_dim, z1_dim=z1_dim, z2_dim=z2_dim)
        validate_range(1, model_hidden_dim=model_hidden_dim, hidden_dim=hidden_dim)
        validate_range(0, model_learning_rate=model_learning_rate, sac_learning_rate=sac_learning_rate)
        validate_range(0, pretraining_updates=pretraining_updates)
        validate_range(0, 1, discount=discount, tau=tau)
        validate_range(1e-12, decoder_variance=decoder_variance)
        if model_batch_size > batch_size:
            raise UserError(
                f"model_batch_size={model_batch_size} exceeds batch_size={batch_size}, which includes it."
            )
        self.batch_size, self.model_batch_size = batch_size, model_batch_size
        self.sequence_length, self.pretraining_updates = sequence_length, pretraining_updates
        self.model_learning_rate, self.sac_learning_rate = model_learning_rate, sac_learning_rate
        self.updates_per_step, self.discount, self.tau = updates_per_step, discount, tau
        self.target_entropy = -spec.actions if target_entropy is None else target_entropy
        self.stochastic_evaluation, self.use_bfloat16 = stochastic_evaluation, bfloat16

        self.model = LatentModel(
            spec, filters, feature_dim, z1_dim, z2_dim, model_hidden_dim, decoder_variance
        )
        actor_input_dim = sequence_length * feature_dim + (sequence_length - 1) * spec.actions
        self.actor = ClippedGaussianPolicy(
            actor_input_dim, hidden_dim, spec.actions, init_xavier_, exact_log_density=True
        )
        self.critic = TwinCritic(self.model.latent_dim, hidden_dim, spec.actions, nn.init.xavier_uniform_)
        self.target_critic = make_frozen_copy(self.critic)
        self.log_alpha = nn.Parameter(torch.zeros(()))

    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Select actions from each episode's last frames and actions, which ``policy_states`` hold."""
        initial_state = {
            "frames": observations.new_zeros(self.sequence_length, *observations.shape[1:]),
            "actions": self.log_alpha.new_zeros(self.sequence_length - 1, self.spec.actions),
        }
        return act_recurrently(self, self._act_step, initial_state, observations, rng, explore, policy_states)

    def compute_model_loss(self, windows: HistoryBatch, noise: Tensor) -> tuple[Tensor, Metrics, Posterior]:
        """Return the model's loss on ``windows``, its metrics, and the detached posterior for ``noise``."""
        posterior = self.model.sample_history_posterior(windows, noise)
        loss, metrics = self.model.compute_loss(windows, posterior)
        return loss, metrics, Posterior(*(field.detach() for field in posterior))

    def compute_sac_loss(
        self, batch: Batch, model_posterior: Posterior, random_inputs: RandomInputs
    ) -> tuple[Tensor, Metrics]:
        """Return SAC's summed losses on the last transitions of ``batch``, and their metrics.

        ``model_posterior`` is that of the first group of windows. The other's is sampled without gradients.
        """
        posteriors = [model_posterior]
        with torch.no_grad():
            for windows, noise in zip(batch[1:], random_inputs["latents"][1:], strict=True):
                posteriors.append(self.model.sample_history_posterior(windows, noise))
        features = torch.cat([posterior.features for posterior in posteriors], dim=1)
        latents = torch.cat([posterior.latents[-2:] for posterior in posteriors], dim=1)
        actions = torch.cat([windows.previous_actions[1:] for windows in batch], dim=1)
        rewards = torch.cat([windows.rewards[-1] for windows in batch])
        discounts = self.discount * torch.cat([~windows.terminal for windows in batch]).to(rewards.dtype)

        transitions = TransitionBatch(latents[0], actions[-1], rewards, discounts, latents[1])
        actor_inputs = make_actor_inputs(features[:-1], actions[:-1])
        next_actor_inputs = make_actor_inputs(features[1:], actions[1:])
        loss, metrics = compute_sac_losses(self, transitions, actor_inputs, next_actor_inputs, random_inputs)
        return loss, {name: value.detach() for name, value in metrics.items()}

    def update(self, batch: Batch, random_inputs: RandomInputs, is_periodic_update: bool) -> Metrics:
        """Step all networks on ``batch``. Both losses are computed before any weight changes."""
        model_loss, metrics, posterior = self.compute_model_loss(batch[0], random_inputs["latents"][0])
        sac_loss, sac_metrics = self.compute_sac_loss(batch, posterior, random_inputs)
        metrics["grad_norm/model"] = backward_and_step(model_loss, self.optimizers_by_name["model"])
        metrics["grad_norm/sac"] = backward_and_step(sac_loss, self.optimizers_by_name["sac"])
        soft_update(self.target_critic, self.critic, self.tau)
        return metrics | sac_metrics

    def sample_and_update(
        self, replay_buffer: ReplayBuffer, generators: Generators, is_periodic: bool
    ) -> Metrics:
        return self.update(*self.sample_inputs(replay_buffer, generators, self.batch_size), is_periodic)

    def sample_inputs(
        self, replay_buffer: ReplayBuffer, generators: Generators, window_count: int
    ) -> tuple[Batch, RandomInputs]:
        """Sample this rank's shard of ``window_count`` windows from ``replay_buffer``, and of their noise."""
        group_sizes = tuple(filter(None, (self.model_batch_size, window_count - self.model_batch_size)))
        layout = BatchLayout(group_sizes, self.sequence_length + 1, self.model.latent_dim, self.spec.actions)
        with time_phase("sampling"):
            batch = layout.sample_batch(replay_buffer, generators["sample"], self.log_alpha.dtype)
            return batch, layout.sample_random_inputs(generators["update"], self.log_alpha.dtype)

    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]:
        if self.pretraining_updates:
            yield TrainingPhase(PRETRAINING_PHASE, warmup, self.pretraining_updates)

    def run_phase_iteration(self, step: StepContext) -> Metrics:
        generators = {purpose: step.make_generator(purpose) for purpose in self.generator_purposes}
        return self.run_accelerated(self._pretrain_model, step.replay_buffer, generators)

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> FrameRollouts:
        return predict_frames(self.model, observations, actions, self.sequence_length, rng)

    def get_workloads(self) -> dict[str, Workload]:
        count_iterations = partial(self.count_phase_iterations, PRETRAINING_PHASE)
        pretraining = Workload(lambda _: self.run_phase_iteration, count_iterations)
        return super().get_workloads() | (
            {PRETRAINING_PHASE: pretraining} if self.pretraining_updates else {}
        )

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size, "model_batch_size": self.model_batch_size}

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        sac_parameters = [*get_unique_parameters(self.actor, self.critic), self.log_alpha]
        return {
            "model": make_adam(self.model.parameters(), self.device, lr=self.model_learning_rate),
            "sac": make_adam(sac_parameters, self.device, lr=self.sac_learning_rate),
        }

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer)  # a window is padded, so it requires only its last transition

    def _pretrain_model(self, replay_buffer: ReplayBuffer, generators: Generators) -> Metrics:
        [windows], random_inputs = self.sample_inputs(replay_buffer, generators, self.model_batch_size)
        loss, metrics, _ = self.compute_model_loss(windows, random_inputs["latents"][0])
        return metrics | {"grad_norm/model": backward_and_step(loss, self.optimizers_by_name["model"])}

    def _act_step(
        self,
        observations: Tensor,
        previous_actions: Tensor,
        is_first: Tensor,
        state: RecurrentState,
        rng: torch.Generator,
        explore: bool,
    ) -> tuple[Tensor, RecurrentState]:
        """Append to each history, and encode all its frames again, because training changes the encoder."""
        frames = torch.cat([state["frames"][:, 1:], observations[:, None]], dim=1)
        frames = torch.where(is_first[:, None, None, None, None], observations[:, None], frames)
        actions = torch.cat([state["actions"], previous_actions[:, None]], dim=1)[:, 1:]
        actor_inputs = make_actor_inputs(self.model.encoder(frames).transpose(0, 1), actions.transpose(0, 1))
        is_stochastic = explore or self.stochastic_evaluation
        selected_actions = select_actions(self.actor, actor_inputs, rng if is_stochastic else None)
        return selected_actions.float(), {"frames": frames, "actions": actions}


def make_actor_inputs(features: Tensor, actions: Tensor) -> Tensor:
    """Concatenate ``features``, [L, B, E], and the ``actions`` between them: [B, L·E + (L − 1)·A]."""
    return torch.cat([features.transpose(0, 1).flatten(1), actions.transpose(0, 1).flatten(1)], dim=1)
