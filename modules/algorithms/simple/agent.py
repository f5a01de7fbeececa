"""SimPLe: Simulated Policy Learning (Kaiser et al., arXiv 1903.00374)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from datamodules import EnvSpec, ReplayDataModule, StepContext, TrainingPhase, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.histories import HistoryBatch, gather_histories
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.simple import model_loss, ppo, real_steps
from modules.algorithms.simple.layers import Noise, sample_categories
from modules.algorithms.simple.ppo import PolicyBatch, PolicyNetwork, PPOSettings, Rollouts
from modules.algorithms.simple.rounds import MODEL_PHASE, REAL_PHASE, RoundSchedule
from modules.algorithms.simple.settings import VideoModelSettings
from modules.algorithms.simple.video_model import Prediction, VideoModel
from modules.algorithms.simple.workloads import make_workloads
from modules.core.acting import mark_capturable
from modules.core.metrics import Metrics
from modules.core.optimization import backward_and_step, get_optimizer_parameters
from modules.core.phased_agent import PhasedAgent
from modules.core.workloads import Workload
from modules.world.frame_rollouts import FrameRollouts, select_frame_window


class SimPLe(PhasedAgent):
    """Alternates between collecting real steps, training a video model on them, and PPO inside that model.

    Args:
        batch_size: The number of sequences in a model update.
        horizon: The number of predictions in each of those sequences.
        rollouts: The number of parallel rollouts in a PPO iteration, simulated or real.
        rollout_length: The number of observations in a simulated rollout. The last only supplies a value.
        filters: The width of each convolution of the policy.
        kernels: The kernel size of each convolution of the policy.
        strides: The stride of each convolution of the policy.
        hidden_dim: The width of the policy's hidden layer.
        evaluation_temperature: The softmax temperature at which evaluation samples actions. 0 is greedy.
        video_model: The world model.
        ppo: The policy's updates.
        schedule: The lengths of the collections and of the training phases.
    """

    policy_module_names = ("policy",)
    gpu_compiled_methods = ("_predict_training_step", "_predict_step")
    uses_onednn_matmul = True

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 4,
        horizon: int = 9,
        rollouts: int = 16,
        rollout_length: int = 50,
        filters: tuple[int, ...] = (32, 32),
        kernels: tuple[int, ...] = (5, 5),
        strides: tuple[int, ...] = (2, 2),
        hidden_dim: int = 128,
        evaluation_temperature: float = 0.5,
        video_model: VideoModelSettings = VideoModelSettings(),  # noqa: B008
        ppo: PPOSettings = PPOSettings(),  # noqa: B008
        schedule: RoundSchedule = RoundSchedule(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=True, discrete=True)
        validate_range(1, batch_size=batch_size, rollouts=rollouts)
        validate_range(spec.frame_stack, horizon=horizon)
        validate_range(1 + ppo.min_transition_count, rollout_length=rollout_length)
        validate_range(0, evaluation_temperature=evaluation_temperature)
        schedule.validate_real_rollouts(rollouts, min_length=1 + ppo.min_transition_count)
        self.batch_size, self.horizon, self.evaluation_temperature = (
            batch_size,
            horizon,
            evaluation_temperature,
        )
        self.rollout_count, self.rollout_length = rollouts, rollout_length
        self.ppo, self.schedule = ppo, schedule
        self.policy = PolicyNetwork(spec, filters, kernels, strides, hidden_dim)
        self.video_model = VideoModel(spec, video_model)

    def forward(self, observations: Tensor) -> Tensor:
        """Return the most probable action for each of ``observations``."""
        return self.policy(observations)[0].argmax(-1)

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        temperature = 1 if explore else self.evaluation_temperature
        if not temperature:
            return self(observations)
        logits, _ = self.policy(observations)
        return sample_categories(
            logits / temperature, torch.rand(logits.shape, generator=rng, device=rng.device)
        )

    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]:
        return self.schedule.iterate_phases(
            self.spec.count_agent_steps(warmup), self.spec.env_steps_per_action
        )

    def run_phase_iteration(self, step: StepContext) -> Metrics:
        assert step.phase is not None
        if step.phase.name == MODEL_PHASE:
            return self.train_model(step)
        if step.phase.name == REAL_PHASE:
            rollouts = real_steps.gather_real_rollouts(
                step.replay_buffer,
                self.schedule.real_iteration_steps,
                self.rollout_count,
                self.policy.weight_dtype,
            )
            return self.train_policy(rollouts, step, metric_prefix="real")
        return self.train_policy(self.simulate_rollouts(step), step, metric_prefix="simulated")

    def train_model(self, step: StepContext) -> Metrics:
        """Take one gradient step of the video model on the replay buffer of ``step``, as one graph."""
        metrics = self.run_accelerated(
            self._sample_and_update, step.replay_buffer, step.make_generator("update")
        )
        self.updates += 1
        return metrics

    def update(self, batch: HistoryBatch, random_inputs: Noise, is_periodic_update: bool = True) -> Metrics:
        """Take one gradient step of the video model on ``batch``, whose observations are single frames."""
        model = self.video_model
        losses = model_loss.compute_model_losses(
            model, self._predict_training_step, batch, random_inputs, self.spec.frame_stack
        )
        loss = torch.stack(list(losses.values())).sum()
        gradient_norm = self._step_optimizer("video_model", loss, model.settings.max_gradient_norm)
        model.update_count.add_(1)
        return {name: value.detach() for name, value in losses.items()} | {"gradient_norm": gradient_norm}

    @time_phase("rollouts")
    def simulate_rollouts(self, step: StepContext) -> Rollouts:
        """Return this rank's rollouts of the policy in the model, from the latest collection in ``step``."""
        rng = step.make_generator("rollouts")
        slots = real_steps.sample_start_slots(
            step.replay_buffer, self.schedule.collection_steps, self.rollout_count, rng
        )
        observations = [step.replay_buffer.gather_observations(ranks.get_local_shard(slots))]
        state, transitions = self.video_model.compute_context_state(observations[0]), []
        for _ in range(self.rollout_length - 1):
            actions, rewards, next_observations, state = self.run_simulated_step(observations[-1], state, rng)
            observations.append(next_observations)
            transitions.append((actions, rewards))
        actions, rewards = map(torch.stack, zip(*transitions, strict=True))
        return Rollouts(
            torch.stack(observations), actions, rewards, torch.ones_like(actions, dtype=torch.bool)
        )

    def run_simulated_step(
        self, observations: Tensor, state: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, ...]:
        """Return the actions, rewards, next observations and next model state of one step, as one graph."""
        return self.run_accelerated(self._simulate_step, observations, state, rng)

    def train_policy(self, rollouts: Rollouts, step: StepContext, metric_prefix: str) -> Metrics:
        """Run one PPO iteration on ``rollouts``. Return its mean metrics, as ``metric_prefix/NAME``."""
        batch = ppo.compute_targets(self.policy, rollouts, self.ppo)
        minibatch_indices = self.ppo.sample_minibatch_indices(
            len(batch.actions), step.make_generator("update")
        )
        results = [self.run_policy_update(batch, indices) for indices in minibatch_indices]
        metrics = {name: torch.stack([result[name] for result in results]).mean() for name in results[0]}
        metrics["reward"] = rollouts.rewards.mean()
        return {f"{metric_prefix}/{name}": value for name, value in metrics.items()}

    def run_policy_update(self, batch: PolicyBatch, time_indices: Tensor) -> Metrics:
        """Take one gradient step of the policy on the ``time_indices`` of ``batch``, as one graph."""
        minibatch = PolicyBatch(*(field[time_indices] for field in batch))
        metrics = self.run_accelerated(self._update_policy, minibatch)
        self.updates += 1
        return metrics

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> FrameRollouts:
        """Predict the frames that follow one real frame stack, for as many steps as a simulated rollout."""
        context_length, model = self.spec.frame_stack, self.video_model
        observations, actions = select_frame_window(observations, actions, self.rollout_length)
        context_frames = observations[0].unflatten(0, (context_length, -1))
        frames, state = list(context_frames), model.compute_context_state(observations[:1])
        for action in actions:
            quantiles = model.sample_prior_quantiles((1,), rng)
            next_frames, _, state = model.predict_step(frames[-1][None], state, action[None], quantiles)
            frames.append(next_frames[0])
        real_frames = torch.cat([context_frames, self._get_last_frames(observations[1:])])
        return FrameRollouts(real_frames, torch.stack(frames), context_length)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "video_model": self.video_model.build_optimizer(),
            "policy": self.policy.build_optimizer(self.ppo.learning_rate),
        }

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer, self.horizon)

    def validate_datamodule(self, data: ReplayDataModule, world_size: int = 1) -> None:
        super().validate_datamodule(data, world_size)
        # A step that ends at a time limit takes a second slot.
        min_capacity = 2 * self.schedule.collection_steps + self.spec.frame_stack
        if data.max_capacity < min_capacity:
            raise UserError(
                f"model.schedule.collection_steps={self.schedule.collection_steps} requires a data.capacity "
                f"of at least {min_capacity}, not {data.max_capacity}."
            )

    def get_batch_sizes(self) -> dict[str, int]:
        return {"batch_size": self.batch_size, "rollouts": self.rollout_count}

    def estimate_buffer_bytes(self, learning_steps: int) -> int:
        observation_count = max(self.rollout_count * self.rollout_length, self.schedule.real_iteration_steps)
        return observation_count * torch.Size(self.spec.observation_shape).numel()

    def get_workloads(self) -> dict[str, Workload]:
        return make_workloads(self)

    def _sample_and_update(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Metrics:
        starts = ranks.get_local_shard(self.make_sampler(replay_buffer).sample_indices(self.batch_size, rng))
        batch = gather_histories(
            replay_buffer, starts + self.horizon - 1, self.horizon + 1, self.policy.weight_dtype
        )
        noise = model_loss.sample_training_noise(self.video_model, self.horizon, self.batch_size, rng)
        return self.update(
            batch._replace(observations=self._get_last_frames(batch.observations)),
            {name: ranks.get_local_shard(values, axis=1) for name, values in noise.items()},
        )

    @torch.no_grad()
    def _simulate_step(self, observations: Tensor, state: Tensor, rng: torch.Generator) -> tuple[Tensor, ...]:
        action_quantiles = torch.rand(self.rollout_count, self.spec.actions, generator=rng, device=rng.device)
        actions = sample_categories(self.policy(observations)[0], ranks.get_local_shard(action_quantiles))
        quantiles = ranks.get_local_shard(self.video_model.sample_prior_quantiles((self.rollout_count,), rng))
        frames, rewards, state = self._predict_step(
            self._get_last_frames(observations), state, actions, quantiles
        )
        return actions, rewards, torch.cat([observations[:, frames.shape[1] :], frames], dim=1), state

    def _update_policy(self, batch: PolicyBatch) -> Metrics:
        loss, metrics = ppo.compute_ppo_loss(self.policy, batch, self.ppo)
        self._step_optimizer("policy", loss, self.ppo.max_gradient_norm)
        return metrics

    def _step_optimizer(self, name: str, loss: Tensor, max_gradient_norm: float) -> Tensor:
        optimizer = self.optimizers_by_name[name]
        return backward_and_step(loss, optimizer, [get_optimizer_parameters(optimizer)], max_gradient_norm)

    def _get_last_frames(self, observations: Tensor) -> Tensor:
        return observations[..., -self.spec.frame_shape[0] :, :, :]

    def _predict_training_step(self, *arguments: Any) -> model_loss.StepOutputs:
        return model_loss.predict_training_step(self.video_model, *arguments)

    def _predict_step(self, frames: Tensor, state: Tensor, actions: Tensor, quantiles: Tensor) -> Prediction:
        return self.video_model.predict_step(frames, state, actions, quantiles)
