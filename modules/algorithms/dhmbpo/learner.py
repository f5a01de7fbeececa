"""DHMBPO's update: stochastic value gradients through a short training rollout."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ranks
from datamodules.envs.episode import PolicyState
from datamodules.runtime.errors import UserError, validate_range
from modules.algorithms.dhmbpo.actor_critic import BoundedCritics, SoftplusGaussianPolicy
from modules.algorithms.dhmbpo.layers import ClampedNormalizer, DropoutMasks
from modules.algorithms.dhmbpo.model import DynamicsModel, ModelSettings
from modules.core.acting import mark_capturable
from modules.core.agent import Agent, RandomInputs
from modules.core.metrics import Metrics
from modules.core.optimization import backward_and_step, clip_and_step, make_adam, set_gradients, soft_update
from modules.world.inference import select_actions


class Rollout(NamedTuple):
    """B model rollouts of H steps, time-major."""

    states: Sequence[Tensor]  # H + 1 tensors [B, O]
    actions: Sequence[Tensor]  # H + 1 tensors [B, A]
    log_probs: Tensor  # [H + 1, B]
    rewards: Tensor  # [H, B]
    masks: Tensor  # [H + 1, B]; true at t unless one of the states 1..t is terminal


class ValueGradientLearner(Agent):
    """SAC whose critic targets and policy gradient come from one differentiable model rollout.

    Args:
        batch_size: The number of start states in a minibatch (B).
        training_horizon: The number of model steps in a training rollout (H).
        learning_rate: Adam's learning rate for the actor, the critics and log α.
        discount: The discount factor γ.
        hidden_dim: The width of the three hidden layers of the actor and of each critic.
        critics: The number of critics (C).
        tau: The coefficient τ of the target critics' soft update, which follows every update.
        initial_alpha: The initial temperature α.
        target_entropy: The target entropy of the temperature loss. None is minus the action dimension.
        ensemble: The size and the training settings of the dynamics models.
    """

    policy_module_names = ("actor",)
    needs_termination_rule = True
    uses_onednn_matmul = True
    compiled_methods: ClassVar[tuple[str, ...]] = (
        "_simulate_step",
        "_sample_actions",
        "_compute_target_values",
        "_compute_critic_gradients",
        "_compute_mean_values",
    )

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 256,
        training_horizon: int = 5,
        learning_rate: float = 3e-4,
        discount: float = 0.995,
        hidden_dim: int = 256,
        critics: int = 5,
        tau: float = 0.005,
        initial_alpha: float = 0.1,
        target_entropy: float | None = None,
        ensemble: ModelSettings = ModelSettings(),  # noqa: B008
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=False, discrete=False)
        validate_range(1, batch_size=batch_size, training_horizon=training_horizon, hidden_dim=hidden_dim)
        validate_range(2, critics=critics)
        validate_range(0, learning_rate=learning_rate)
        validate_range(0, 1, tau=tau)
        validate_range(1e-30, initial_alpha=initial_alpha)
        if not 0 <= discount < 1:
            raise UserError(f"discount must be at least 0 and less than 1, not {discount}.")
        if batch_size % ensemble.members:
            raise UserError(
                f"model.batch_size must be a multiple of model.ensemble.members={ensemble.members}, "
                f"but is {batch_size}."
            )
        self.batch_size, self.training_horizon = batch_size, training_horizon
        self.learning_rate, self.discount, self.tau = learning_rate, discount, tau
        self.target_entropy = -spec.actions if target_entropy is None else target_entropy
        (self.state_dim,), self.hidden_dim = spec.observation_shape, hidden_dim

        self.normalizer = ClampedNormalizer(self.state_dim)
        self.actor = SoftplusGaussianPolicy(self.normalizer, hidden_dim, spec.actions)
        self.critic = BoundedCritics(self.normalizer, hidden_dim, spec.actions, critics)
        self.log_alpha = nn.Parameter(torch.tensor(initial_alpha, dtype=torch.float32).log())
        self.forward_model = DynamicsModel(self.normalizer, spec.actions, ensemble)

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

    def update(self, batch: Tensor, random_inputs: RandomInputs, is_periodic_update: bool) -> Metrics:
        """Update the critics from the states ``batch``, [B, O], and the actor if ``is_periodic_update``."""
        alpha = self.log_alpha.detach().exp()
        with torch.set_grad_enabled(is_periodic_update):
            rollout = self.simulate_rollout(batch, random_inputs)
            soft_rewards = rollout.rewards - alpha * rollout.log_probs[:-1]
            steps = torch.arange(len(rollout.masks), dtype=batch.dtype, device=batch.device)
            discounts = self.discount ** steps[:, None] * rollout.masks
            returns = (discounts[:-1] * soft_rewards).sum(0) - discounts[-1] * alpha * rollout.log_probs[-1]
        final_states, final_actions = rollout.states[-1], rollout.actions[-1]

        with torch.no_grad():
            self.critic.update_bounds(soft_rewards / (1 - self.discount))
            target_values = self._compute_target_values(
                final_states.detach(), final_actions.detach(), random_inputs["target_indices"]
            )
            targets = returns + alpha * rollout.log_probs[0] + discounts[-1] * target_values
        metrics = self.update_critics(batch, rollout.actions[0].detach(), targets, random_inputs)
        if not is_periodic_update:
            return metrics

        values = self._compute_mean_values(final_states, final_actions, random_inputs["value_dropout"])
        actor_loss = -(returns + discounts[-1] * values).mean()
        gradient_norm = backward_and_step(actor_loss, self.optimizers_by_name["actor"])

        entropy = -rollout.log_probs[0].detach().mean()
        temperature_loss = self.log_alpha.exp() * (entropy - self.target_entropy)
        backward_and_step(temperature_loss, self.optimizers_by_name["temperature"])

        metrics |= {"loss/actor": actor_loss.detach(), "loss/temperature": temperature_loss.detach()}
        return metrics | {"alpha": alpha, "entropy": entropy, "grad_norm": gradient_norm}

    def update_critics(
        self, states: Tensor, actions: Tensor, targets: Tensor, random_inputs: RandomInputs
    ) -> Metrics:
        """Regress every Q_c(``states``, ``actions``) on ``targets``, and update the target critics."""
        gradients, metrics = self._compute_critic_gradients(
            states, actions, targets, random_inputs["critic_dropout"]
        )
        set_gradients(self.critic.online.parameters(), gradients)
        clip_and_step(self.optimizers_by_name["critic"])
        soft_update(self.critic.target, self.critic.online, self.tau)
        lower_bound, upper_bound = self.critic.bounds.clone()
        return metrics | {"value_bound/lower": lower_bound, "value_bound/upper": upper_bound}

    def simulate_rollout(self, start_states: Tensor, random_inputs: RandomInputs) -> Rollout:
        """Roll out π from ``start_states``, [B, O], with the result of :meth:`sample_rollout_noise`."""
        # With the same requires_grad as the later states, the first step needs no compiled graph of its own.
        states = [start_states.detach().requires_grad_(torch.is_grad_enabled())]
        *action_noises, final_action_noise = random_inputs["action_noise"]
        steps = []
        for noises in zip(
            action_noises, random_inputs["model_noise"], random_inputs["block_permutations"], strict=True
        ):
            *step, next_states = self._simulate_step(states[-1], *noises)
            steps.append(step)
            states.append(next_states)
        actions, log_probs, rewards = zip(*steps, strict=True)
        final_actions, final_log_probs = self._sample_actions(states[-1], final_action_noise)

        is_terminal = self.spec.is_terminal(torch.stack(states[1:]).detach())
        masks = torch.cat([torch.ones_like(is_terminal[:1]), is_terminal.cumsum(0) == 0])
        all_log_probs = torch.stack([*log_probs, final_log_probs])
        return Rollout(states, [*actions, final_actions], all_log_probs, torch.stack(rewards), masks)

    def sample_rollout_noise(self, horizon: int, rng: torch.Generator) -> RandomInputs:
        """Sample the random inputs of B rollouts of ``horizon`` steps."""
        options: dict[str, Any] = {"generator": rng, "device": rng.device}
        member_count = self.forward_model.settings.members
        return {
            "action_noise": torch.randn(horizon + 1, self.batch_size, self.spec.actions, **options),
            "model_noise": torch.randn(horizon, self.batch_size, self.state_dim, **options),
            "block_permutations": torch.rand(horizon, member_count, **options).argsort(1),
        }

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        """Sample this rank's random inputs of one update."""
        random_inputs = self.sample_rollout_noise(self.training_horizon, rng)
        for name in ("action_noise", "model_noise"):
            random_inputs[name] = self.get_local_rows(random_inputs[name], axis=1)
        for name in ("critic_dropout", "value_dropout"):
            masks = self.critic.online.sample_dropout_masks(self.batch_size, rng)
            random_inputs[name] = [self.get_local_rows(mask, axis=1) for mask in masks]
        critic_order = torch.rand(self.critic.online.member_count, generator=rng, device=rng.device).argsort()
        return random_inputs | {"target_indices": critic_order[:2]}

    def get_local_rows(self, rows: Tensor, axis: int) -> Tensor:
        """Return this rank's shard of each of the M blocks along ``axis``, so that a row keeps its member."""
        blocks = rows.unflatten(axis, (self.forward_model.settings.members, -1))
        return ranks.get_local_shard(blocks, axis + 1).flatten(axis, axis + 1)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        parameters = {
            "actor": list(self.actor.parameters()),
            "critic": list(self.critic.online.parameters()),
            "temperature": [self.log_alpha],
        }
        return {
            name: make_adam(group, self.device, lr=self.learning_rate) for name, group in parameters.items()
        }

    def get_batch_sizes(self) -> dict[str, int]:
        block_size = self.batch_size // self.forward_model.settings.members
        return {"batch_size": self.batch_size, "batch_size / model.ensemble.members": block_size}

    def _simulate_step(
        self, states: Tensor, action_noise: Tensor, model_noise: Tensor, block_permutation: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the actions at ``states``, their log-densities, the rewards and the next states."""
        actions, log_probs = self.actor(states, action_noise)
        rewards, next_states = self.forward_model(states, actions, model_noise, block_permutation)
        return actions, log_probs, rewards, next_states

    def _sample_actions(self, states: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        return self.actor(states, noise)

    def _compute_target_values(self, states: Tensor, actions: Tensor, critic_indices: Tensor) -> Tensor:
        return self.critic.compute_target_values(states, actions, critic_indices)

    def _compute_mean_values(self, states: Tensor, actions: Tensor, masks: DropoutMasks | None) -> Tensor:
        return self.critic(states, actions, masks, frozen=True).mean(0)

    def _compute_critic_gradients(
        self, states: Tensor, actions: Tensor, targets: Tensor, masks: DropoutMasks | None
    ) -> tuple[Sequence[Tensor], Metrics]:
        q_values = self.critic(states, actions, masks)
        loss = (q_values - targets).square().mean(1).sum()
        metrics = {"loss/critic": loss.detach(), "q": q_values.detach().mean()}
        return torch.autograd.grad(loss, list(self.critic.online.parameters())), metrics
