"""Dreamer: learn an actor by backpropagation through imagined rollouts (Hafner et al., arXiv 1912.01603)."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import TanhTransform
from torch.nn import functional

from datamodules import EnvSpec, ranks
from datamodules.replay.histories import HistoryBatch
from datamodules.runtime.errors import validate_range
from modules.algorithms.rssm_agent import RSSMAgent
from modules.core.agent import RandomInputs
from modules.core.metrics import Metrics
from modules.core.optimization import make_adam

MEAN_BOUND, INITIAL_STD, MIN_STD = 5.0, 5.0, 1e-4
"""The limit of the actor's μ, its σ at an output of 0, and the offset of its σ, all before the tanh."""

MODE_SAMPLE_COUNT = 100
"""The number of samples among which evaluation selects the action of the highest density."""


class Dreamer(RSSMAgent):
    """Trains an actor and a value model on rollouts of the prior that start at each posterior state.

    Args:
        horizon: The number of steps in an imagined rollout.
        discount: The discount factor γ.
        return_lambda: The λ of the λ-returns.
        actor_layers: The number of hidden layers of the actor.
        value_layers: The number of hidden layers of the value model.
        actor_learning_rate: The learning rate of the actor.
        value_learning_rate: The learning rate of the value model.
        hidden_dim: The width of the reward model, the actor and the value model.
        reward_layers: The number of hidden layers of the reward model.
        reward_weight: The weight β of the reward loss.
        learning_rate: The learning rate of the world model.
        adam_epsilon: The ε of each Adam optimizer.
        max_grad_norm: The norm to which each optimizer's gradient is clipped. None disables clipping.
    """

    activation_class = nn.ELU
    policy_module_names = ("encoder", "rssm", "actor")

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 15,
        discount: float = 0.99,
        return_lambda: float = 0.95,
        actor_layers: int = 4,
        value_layers: int = 3,
        actor_learning_rate: float = 8e-5,
        value_learning_rate: float = 8e-5,
        hidden_dim: int = 400,
        reward_layers: int = 2,
        reward_weight: float = 1.0,
        learning_rate: float = 6e-4,
        adam_epsilon: float = 1e-7,
        max_grad_norm: float | None = 100.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            spec,
            hidden_dim=hidden_dim,
            reward_layers=reward_layers,
            reward_weight=reward_weight,
            learning_rate=learning_rate,
            adam_epsilon=adam_epsilon,
            max_grad_norm=max_grad_norm,
            **kwargs,
        )
        validate_range(2, horizon=horizon)
        validate_range(1, actor_layers=actor_layers, value_layers=value_layers)
        validate_range(0, 1, discount=discount, return_lambda=return_lambda)
        validate_range(0, actor_learning_rate=actor_learning_rate, value_learning_rate=value_learning_rate)
        self.horizon, self.discount, self.return_lambda = horizon, discount, return_lambda
        self.actor_learning_rate, self.value_learning_rate = actor_learning_rate, value_learning_rate
        self.actor = self.make_head(actor_layers, 2 * spec.actions)
        self.value_model = self.make_head(value_layers, 1)

    def preprocess_observations(self, observations: Tensor, rng: torch.Generator) -> Tensor:
        return observations.movedim(-3, -1).contiguous().to(self.weight_dtype).div_(255).sub_(0.5)

    def compute_kl_loss(self, kl: Tensor) -> Tensor:
        return ranks.differentiable_all_reduce_mean(kl.mean()).clamp(min=self.free_nats)

    def compute_action_distribution(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return μ and σ, [N, A], of the actor's Gaussian before the tanh, for ``features``, [N, F]."""
        mean, unconstrained_std = self.actor(features).chunk(2, dim=-1)
        std = functional.softplus(unconstrained_std + math.log(math.expm1(INITIAL_STD))) + MIN_STD
        return MEAN_BOUND * (mean / MEAN_BOUND).tanh(), std

    def select_actions(self, features: Tensor, rng: torch.Generator, explore: bool) -> Tensor:
        """Sample the actor if ``explore``. Otherwise estimate its mode after the tanh from many samples."""
        mean, std = self.compute_action_distribution(features)
        noise = self.sample_noise(rng, 1 if explore else MODE_SAMPLE_COUNT, *mean.shape)
        pre_tanh = mean + std * noise
        actions = pre_tanh.tanh()
        log_densities = -noise.square() / 2 - TanhTransform().log_abs_det_jacobian(pre_tanh, actions)
        return actions.take_along_dim(log_densities.sum(-1, keepdim=True).argmax(0, keepdim=True), dim=0)[0]

    def sample_random_inputs(self, rng: torch.Generator) -> RandomInputs:
        random_inputs = super().sample_random_inputs(rng)
        for name, size in ("actor", self.spec.actions), ("prior", self.rssm.stochastic_dim):
            noise = self.sample_noise(rng, self.horizon, self.sequence_length, self.batch_size, size)
            random_inputs[name] = ranks.get_local_shard(noise, axis=2).flatten(1, 2)
        return random_inputs

    def compute_gradients(self, batch: HistoryBatch, random_inputs: RandomInputs) -> tuple[Tensor, Metrics]:
        """Also backpropagate the losses of the actor and of the value model, each into its own network."""
        features, metrics = super().compute_gradients(batch, random_inputs)
        imagined = self.imagine_rollouts(features.flatten(0, 1), random_inputs)
        rewards = self.reward_model(imagined[:-1].flatten(0, 1)).view(self.horizon - 1, -1)
        values = self.value_model(imagined.flatten(0, 1)).view(self.horizon, -1)
        returns = compute_lambda_returns(rewards, values[1:], self.discount, self.return_lambda)
        weights = self.discount ** torch.arange(len(returns), device=returns.device, dtype=returns.dtype)
        actor_loss = -(weights[:, None] * returns).mean()
        value_loss = (weights[:, None] * (values[:-1] - returns.detach()).square()).mean() / 2
        # Both losses use one forward pass of the value model. `inputs` stops each gradient at its network.
        value_loss.backward(inputs=list(self.value_model.parameters()), retain_graph=True)
        actor_loss.backward(inputs=list(self.actor.parameters()))
        metrics |= {"loss/actor": actor_loss, "loss/value": value_loss, "value": values.mean()}
        return features, metrics

    def imagine_rollouts(self, features: Tensor, random_inputs: RandomInputs) -> Tensor:
        """Return the features, [H, N, F], after each of the actor's actions from ``features``, [N, F]."""
        steps = []
        for actor_noise, prior_noise in zip(random_inputs["actor"], random_inputs["prior"], strict=True):
            mean, std = self.compute_action_distribution(features.detach())
            features = self.rssm.imagine_step(features, (mean + std * actor_noise).tanh(), prior_noise)
            steps.append(features)
        return torch.stack(steps)

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        make_optimizer = partial(make_adam, device=self.device, eps=self.adam_epsilon)
        return super().build_optimizers() | {
            "actor": make_optimizer(self.actor.parameters(), lr=self.actor_learning_rate),
            "value": make_optimizer(self.value_model.parameters(), lr=self.value_learning_rate),
        }


def compute_lambda_returns(
    rewards: Tensor, next_values: Tensor, discount: float, return_lambda: float
) -> Tensor:
    """Return G_k = r_k + γ·((1 − λ)·V_{k+1} + λ·G_{k+1}), [H, N], bootstrapped from the last value.

    ``rewards`` and ``next_values`` are [H, N]. γ is ``discount``, and λ is ``return_lambda``.
    """
    one_step_terms = rewards + discount * (1 - return_lambda) * next_values
    returns = [next_values[-1]]
    for term in reversed(one_step_terms.unbind()):
        returns.append(term.add(returns[-1], alpha=discount * return_lambda))
    return torch.stack(returns[:0:-1])
