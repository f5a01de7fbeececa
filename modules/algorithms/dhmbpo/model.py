"""DHMBPO's dynamics model: a deep ensemble whose noise does not depend on the input."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.runtime.errors import validate_range
from modules.algorithms.dhmbpo.layers import ClampedNormalizer, DropoutMasks, EnsembleMLP
from modules.core.optimization import make_adam
from modules.world.gaussian import compute_gaussian_nll
from modules.world.normalizer import Normalizer

NORM_EPSILONS = (1.0, 0.1, 0.01)
DROPOUT_RATES = (0.0075, 0.005, 0.0025)
WEIGHT_DECAYS = (2.5e-4, 5e-4, 7.5e-4, 1e-3)
"""The decoupled weight decay of each layer's weight and bias."""

LOG_STD_WEIGHT_DECAY = 0.01
MIN_LOG_STD = math.log(0.001)
"""The value below which the loss has no incentive to decrease log σ."""


@dataclass(frozen=True)
class ModelSettings:
    """The size and the training settings of DHMBPO's ensemble.

    Args:
        members: The number of networks (M). It must divide each device's share of ``model.batch_size``.
        hidden_dim: The width of the three hidden layers.
        learning_rate: AdamW's learning rate.
        batch_size: The number of transitions in a minibatch, which all members share.
        improvement_timeout: A refit stops after more than this many consecutive iterations with a validation
            score above the best. An iteration has up to six updates. None is 50·ln(1 + state size).
        max_iterations: The maximum number of iterations in a refit. None is 250·ln(1 + state size).
        first_refit_scale: The multiplier (K) of both limits at the first refit.
        max_transitions: The maximum number of transitions in a refit. More are subsampled.
    """

    members: int = 8
    hidden_dim: int = 256
    learning_rate: float = 1e-3
    batch_size: int = 2048
    improvement_timeout: int | None = None
    max_iterations: int | None = None
    first_refit_scale: int = 5
    max_transitions: int = 100_000

    def __post_init__(self) -> None:
        validate_range(2, members=self.members)
        validate_range(1, hidden_dim=self.hidden_dim, batch_size=self.batch_size)
        validate_range(1, improvement_timeout=self.improvement_timeout, max_iterations=self.max_iterations)
        validate_range(1, first_refit_scale=self.first_refit_scale, max_transitions=self.max_transitions)
        validate_range(0, learning_rate=self.learning_rate)

    def get_iteration_limits(self, state_dim: int, is_first_refit: bool) -> tuple[int, int]:
        """Return the improvement timeout and the maximum iteration count for states of size ``state_dim``."""
        scale = self.first_refit_scale if is_first_refit else 1
        timeout = self.improvement_timeout or 50 * math.log1p(state_dim)
        max_iterations = self.max_iterations or 250 * math.log1p(state_dim)
        return int(scale * timeout), int(scale * max_iterations)


class ModelBatch(NamedTuple):
    """Raw transitions. A backward model's ``states`` are s′."""

    states: Tensor  # [N, O]
    actions: Tensor  # [N, A]
    targets: Tensor  # [N, 1 + O]: (r, s′ − s) in both directions
    weights: Tensor  # [N, M]: each member's bootstrap weight

    def select_rows(self, indices: Tensor) -> "ModelBatch":
        return ModelBatch(*(field.index_select(0, indices) for field in self))


