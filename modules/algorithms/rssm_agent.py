"""What PlaNet and Dreamer share: the world model and its loss, the schedule, and acting with noise."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ReplayDataModule, StepContext, TrainingPhase, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.histories import HistoryBatch, gather_histories
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.optimization import (
    clip_and_step,
    get_optimizer_parameters,
    get_unique_parameters,
    make_adam,
)
from modules.core.phased_agent import PhasedAgent
from modules.core.recurrence import RecurrentState, act_recurrently
from modules.core.workloads import UPDATE_WORKLOAD, Workload
from modules.networks.frame_autoencoder import MIN_IMAGE_SIZE, FrameDecoder, FrameEncoder
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import make_mlp
from modules.world.frame_rollouts import FrameRollouts, select_frame_window
from modules.world.rssm import RSSM

PHASE_NAME = "training"
ROLLOUT_FRAME_COUNT, ROLLOUT_CONTEXT_LENGTH = 50, 5


class RSSMAgent(PhasedAgent):
    """Learns a recurrent state-space model of frames and rewards in phases. The defaults are PlaNet's.

    Args:
        batch_size: The number of sequences in a minibatch.
        sequence_length: The number of frames in a sequence, which lies inside one episode.
        phase_period: The number of environment steps between training phases. The first follows the warm-up.
        updates_per_phase: The number of updates in a phase.
        exploration_std: The standard deviation of the Gaussian noise on the actions for training.
        filters: The channel count of the first convolution, to which all others are proportional.
        stochastic_dim: The size of the Gaussian part of the state.
        deterministic_dim: The size of the GRU's part of the state.
        dynamics_dim: The width of the hidden layers of the transition, the prior and the posterior.
        hidden_dim: The width of the reward model, and of Dreamer's actor and value model.
        reward_layers: The number of hidden layers of the reward model.
        reward_weight: The weight β of the reward loss.
        free_nats: The KL divergence below which it is not penalized.
        learning_rate: The learning rate of the world model.
        adam_epsilon: The ε of each Adam optimizer.
        max_grad_norm: The norm to which each optimizer's gradient is clipped. None disables clipping.
    """

    activation_class: ClassVar[type[nn.ReLU | nn.ELU]]
    compiled_methods = ("_compute_image_errors",)
    is_recurrent = True
    uses_onednn_matmul = True

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 50,
        sequence_length: int = 50,
        phase_period: int = 1000,
        updates_per_phase: int = 100,
        exploration_std: float = 0.3,
        filters: int = 32,
        stochastic_dim: int = 30,
        deterministic_dim: int = 200,
        dynamics_dim: int = 200,
        hidden_dim: int = 300,
        reward_layers: int = 3,
        reward_weight: float = 10.0,
        free_nats: float = 3.0,
        learning_rate: float = 1e-3,
        adam_epsilon: float = 1e-4,
        max_grad_norm: float | None = 1000.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=True, discrete=False)
        channel_count, image_size, image_width = spec.observation_shape
        if not MIN_IMAGE_SIZE <= image_size == image_width:
            raise UserError(
                f"{type(self).__name__} needs square images of at least {MIN_IMAGE_SIZE}×{MIN_IMAGE_SIZE} "
                f"pixels, not {image_size}×{image_width}."
            )
        validate_range(2, sequence_length=sequence_length)
        validate_range(1, batch_size=batch_size, phase_period=phase_period, filters=filters)
        validate_range(1, updates_per_phase=updates_per_phase, hidden_dim=hidden_dim)
        validate_range(1, stochastic_dim=stochastic_dim, deterministic_dim=deterministic_dim)
        validate_range(1, dynamics_dim=dynamics_dim, reward_layers=reward_layers)
        validate_range(0, exploration_std=exploration_std, reward_weight=reward_weight, free_nats=free_nats)
        validate_range(0, learning_rate=learning_rate)
        validate_range(1e-30, adam_epsilon=adam_epsilon, max_grad_norm=max_grad_norm)
        self.batch_size, self.sequence_length = batch_size, sequence_length
        self.phase_period, self.updates_per_phase = phase_period, updates_per_phase
        self.exploration_std, self.reward_weight, self.free_nats = exploration_std, reward_weight, free_nats
        self.learning_rate, self.adam_epsilon, self.max_grad_norm = learning_rate, adam_epsilon, max_grad_norm
        self.hidden_dim = hidden_dim
        self.encoder = FrameEncoder(channel_count, image_size, filters)
        rssm_sizes = self.encoder.output_dim, stochastic_dim, deterministic_dim, dynamics_dim
        self.rssm = RSSM(spec.actions, *rssm_sizes, self.activation_class(inplace=True))
        self.decoder = FrameDecoder(self.rssm.feature_dim, channel_count, image_size, filters)
        self.reward_model = self.make_head(reward_layers, 1)

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.rssm.input_layer.weight.dtype

    @abstractmethod
    def preprocess_observations(self, observations: Tensor, rng: torch.Generator) -> Tensor:
        """Map uint8 ``observations``, [..., C, H, W], to images in [−0.5, 0.5], [..., H, W, C]."""

    @abstractmethod
    def compute_kl_loss(self, kl: Tensor) -> Tensor:
        """Return the loss for the divergence ``kl`` of each frame, [L, B], with ``free_nats`` applied."""

    @abstractmethod
    def select_actions(self, features: Tensor, rng: torch.Generator, explore: bool) -> Tensor:
        """Return an action for each of ``features``, [B, F], before the exploration noise."""

    def make_head(self, layer_count: int, output_dim: int) -> nn.Sequential:
        """Build an MLP from the features to ``output_dim``, with ``layer_count`` hidden layers."""
        sizes = (self.rssm.feature_dim, *[self.hidden_dim] * layer_count, output_dim)
        return make_mlp(sizes, init_xavier_, self.activation_class(inplace=True))

    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Update each episode's posterior with its observation, and select an action in that state."""
        initial_state = {"features": observations.new_zeros(self.rssm.feature_dim, dtype=self.weight_dtype)}
        return act_recurrently(self, self._act_step, initial_state, observations, rng, explore, policy_states)

    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]:
        for env_steps in count(warmup, self.phase_period):
            yield TrainingPhase(PHASE_NAME, env_steps, self.updates_per_phase)

    def run_phase_iteration(self, step: StepContext) -> Metrics:
        """Sample a minibatch and take one update, as one graph."""
        rng = step.make_generator("update")
        metrics = self.run_accelerated(self._sample_and_update, step.replay_buffer, rng)
        self.updates += 1
        return metrics

    def sample_batch(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> HistoryBatch:
        """Return this rank's shard of a minibatch, with preprocessed images as its observations."""
        starts = self.make_sampler(replay_buffer).sample_indices(self.batch_size, rng)
        length = self.sequence_length
        batch = gather_histories(replay_buffer, starts + length - 2, length, self.weight_dtype)
        batch = batch._replace(observations=self.preprocess_observations(batch.observations, rng))
        return HistoryBatch(*(ranks.get_local_shard(field, min(1, field.ndim - 1)) for field in batch))

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        """Return this rank's shard of the noise of one update."""
        noise = self.sample_noise(rng, self.sequence_length, self.batch_size, self.rssm.stochastic_dim)
        return {"posterior": ranks.get_local_shard(noise, axis=1)}

    def sample_noise(self, rng: torch.Generator, *shape: int) -> Tensor:
        """Return standard normal noise of ``shape``, in the dtype of the weights."""
        return torch.randn(shape, generator=rng, device=rng.device).to(self.weight_dtype)

    def update(self, batch: HistoryBatch, random_inputs: RandomInputs, is_periodic_update: bool) -> Metrics:
        """Compute the gradients of all optimizers, and only then clip them and step."""
        for optimizer in self.optimizers_by_name.values():
            optimizer.zero_grad()
        _, metrics = self.compute_gradients(batch, random_inputs)
        for name, optimizer in self.optimizers_by_name.items():
            clip_groups = [get_optimizer_parameters(optimizer)]
            metrics[f"grad_norm/{name}"] = clip_and_step(optimizer, clip_groups, self.max_grad_norm)
        return {name: value.detach() for name, value in metrics.items()}

    def compute_gradients(self, batch: HistoryBatch, random_inputs: RandomInputs) -> tuple[Tensor, Metrics]:
        """Backpropagate the world model's loss. Return the detached posterior features, and the metrics."""
        embeddings = self.encoder(batch.observations)
        posterior = self.rssm.observe_sequence(embeddings, batch.previous_actions, random_inputs["posterior"])
        image_errors = self._compute_image_errors(self.decoder(posterior.features), batch.observations)
        image_loss = (image_errors * batch.is_valid).mean()
        rewards = self.reward_model(posterior.features.flatten(0, 1)).view_as(batch.rewards)
        reward_loss = (rewards - batch.rewards).square().mean() / 2
        kl = self.rssm.compute_kl(posterior)
        loss = image_loss + self.reward_weight * reward_loss + self.compute_kl_loss(kl)
        loss.backward()
        metrics = {"loss/model": loss, "loss/image": image_loss, "loss/reward": reward_loss, "kl": kl.mean()}
        return posterior.features.detach(), metrics

    @torch.no_grad()
    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> FrameRollouts:
        """Reconstruct the first frames of a window, and predict the rest from the ``actions`` alone."""
        observations, actions = select_frame_window(observations, actions, ROLLOUT_FRAME_COUNT)
        length = min(ROLLOUT_CONTEXT_LENGTH, len(observations) // 2)
        noise = self.sample_noise(rng, len(observations), 1, self.rssm.stochastic_dim)
        actions = torch.cat([torch.zeros_like(actions[:1]), actions]).to(noise)[:, None]
        embeddings = self.encoder(self.preprocess_observations(observations[:length, None], rng))
        context = self.rssm.observe_sequence(embeddings, actions[:length], noise[:length]).features
        imagined = self.rssm.imagine_sequence(context[-1], actions[length:], noise[length:])
        images = self.decoder(torch.cat([context, imagined])[:, 0]).permute(0, 3, 1, 2)
        frames = (255 * (images + 0.5)).round().clamp(0, 255).byte()
        newest_frame = slice(-self.spec.frame_shape[0], None)
        return FrameRollouts(observations[:, newest_frame], frames[:, newest_frame], length)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        parameters = get_unique_parameters(self.encoder, self.rssm, self.decoder, self.reward_model)
        return {"model": make_adam(parameters, self.device, lr=self.learning_rate, eps=self.adam_epsilon)}

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer, self.sequence_length - 1)

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size}

    def get_workloads(self) -> dict[str, Workload]:
        count_updates = partial(self.count_phase_iterations, PHASE_NAME)
        return {UPDATE_WORKLOAD: Workload(lambda _: self.run_phase_iteration, count_updates)}

    def validate_datamodule(self, data: ReplayDataModule, world_size: int = 1) -> None:
        if self.spec.time_limit:
            validate_range(2, self.spec.time_limit + 1, **{"model.sequence_length": self.sequence_length})
        super().validate_datamodule(data, world_size)

    def _sample_and_update(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Metrics:
        return self.update(self.sample_batch(replay_buffer, rng), self.sample_random_inputs(rng), True)

    def _compute_image_errors(self, predictions: Tensor, images: Tensor) -> Tensor:
        return (predictions - images).square().sum((-3, -2, -1)) / 2

    def _act_step(
        self,
        observations: Tensor,
        previous_actions: Tensor,
        is_first: Tensor,
        state: RecurrentState,
        rng: torch.Generator,
        explore: bool,
    ) -> tuple[Tensor, RecurrentState]:
        embeddings = self.encoder(self.preprocess_observations(observations[None], rng))
        noise = self.sample_noise(rng, 1, len(observations), self.rssm.stochastic_dim)
        posterior = self.rssm.observe_sequence(embeddings, previous_actions[None], noise, state["features"])
        actions = self.select_actions(posterior.features[0], rng, explore)
        if explore:
            actions = (actions + self.exploration_std * self.sample_noise(rng, *actions.shape)).clamp(-1, 1)
        return actions.float(), {"features": posterior.features[0]}
