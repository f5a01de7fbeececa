"""Proximal policy optimization (Schulman et al., arXiv 1707.06347) for discrete actions from pixels."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, ranks
from datamodules.runtime.errors import UserError, validate_range
from modules.algorithms.simple.layers import compute_cross_entropies
from modules.core.advantages import compute_gae
from modules.core.metrics import Metrics
from modules.core.optimization import make_adam

INIT_GAIN = 1.5
ADAM_BETAS, ADAM_EPSILON = (0.85, 0.997), 1e-6
ADVANTAGE_EPSILON = 1e-8


class Rollouts(NamedTuple):
    """B rollouts of T transitions, time-major."""

    observations: Tensor  # [T + 1, B, C, H, W], uint8
    actions: Tensor  # [T, B]
    rewards: Tensor  # [T, B]
    not_done: Tensor  # [T, B]; false if the transition ends its episode


class PolicyBatch(NamedTuple):
    """Transitions with the targets of PPO. All fields have the leading axes [T, B]."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor  # of the actions, under the policy that selected them
    advantages: Tensor
    returns: Tensor


class PolicyNetwork(nn.Module):
    """Convolutions and one hidden layer, shared by the action logits and the value.

    :class:`~modules.SimPLe` documents the arguments.
    """

    def __init__(
        self,
        spec: EnvSpec,
        filters: tuple[int, ...],
        kernels: tuple[int, ...],
        strides: tuple[int, ...],
        hidden_dim: int,
    ) -> None:
        super().__init__()
        if not len(filters) == len(kernels) == len(strides) > 0:
            raise UserError(
                "filters, kernels and strides must have the same positive length, not "
                f"{len(filters)}, {len(kernels)} and {len(strides)}."
            )
        validate_range(1, filters=min(filters), kernels=min(kernels), strides=min(strides))
        validate_range(1, hidden_dim=hidden_dim)
        channels, height, width = spec.observation_shape
        self.trunk = nn.Sequential()
        for filter_count, kernel, stride in zip(filters, kernels, strides, strict=True):
            self.trunk.extend([nn.Conv2d(channels, filter_count, kernel, stride, kernel // 2), nn.ReLU()])
            channels = filter_count
            height, width = ((size - kernel % 2) // stride + 1 for size in (height, width))
        self.trunk.extend([nn.Flatten(), nn.Linear(channels * height * width, hidden_dim), nn.ReLU()])
        self.logit_head, self.value_head = nn.Linear(hidden_dim, spec.actions), nn.Linear(hidden_dim, 1)
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, INIT_GAIN)
                nn.init.zeros_(layer.bias)
        self.to(memory_format=torch.channels_last)

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.value_head.weight.dtype

    def build_optimizer(self, learning_rate: float) -> torch.optim.Adam:
        device = self.value_head.weight.device
        return make_adam(self.parameters(), device, lr=learning_rate, betas=ADAM_BETAS, eps=ADAM_EPSILON)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, [..., A], and the values, [...], of uint8 ``observations``, [..., C, H, W]."""
        images = observations.flatten(0, -4).to(self.weight_dtype, memory_format=torch.channels_last)
        features = self.trunk(images / 255).unflatten(0, observations.shape[:-3])
        return self.logit_head(features), self.value_head(features).squeeze(-1)


@dataclass(frozen=True)
class PPOSettings:
    """One PPO iteration on a batch of rollouts.

    Args:
        discount: The discount factor γ.
        gae_lambda: The λ of generalized advantage estimation.
        clip_range: The distance from 1 at which the probability ratio is clipped.
        entropy_weight: The weight of the entropy bonus.
        learning_rate: Adam's learning rate.
        max_gradient_norm: The norm to which the gradient is clipped.
        epochs: The number of passes over the rollouts.
        minibatch_length: The number of time steps in a minibatch, each from all rollouts.
    """

    discount: float = 0.99
    gae_lambda: float = 0.95
    clip_range: float = 0.1
    entropy_weight: float = 0.01
    learning_rate: float = 1e-4
    max_gradient_norm: float = 0.5
    epochs: int = 3
    minibatch_length: int = 20

    def __post_init__(self) -> None:
        validate_range(0, 1, discount=self.discount, gae_lambda=self.gae_lambda, clip_range=self.clip_range)
        validate_range(0, entropy_weight=self.entropy_weight, learning_rate=self.learning_rate)
        validate_range(0, max_gradient_norm=self.max_gradient_norm)
        validate_range(1, epochs=self.epochs, minibatch_length=self.minibatch_length)

    @property
    def min_transition_count(self) -> int:
        """The number of transitions per rollout that fills one minibatch."""
        return -(-self.minibatch_length // self.epochs)

    def count_minibatches(self, transition_count: int) -> int:
        """Return the number of updates of an iteration on rollouts of ``transition_count`` transitions."""
        return self.epochs * transition_count // self.minibatch_length

    def sample_minibatch_indices(self, transition_count: int, rng: torch.Generator) -> Tensor:
        """Cut one permutation of ``transition_count`` time indices per epoch into rows, one per minibatch."""
        indices = torch.cat(
            [torch.randperm(transition_count, generator=rng, device=rng.device) for _ in range(self.epochs)]
        )
        return indices.unfold(0, self.minibatch_length, self.minibatch_length)


@torch.no_grad()
def compute_targets(policy: PolicyNetwork, rollouts: Rollouts, settings: PPOSettings) -> PolicyBatch:
    """Evaluate ``rollouts`` with the ``policy`` that collected them. Standardize advantages across ranks."""
    outputs = [policy(chunk) for chunk in rollouts.observations.split(settings.minibatch_length)]
    logits, values = map(torch.cat, zip(*outputs, strict=True))
    advantages = compute_gae(
        rollouts.rewards, values, rollouts.not_done, settings.discount, settings.gae_lambda
    )
    std, mean = torch.std_mean(ranks.gather(advantages), correction=0)
    return PolicyBatch(
        observations=rollouts.observations[:-1],
        actions=rollouts.actions,
        log_probs=-compute_cross_entropies(logits[:-1], rollouts.actions),
        advantages=(advantages - mean) / (std + ADVANTAGE_EPSILON),
        returns=advantages + values[:-1],
    )


def compute_clipped_losses(ratios: Tensor, advantages: Tensor, clip_range: float) -> Tensor:
    """Return the negated surrogate objective for the probability ``ratios`` and their ``advantages``."""
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip_range, 1 + clip_range) * advantages)


def compute_ppo_loss(
    policy: PolicyNetwork, batch: PolicyBatch, settings: PPOSettings
) -> tuple[Tensor, Metrics]:
    """Return the loss of ``policy`` on ``batch``, and its terms."""
    logits, values = policy(batch.observations)
    ratios = (-compute_cross_entropies(logits, batch.actions) - batch.log_probs).exp()
    policy_loss = compute_clipped_losses(ratios, batch.advantages, settings.clip_range).mean()
    value_loss = (values - batch.returns).square().mean()
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()
    terms = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    loss = policy_loss + value_loss - settings.entropy_weight * entropy
    return loss, {name: term.detach() for name, term in terms.items()}