class DynamicsModel(nn.Module):
    """M networks that predict the normalized reward and state difference, each with a learned vector σ.

    Args:
        normalizer: The state normalizer, which all networks share.
        action_dim: The size of an action (A).
        settings: The ensemble's size and training settings.
        backward: Whether it predicts s from (s′, a) in place of s′ from (s, a).
    """

    def __init__(
        self, normalizer: Normalizer, action_dim: int, settings: ModelSettings, backward: bool = False
    ) -> None:
        super().__init__()
        self.settings, self.is_backward, state_dim = settings, backward, len(normalizer.mean)
        self.normalizer, self.target_normalizer = normalizer, ClampedNormalizer(1 + state_dim)
        sizes = (state_dim + action_dim, *[settings.hidden_dim] * 3, 1 + state_dim)
        self.mlp = EnsembleMLP(settings.members, sizes, NORM_EPSILONS, DROPOUT_RATES)
        self.log_std = nn.Parameter(torch.zeros(settings.members, 1, 1 + state_dim))

    def forward(
        self, states: Tensor, actions: Tensor, noise: Tensor, block_permutation: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Sample rewards [B] and next states [B, O]. The gradient reaches only ``states`` and ``actions``.

        The rows form M consecutive blocks, and member m predicts block ``block_permutation[m]``. The
        standard normal ``noise``, [B, O], perturbs the state and not the reward.
        """
        inputs, noise = (
            rows.unflatten(0, (self.settings.members, -1)).index_select(0, block_permutation)
            for rows in (self._make_inputs(states, actions), functional.pad(noise, (1, 0)))
        )
        samples = self.mlp(inputs, frozen=True) + self.log_std.detach().exp() * noise
        samples = torch.zeros_like(samples).index_copy(0, block_permutation, samples)
        return self._decode_outputs(states, samples.flatten(0, 1))

    @torch.no_grad()
    def step_mean(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Predict any number of ``states`` and ``actions`` with the average of the members' means."""
        return self._decode_outputs(states, self.mlp(self._make_inputs(states, actions)).mean(0))

    @torch.no_grad()
    def step(self, states: Tensor, actions: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Call :meth:`forward` on any number of ``states`` and ``actions``, with noise from ``rng``."""
        row_count, member_count = len(states), self.settings.members
        states, actions = (functional.pad(x, (0, 0, 0, -row_count % member_count)) for x in (states, actions))
        noise = torch.randn(states.shape, generator=rng, device=rng.device)
        permutation = torch.rand(member_count, generator=rng, device=rng.device).argsort()
        rewards, predicted_states = self(states, actions, noise, permutation)
        return rewards[:row_count], predicted_states[:row_count]

    def compute_loss(
        self, batch: ModelBatch, reward_noise: Tensor, dropout_masks: DropoutMasks | None
    ) -> Tensor:
        """Return the weighted negative log-likelihood. ``reward_noise``, [M, N], is added to raw rewards."""
        means = self.mlp(self._make_inputs(batch.states, batch.actions), dropout_masks)
        target_noise = functional.pad(reward_noise[..., None], (0, batch.states.shape[1]))
        errors = (means - self.target_normalizer(batch.targets + target_noise)) * (-self.log_std).exp()
        row_losses = (errors.square() / 2 + self.log_std.clamp(min=MIN_LOG_STD)).sum(-1)
        return (batch.weights.T * row_losses).mean(1).sum()

    def compute_validation_scores(self, batch: ModelBatch) -> Tensor:
        """Return each row's negative log-likelihood under one Gaussian that summarizes the members: [N]."""
        means = self.mlp(self._make_inputs(batch.states, batch.actions))
        variance = means.var(0) + (2 * self.log_std.mean(0)).exp()
        targets = self.target_normalizer(batch.targets)
        return compute_gaussian_nll(means.mean(0), variance.log(), targets).sum(-1) / 2

    def build_optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {"params": list(layer.parameters()), "weight_decay": weight_decay}
            for layer, weight_decay in zip(self.mlp.layers, WEIGHT_DECAYS, strict=True)
        ]
        groups.append({"params": [self.log_std], "weight_decay": LOG_STD_WEIGHT_DECAY})
        return make_adam(
            groups, self.log_std.device, lr=self.settings.learning_rate, decoupled_weight_decay=True
        )

    def _make_inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.normalizer(states), actions], -1)

    def _decode_outputs(self, states: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Convert the normalized ``outputs``, (r, s′ − s), to rewards and predicted states."""
        outputs = self.target_normalizer.undo_normalization(outputs)
        return outputs[:, 0], states - outputs[:, 1:] if self.is_backward else states + outputs[:, 1:]
