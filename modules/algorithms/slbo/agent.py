"""SLBO: TRPO inside a model that is trained on multi-step predictions (Luo et al., arXiv 1807.03858)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext, get_datamodule
from datamodules.envs.episode import PolicyState, Trajectory
from datamodules.replay.batches import TransitionBatch, gather_transitions
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from modules.algorithms.slbo.model import DeterministicModel
from modules.algorithms.trpo import TRPO, NormalPolicy
from modules.core.advantages import compute_gae
from modules.core.agent import Agent
from modules.core.metrics import Metrics
from modules.core.optimization import backward_and_step, get_unique_parameters, make_adam, set_gradients
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget, StepFunction, Workload
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import make_mlp
from modules.world.analysis import compute_model_errors
from modules.world.gaussian import sample_normal_like
from modules.world.rollout_preview import StateRollouts, predict_state_rollouts


class SLBO(Agent):
    """After each stage of environment steps, alternates between training the model and running TRPO in it.

    Args:
        stage_length: The number of environment steps in a stage.
        steps_per_turn: The number of environment steps per outer iteration. A stage has
            ``stage_length / steps_per_turn`` outer iterations, rounded up.
        model_updates: The number of model updates in an outer iteration.
        policy_updates: The number of TRPO steps in an outer iteration. The agent's ``updates`` counts these.
        batch_size: The number of sequences in a minibatch of the model.
        unroll: The number of steps in each of those sequences.
        hidden_dim: The width of the model's two hidden layers.
        learning_rate: Adam's learning rate for the model and the value function.
        samples: The number of model transitions for one TRPO step.
        horizon: The maximum length of a model rollout. None is the task's time limit, or 500 without one.
        discount: The discount factor γ.
        gae_lambda: The λ of generalized advantage estimation.
        entropy_bonus: The coefficient of the policy's entropy in TRPO's objective.
        entropy_steps: The number of environment steps after which the entropy bonus is 0.
        trpo: The settings of the TRPO step.
    """

    policy_module_names = ("policy", "model.states")
    compiled_methods = ("_simulate_step", "_compute_value_gradients")
    needs_termination_rule = True
    initial_states: Tensor

    def __init__(
        self,
        spec: EnvSpec,
        stage_length: int = 1000,
        steps_per_turn: int = 500,
        model_updates: int = 100,
        policy_updates: int = 40,
        batch_size: int = 128,
        unroll: int = 2,
        hidden_dim: int = 500,
        learning_rate: float = 1e-3,
        samples: int = 4000,
        horizon: int | None = None,
        discount: float = 0.99,
        gae_lambda: float = 0.95,
        entropy_bonus: float = 0.005,
        entropy_steps: int = 500_000,
        trpo: TRPO = TRPO(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(
            1, stage_length=stage_length, steps_per_turn=steps_per_turn, model_updates=model_updates
        )
        validate_range(1, policy_updates=policy_updates, batch_size=batch_size, unroll=unroll)
        validate_range(1, hidden_dim=hidden_dim, horizon=horizon)
        validate_range(2, samples=samples)
        validate_range(
            0, learning_rate=learning_rate, entropy_bonus=entropy_bonus, entropy_steps=entropy_steps
        )
        validate_range(0, 1, discount=discount, gae_lambda=gae_lambda)
        self.stage_length, self.iteration_count = stage_length, math.ceil(stage_length / steps_per_turn)
        self.model_updates, self.policy_updates, self.trpo = model_updates, policy_updates, trpo
        self.batch_size, self.unroll, self.learning_rate = batch_size, unroll, learning_rate
        self.horizon = min(horizon or spec.time_limit or 500, samples)
        self.rollout_count = math.ceil(samples / self.horizon)
        self.discount, self.gae_lambda = discount, gae_lambda
        self.entropy_bonus, self.entropy_steps = entropy_bonus, entropy_steps

        (state_dim,) = spec.observation_shape
        self.model = DeterministicModel(state_dim, spec.actions, hidden_dim)
        self.policy = NormalPolicy(state_dim, 32, spec.actions)
        self.value = make_mlp((state_dim, 64, 64, 1), init_xavier_, nn.Tanh())

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            initial_states = get_datamodule(self.trainer).sample_initial_states(1000)
            self.register_buffer("initial_states", initial_states, persistent=False)

    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Sample the policy and add Ornstein-Uhlenbeck noise if ``explore`` is set, else use the mean."""
        states = observations.to(self.policy.log_std.dtype)
        if not explore:
            return self.run_evaluation_function(self._select_mean_actions, states)
        actions = []
        for state, policy_state in zip(states, policy_states or [PolicyState() for _ in states], strict=True):
            if "noise" not in policy_state:
                policy_state["noise"] = state.new_zeros(self.spec.actions)
            noise = policy_state["noise"].to(state)
            action, policy_state["noise"] = self.run_acting_function(self._sample_action, state, noise, rng)
            actions.append(action)
        return torch.stack(actions)

    def learn(self, step: StepContext) -> Metrics:
        """At the end of each stage, run the outer iterations of model updates and TRPO steps."""
        if not self.spec.is_interval_boundary(step.env_step - step.warmup, self.stage_length):
            return {}
        replay_buffer, rng = step.replay_buffer, step.make_generator("stage")
        start_indices = Sampler(replay_buffer).get_valid_indices()
        self.model.fit_normalizers(self._gather_transitions(replay_buffer, start_indices))
        entropy_bonus = self.entropy_bonus * (step.env_step < self.entropy_steps)
        for _ in range(self.iteration_count):
            for _ in range(self.model_updates):
                with time_phase("refits"):
                    metrics = self.run_accelerated(self.update_model, replay_buffer, rng)
            for _ in range(self.policy_updates):
                metrics |= self.update_policy(entropy_bonus, rng)
        return metrics

    def update_model(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Metrics:
        """Take one step on the multi-step prediction loss."""
        loss = self.model.compute_loss(self._sample_sequences(replay_buffer, rng))
        gradient_norm = backward_and_step(
            loss,
            self.optimizers_by_name["model"],
            clip_groups=[get_unique_parameters(self.model)],
            max_grad_norm=2.0,
        )
        return {"loss/forward_model": loss.detach(), "grad_norm/forward_model": gradient_norm}

    @time_phase("updates")
    def update_policy(self, entropy_bonus: float, rng: torch.Generator) -> Metrics:
        """Take one TRPO step on new model rollouts, and then fit the value function to them."""
        with torch.no_grad():
            with time_phase("rollouts"):
                states, actions, rewards, not_done = self.run_accelerated(self.generate_rollouts, rng)
            values = self.value(states).squeeze(-1)
            advantages = self.run_accelerated(
                compute_gae, rewards, values, not_done, self.discount, self.gae_lambda
            ).flatten()
        states, actions = states[:-1].flatten(0, 1), actions.flatten(0, 1)
        value_targets = advantages + values[:-1].flatten()
        normalized_advantages = (advantages - advantages.mean()) / advantages.std().clamp_min(1e-8)
        kl = self.trpo.step(self.policy, states, actions, normalized_advantages, entropy_bonus)

        for _ in range(5):
            value_loss = self.run_accelerated(self.fit_value, states, value_targets, rng)
        self.updates += 1
        std = self.policy.log_std.detach().exp().mean()
        return {"loss/value": value_loss, "kl": kl, "policy_std": std, "imagined_reward": rewards.mean()}

    def fit_value(self, states: Tensor, targets: Tensor, rng: torch.Generator) -> Tensor:
        """Train the value function for one pass over ``states``, and return the last minibatch's loss."""
        for indices in torch.randperm(len(states), generator=rng, device=rng.device).split(64):
            loss = self.update_value(states[indices], targets[indices])
        return loss

    def update_value(self, states: Tensor, targets: Tensor) -> Tensor:
        gradients, loss = self._compute_value_gradients(states, targets)
        set_gradients(self.value.parameters(), gradients)
        self.optimizers_by_name["value"].step()
        return loss

    def generate_rollouts(self, rng: torch.Generator) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return normalized states, [T + 1, N, O], and actions, rewards and not-done flags, [T, N, ...].

        After a terminal step, a rollout resets to a new initial state.
        """
        shape = (self.horizon + 1, self.rollout_count)
        indices = torch.randint(len(self.initial_states), shape, generator=rng, device=rng.device)
        reset_states = self.initial_states[indices]
        noise_shape = (self.horizon, self.rollout_count, self.spec.actions)
        noises = sample_normal_like(reset_states.new_empty(noise_shape), rng)
        states, steps = [reset_states[0]], []
        for reset_state, noise in zip(reset_states[1:], noises, strict=True):
            actions, rewards, next_states = self._simulate_step(states[-1], noise)
            not_done = ~self.spec.is_terminal(next_states)
            states.append(next_states.where(not_done[:, None], reset_state))
            steps.append((actions, rewards, not_done))
        actions, rewards, not_done = map(torch.stack, zip(*steps, strict=True))
        return self.model.states(torch.stack(states)), actions, rewards, not_done

    @torch.no_grad()
    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        return compute_model_errors(trajectories, self.model) if self.updates else {}

    def predict_rollouts(self, observations: Tensor, actions: Tensor, rng: torch.Generator) -> StateRollouts:
        return predict_state_rollouts(observations, actions, self.model)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            "model": make_adam(
                self.model.parameters(), self.device, lr=self.learning_rate, weight_decay=1e-5
            ),
            "value": make_adam(self.value.parameters(), self.device, lr=self.learning_rate),
        }

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        return Sampler(replay_buffer, sequence_length=self.unroll)

    def get_workloads(self) -> dict[str, Workload]:
        """Return the TRPO step and the model update."""

        def prepare_policy_updates(step: StepContext) -> StepFunction:
            self.initial_states = step.replay_buffer.frames[: step.replay_buffer.write_count]
            return lambda step: self.update_policy(self.entropy_bonus, step.make_generator("stage"))

        def run_model_update(step: StepContext) -> None:
            self.run_accelerated(self.update_model, step.replay_buffer, step.make_generator("stage"))

        def count_iterations(budget: StepBudget) -> int:
            env_steps = budget.learning * self.spec.env_steps_per_action
            return math.ceil(env_steps / self.stage_length) * self.iteration_count

        return {
            UPDATE_WORKLOAD: Workload(
                prepare_policy_updates, lambda budget: count_iterations(budget) * self.policy_updates
            ),
            "fit": Workload(
                lambda _: run_model_update, lambda budget: count_iterations(budget) * self.model_updates
            ),
        }

    def _select_mean_actions(self, states: Tensor) -> Tensor:
        return self.policy.mean(self.model.states(states)).clamp(-1, 1).float()

    def _sample_action(
        self, state: Tensor, previous_noise: Tensor, rng: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Return an exploratory action, and the Ornstein-Uhlenbeck noise that it includes."""
        mean = self.policy.mean(self.model.states(state[None]))[0]
        action = mean + self.policy.log_std.exp() * sample_normal_like(mean, rng)
        noise = 0.85 * previous_noise + 0.3 * sample_normal_like(mean, rng)
        return (action + noise).clamp(-1, 1).float(), noise

    def _simulate_step(self, states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        actions = self.policy.mean(self.model.states(states)) + self.policy.log_std.exp() * noise
        return actions, *self.model(states, actions)

    def _compute_value_gradients(self, states: Tensor, targets: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        loss = (self.value(states).squeeze(-1) - targets).square().mean()
        return torch.autograd.grad(loss, list(self.value.parameters())), loss.detach()

    def _sample_sequences(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> TransitionBatch:
        """Sample sequences of consecutive transitions: [unroll, B, ...]."""
        start_indices = self.make_sampler(replay_buffer).sample_indices(self.batch_size, rng)
        steps = [
            self._gather_transitions(replay_buffer, start_indices + offset) for offset in range(self.unroll)
        ]
        return TransitionBatch(*map(torch.stack, zip(*steps, strict=True)))

    def _gather_transitions(self, replay_buffer: ReplayBuffer, start_indices: Tensor) -> TransitionBatch:
        return gather_transitions(replay_buffer, start_indices, 1, self.discount, self.policy.log_std.dtype)
