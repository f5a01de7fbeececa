"""Soft Actor-Critic from pixels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.batches import SequenceBatch, TransitionBatch
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.pixel_sac.auxiliary import encode_first_observations, make_auxiliary_optimizer
from modules.algorithms.pixel_sac.batch import Batch, gather_batch, sample_sac_inputs, sample_window_inputs
from modules.algorithms.pixel_sac.representation import make_augmentations, make_representation
from modules.algorithms.pixel_sac.views import ViewEncoder
from modules.algorithms.pixel_sac.workload import make_update_workload
from modules.core.acting import mark_capturable
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators
from modules.core.optimization import (
    backward_and_step,
    get_optimizer_parameters,
    get_unique_parameters,
    make_adam,
    make_frozen_copy,
    soft_update,
)
from modules.core.pixel_agent import PixelAgent, compute_latent_std
from modules.core.workloads import UPDATE_WORKLOAD, Workload
from modules.networks.augmentation import AugmentationType
from modules.networks.custom_encoder import Encoder, warn_about_replaced_options
from modules.networks.encoders import Trunk, VectorEncoder
from modules.networks.heads.actor_critic import GaussianPolicy, TwinCritic


class PixelSAC(PixelAgent):
    """SAC on augmented frames. Actor and critic share the convolutions, which only the critic trains.

    Args:
        batch_size: The number of transitions in a minibatch.
        window_batch_size: The number of windows in a minibatch of the auxiliary objectives (B). None trains
            them last, without gradient clipping, on SAC's own minibatch and views.
        learning_rate: The learning rate η of the actor, the critics and the encoder.
        auxiliary_rates: The objectives' learning rates for the encoder and the other networks, in units of η.
        first_updates: The number of updates in the first learning step. All of them train the actor.
        discount: The discount γ per agent step.
        crop_size: The height and width of the encoder's input.
        augmentation: ``crop`` excludes the last offset, as in CURL's code, and ``full_crop`` includes it.
            ``shift`` moves a frame by up to 4 pixels. ``translate`` does so with zero padding, equally for s
            and s′.
        views: The number of augmentations of s and of s′. Losses are summed, and targets averaged.
        filters: The number of channels of each convolution.
        strides: The stride of each 3×3 convolution.
        delta_init: Whether the convolutions are initialized as delta-orthogonal instead of orthogonal.
        latent_dim: The dimension of a latent.
        latent_tanh: Whether latents pass through tanh.
        exact_log_density: Whether log π uses the exact derivative of tanh, instead of adding 1e-6 to it.
        hidden_dim: The width of the two hidden layers of the actor and of each critic.
        dynamics_dim: The hidden width of the forward and backward models.
        projection_dim: The hidden width of the projection and the predictor.
        intensity: The scale of the brightness noise on the objectives' inputs.
        temperature: The initial entropy coefficient α.
        temperature_learning_rate: The learning rate of log α.
        temperature_momentum: Adam's β₁ for log α.
        actor_period: The number of critic updates per update of the actor, α and the target networks.
        critic_tau: The soft update coefficient of the target critics.
        encoder_tau: The soft update coefficient of the target encoder and the target projection.
        bfloat16: Whether an update's feature maps are bfloat16 on a GPU. Weights and latents stay float32.
        encoder: Replaces the convolutions that ``filters``, ``strides`` and ``delta_init`` describe.
    """

    policy_module_names = ("representation.encoder.convs", "actor_neck", "actor")
    gpu_compiled_methods = ("compute_critic_loss", "compute_actor_loss", "_gather_batch")

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 512,
        window_batch_size: int | None = 128,
        learning_rate: float = 1e-3,
        auxiliary_rates: tuple[float, float] = (1.0, 0.5),
        first_updates: int = 1,
        discount: float = 0.99,
        crop_size: int = 84,
        augmentation: AugmentationType = "crop",
        views: int = 1,
        filters: int = 64,
        strides: Sequence[int] = (2, 1, 1, 1),
        delta_init: bool = True,
        latent_dim: int = 50,
        latent_tanh: bool = False,
        exact_log_density: bool = False,
        hidden_dim: int = 1024,
        dynamics_dim: int = 512,
        projection_dim: int = 100,
        intensity: float = 0.05,
        temperature: float = 0.1,
        temperature_learning_rate: float = 1e-4,
        temperature_momentum: float = 0.5,
        actor_period: int = 2,
        critic_tau: float = 0.01,
        encoder_tau: float = 0.05,
        bfloat16: bool = True,
        encoder: Encoder | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=True, discrete=False)
        channels, image_size, _ = spec.observation_shape
        validate_range(1, batch_size=batch_size, window_batch_size=window_batch_size, views=views)
        validate_range(1, actor_period=actor_period, first_updates=first_updates, latent_dim=latent_dim)
        validate_range(1, hidden_dim=hidden_dim, dynamics_dim=dynamics_dim, projection_dim=projection_dim)
        validate_range(0, learning_rate=learning_rate, temperature_learning_rate=temperature_learning_rate)
        validate_range(0, intensity=intensity, auxiliary_rates=min(auxiliary_rates))
        validate_range(0, 0.999, temperature_momentum=temperature_momentum)
        validate_range(0, 1, discount=discount, critic_tau=critic_tau, encoder_tau=encoder_tau)
        validate_range(1e-12, temperature=temperature)
        validate_range(1, image_size, crop_size=crop_size)
        self.batch_size, self.window_batch_size = batch_size, window_batch_size
        self.learning_rate, self.auxiliary_rates = learning_rate, auxiliary_rates
        self.temperature_settings = {"lr": temperature_learning_rate, "betas": (temperature_momentum, 0.999)}
        self.discount, self.actor_period, self.first_updates = discount, actor_period, first_updates
        self.critic_tau, self.encoder_tau, self.use_bfloat16 = critic_tau, encoder_tau, bfloat16

        if encoder is not None:
            warn_about_replaced_options(PixelSAC.__init__, filters=filters, strides=strides)
        network = VectorEncoder(
            channels, crop_size, filters, strides, latent_dim, latent_tanh, delta_init, encoder
        )
        self.actor_neck = Trunk(network.neck.linear.in_features, latent_dim, latent_tanh)
        self.actor = GaussianPolicy(latent_dim, hidden_dim, spec.actions, exact_log_density=exact_log_density)
        self.critic = TwinCritic(latent_dim, hidden_dim, spec.actions)
        self.target_critic = make_frozen_copy(self.critic)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(temperature)))

        self.augmentation, window_augmentation = make_augmentations(
            augmentation, image_size, crop_size, intensity if window_batch_size else None, network.convs
        )
        self.set_representation(
            make_representation(spec, window_augmentation, network, dynamics_dim, projection_dim)
        )
        self.views = ViewEncoder(self.augmentation, views, network, self.actor_neck, self.representation)

    @property
    def encoder(self) -> VectorEncoder:
        return self.views.encoder

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        images = self.views.crop_for_acting(observations, explore, self.log_alpha.dtype)
        z = self.actor_neck(self.encoder.convs(images))
        noise = z.new_zeros((z.shape[0], self.spec.actions), dtype=torch.float32)
        return self.actor(z, noise.normal_(generator=rng) if explore else noise)[0].float()

    def update(self, batch: Batch, random_inputs: RandomInputs, is_periodic_update: bool) -> Metrics:
        metrics = self.update_critic(batch.transitions, random_inputs)
        if batch.windows is not None and self.window_batch_size:
            metrics |= self.update_representation(batch.windows, random_inputs)
        if is_periodic_update:
            metrics |= self.update_actor(batch.transitions.observation, random_inputs)
            soft_update(self.target_critic, self.critic, self.critic_tau)
            self.update_targets(self.encoder_tau)
        if batch.windows is not None and not self.window_batch_size:
            critic_view = {"online": random_inputs["current"].get_first_view()}
            metrics |= self.update_representation(batch.windows, random_inputs | critic_view)
        return metrics

    def update_critic(self, batch: TransitionBatch, random_inputs: RandomInputs) -> Metrics:
        loss, metrics = self.compute_critic_loss(batch, random_inputs)
        grad_norm = backward_and_step(loss, self.optimizers_by_name["critic"])
        return {"loss/critic": loss.detach(), "grad_norm/critic": grad_norm} | metrics

    def compute_critic_loss(
        self, batch: TransitionBatch, random_inputs: RandomInputs
    ) -> tuple[Tensor, Metrics]:
        views = self.views
        with torch.no_grad():
            actor_z, target_z = views.encode_for_actor_and_target(
                batch.next_observation, random_inputs["next"]
            )
            next_action, next_log_prob = self.actor(actor_z, random_inputs["next_action"].flatten(0, 1))
            next_q = self.target_critic(target_z, next_action).amin(0)
            next_value = next_q - self.log_alpha.exp() * next_log_prob
            target = batch.reward + batch.discount * views.split_views(next_value).mean(0)

        z = views.encode_for_critic(batch.observation, random_inputs["current"])
        q = views.split_views(self.critic(z, views.repeat_per_view(batch.action)))
        loss = (q - target).square().mean(1).sum()
        return loss, {"q": q.detach().mean(), "latent_std": compute_latent_std(z)}

    def update_actor(self, observations: Tensor, random_inputs: RandomInputs) -> Metrics:
        actor_loss, entropy = self.compute_actor_loss(observations, random_inputs)
        grad_norm = backward_and_step(actor_loss, self.optimizers_by_name["actor"])
        alpha, target_entropy = self.log_alpha.exp(), -self.spec.actions
        temperature_loss = alpha * (entropy - target_entropy)
        backward_and_step(temperature_loss, self.optimizers_by_name["temperature"])
        return {
            "loss/actor": actor_loss.detach(),
            "loss/temperature": temperature_loss.detach(),
            "grad_norm/actor": grad_norm,
            "alpha": alpha.detach(),
            "entropy": entropy,
        }

    def compute_actor_loss(self, observations: Tensor, random_inputs: RandomInputs) -> tuple[Tensor, Tensor]:
        """Return the actor's loss and the policy's entropy."""
        actor_z, critic_z = self.views.encode_for_actor_and_critic(observations, random_inputs["current"])
        action, log_prob = self.actor(actor_z, random_inputs["action"])
        q = self.critic(critic_z, action, frozen=True).amin(0)
        loss = (self.log_alpha.detach().exp() * log_prob - q).mean()
        return loss, -log_prob.detach().mean()

    def update_representation(self, windows: SequenceBatch, random_inputs: RandomInputs) -> Metrics:
        z = encode_first_observations(self, windows, random_inputs["online"])
        losses, metrics = self.compute_auxiliary_losses(z, windows, 1.0, random_inputs)
        loss, optimizer = losses.mean(), self.optimizers_by_name["auxiliary"]
        clip_groups = self.get_clip_groups(optimizer) if self.window_batch_size else []
        grad_norm = backward_and_step(loss, optimizer, clip_groups)
        return metrics | {"loss/auxiliary": loss.detach(), "grad_norm/auxiliary": grad_norm}

    def get_clip_groups(self, optimizer: torch.optim.Optimizer) -> list[list[nn.Parameter]]:
        """Return the groups that are clipped in turn: the encoder, then all of ``optimizer``'s parameters."""
        return [optimizer.param_groups[0]["params"], get_optimizer_parameters(optimizer)]

    def get_periodic_flags(self) -> tuple[bool, ...]:
        if not self.updates:
            return (True,) * self.first_updates
        return (self.updates < self.first_updates or self.updates % self.actor_period == 0,)

    def sample_and_update(
        self, replay_buffer: ReplayBuffer, generators: Generators, is_periodic: bool
    ) -> Metrics:
        with time_phase("sampling"):
            batch = self.sample_batch(replay_buffer, generators["sample"])
            random_inputs = self.sample_random_inputs(generators["update"])
        return self.update(batch, random_inputs, is_periodic)

    def sample_batch(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Batch:
        """Return this rank's shard of a minibatch."""
        starts = ranks.get_local_shard(Sampler(replay_buffer).sample_indices(self.batch_size, rng))
        window_starts = None
        if self.objectives and self.window_batch_size:
            sampler = self.make_sampler(replay_buffer)
            window_starts = ranks.get_local_shard(sampler.sample_indices(self.window_batch_size, rng))
        return self._gather_batch(replay_buffer, starts, window_starts)

    def _gather_batch(
        self, replay_buffer: ReplayBuffer, starts: Tensor, window_starts: Tensor | None
    ) -> Batch:
        horizon = self.sequence_horizon if self.objectives else None
        return gather_batch(
            replay_buffer, starts, window_starts, horizon, self.discount, self.log_alpha.dtype
        )

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        sac_inputs = ranks.sample_local_shard(partial(sample_sac_inputs, self.views), self.batch_size, rng)
        window_count = self.window_batch_size or self.batch_size
        sample_inputs = partial(sample_window_inputs, self)
        return sac_inputs | ranks.sample_local_shard(sample_inputs, window_count, rng)

    def get_workloads(self) -> dict[str, Workload]:
        return {UPDATE_WORKLOAD: make_update_workload(self, self.first_updates, self.actor_period)}

    def get_batch_sizes(self) -> dict[str, int]:
        if self.objectives and self.window_batch_size:
            return {"batch_size": self.batch_size, "window_batch_size": self.window_batch_size}
        return {"batch_size": self.batch_size}

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        rate, encoder_parameters = self.learning_rate, self.encoder.get_trainable_parameters()
        return {
            "critic": make_adam([*encoder_parameters, *self.critic.parameters()], self.device, lr=rate),
            "auxiliary": make_auxiliary_optimizer(self, encoder_parameters, rate, self.auxiliary_rates),
            "actor": make_adam(get_unique_parameters(self.actor_neck, self.actor), self.device, lr=rate),
            "temperature": make_adam([self.log_alpha], self.device, **self.temperature_settings),
        }

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        if self.window_batch_size is None and self.sequence_horizon > 1:
            raise UserError(
                f"An objective with horizon={self.sequence_horizon} requires model.window_batch_size."
            )
        # Two steps more than a window needs, as in the authors' code.
        return Sampler(replay_buffer, self.horizon + 2 if self.objectives and self.window_batch_size else 1)
