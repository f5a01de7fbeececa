"""A probabilistic ensemble that models one transition, forward or backward in time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules.replay.batches import TransitionBatch
from datamodules.runtime.errors import validate_range
from modules.acceleration.compilation import compile_when_enabled
from modules.acceleration.cpu_backend import apply_in_chunks
from modules.core.optimization import make_adam, set_gradients
from modules.networks.mlp import EnsembleLinear
from modules.world.gaussian import compute_gaussian_nll, soft_clamp
from modules.world.normalizer import Normalizer

WEIGHT_DECAYS = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
"""The weight decay of each of the five layers."""

MAX_HOLDOUT_SIZE = 5000

LayerParameters = Sequence[tuple[Tensor, Tensor]]
"""The weight and the bias of each layer."""


@dataclass(frozen=True)
class EnsembleSettings:
    """The size and the training settings of an ensemble.

    Args:
        members: The number of networks in the ensemble.
        elites: The number of members that make predictions: those with the lowest holdout error.
        hidden_dim: The width of the four hidden layers.
        learning_rate: Adam's learning rate.
        batch_size: The number of transitions in each member's minibatch.
        holdout: The fraction of the transitions that is held out for validation, up to 5,000 transitions.
        patience: A refit stops after this many consecutive passes in which no member's error fell by 1%.
        max_passes: The maximum number of passes over the training set in a refit. None is no limit.
        max_updates: The maximum number of updates in a refit, which keeps a run's cost linear in its length.
            None is no limit.
    """

    members: int = 7
    elites: int = 5
    hidden_dim: int = 200
    learning_rate: float = 1e-3
    batch_size: int = 256
    holdout: float = 0.2
    patience: int = 6
    max_passes: int | None = None
    max_updates: int | None = None

    def __post_init__(self) -> None:
        validate_range(1, members=self.members, hidden_dim=self.hidden_dim, batch_size=self.batch_size)
        validate_range(1, patience=self.patience, max_passes=self.max_passes, max_updates=self.max_updates)
        validate_range(1, self.members, elites=self.elites)
        validate_range(0, learning_rate=self.learning_rate)
        validate_range(0, 0.5, holdout=self.holdout)

    def get_holdout_size(self, transition_count: int) -> int:
        return min(int(self.holdout * transition_count), MAX_HOLDOUT_SIZE)


class ModelTrainingBatch(NamedTuple):
    inputs: Tensor  # [..., O + A]: (s, a) forward, (s′, a) backward
    targets: Tensor  # [..., 1 + O]: (r, s′ − s) in both directions

    def select_rows(self, indices: Tensor) -> "ModelTrainingBatch":
        return ModelTrainingBatch(self.inputs[indices], self.targets[indices])


class Ensemble(nn.Module):
    """Networks that each predict a diagonal Gaussian over the reward and the state difference.

    Args:
        state_dim: The size of a state (O).
        action_dim: The size of an action (A).
        settings: The ensemble's size and training settings.
        backward: Whether the input is (s′, a) in place of (s, a).
    """

    elites: Tensor
    fitted: Tensor

    def __init__(self, state_dim: int, action_dim: int, settings: EnsembleSettings, backward: bool = False):
        super().__init__()
        self.settings, self.is_backward = settings, backward
        sizes = (state_dim + action_dim, *[settings.hidden_dim] * 4, 2 * (1 + state_dim))
        self.layers = nn.ModuleList(
            EnsembleLinear(settings.members, *pair, _init_truncated_normal_) for pair in pairwise(sizes)
        )
        self.max_log_variance = nn.Parameter(torch.full((1 + state_dim,), 0.5))
        self.min_log_variance = nn.Parameter(torch.full((1 + state_dim,), -10.0))
        self.normaliser = Normalizer(sizes[0])
        self.register_buffer("fitted", torch.tensor(False))
        self.register_buffer("elites", torch.arange(settings.elites))
        self.is_fitted = False  # a host copy of ``fitted``, which acting reads without a synchronization
        self.register_load_state_dict_post_hook(_read_fitted_flag)

    def mark_fitted(self) -> None:
        self.fitted.fill_(True)
        self.is_fitted = True

    def forward(self, inputs: Tensor, layers: LayerParameters | None = None) -> tuple[Tensor, Tensor]:
        """Return the means and log-variances for ``inputs``, [members, N, O + A].

        ``layers`` holds the parameters of a subset of the members. The default is all members.
        """
        *hidden_layers, (output_weight, output_bias) = layers or self._get_layer_parameters()
        x = self.normaliser(inputs)
        for weight, bias in hidden_layers:
            x = functional.silu(torch.bmm(x, weight).add_(bias), inplace=not torch.is_grad_enabled())
        mean, unbounded_log_variance = torch.baddbmm(output_bias, x, output_weight).chunk(2, dim=-1)
        return mean, soft_clamp(unbounded_log_variance, self.min_log_variance, self.max_log_variance)

    def get_elite_parameters(self) -> LayerParameters:
        """Return a detached copy of the elites' parameters."""
        return [
            (weight.detach()[self.elites], bias.detach()[self.elites])
            for weight, bias in self._get_layer_parameters()
        ]

    def make_training_batch(self, transitions: TransitionBatch) -> ModelTrainingBatch:
        states = transitions.next_observation if self.is_backward else transitions.observation
        inputs = torch.cat([states, transitions.action], -1)
        return ModelTrainingBatch(inputs, transitions.get_model_targets())

    def compute_loss(self, batch: ModelTrainingBatch) -> Tensor:
        """Return the loss on ``batch``, [members, B, ...]. The optimizer adds the weight decay."""
        mean, log_variance = self(batch.inputs)
        bound_width = self.max_log_variance.sum() - self.min_log_variance.sum()
        nll = compute_gaussian_nll(mean, log_variance, batch.targets).mean((1, 2)).sum()
        return nll + 0.01 * bound_width

    @torch.no_grad()
    def compute_member_errors(self, batch: ModelTrainingBatch) -> Tensor:
        """Return each member's mean squared error on ``batch``, [N, ...]."""
        inputs = batch.inputs.expand(self.settings.members, -1, -1)
        means = apply_in_chunks(lambda chunk: self(chunk)[0], inputs)
        return (means - batch.targets).square().mean((1, 2))

    def build_optimizer(self) -> torch.optim.Optimizer:
        weights, biases = zip(*self._get_layer_parameters(), strict=True)
        groups = [
            {"params": [weight], "weight_decay": weight_decay}
            for weight, weight_decay in zip(weights, WEIGHT_DECAYS, strict=True)
        ]
        groups.append({"params": [*biases, self.max_log_variance, self.min_log_variance]})
        return make_adam(groups, self.elites.device, lr=self.settings.learning_rate)

    def update(self, batch: ModelTrainingBatch, optimizer: torch.optim.Optimizer) -> None:
        """Take one gradient step on ``batch``, [members, B, ...]."""
        set_gradients(self.parameters(), self._compute_gradients(batch))
        optimizer.step()

    def run_updates(self, batches: ModelTrainingBatch, optimizer: torch.optim.Optimizer) -> None:
        """Call :meth:`update` on each minibatch of ``batches``, [minibatches, members, B, ...]."""
        for batch in zip(*batches, strict=True):
            self.update(ModelTrainingBatch(*batch), optimizer)

    @compile_when_enabled
    def _compute_gradients(self, batch: ModelTrainingBatch) -> Sequence[Tensor]:
        return torch.autograd.grad(self.compute_loss(batch), list(self.parameters()))

    def _get_layer_parameters(self) -> LayerParameters:
        return [(layer.weight, layer.bias) for layer in self.layers]  # type: ignore[misc]


def _read_fitted_flag(ensemble: Ensemble, incompatible_keys: object) -> None:
    ensemble.is_fitted = bool(ensemble.fitted)


def _init_truncated_normal_(weight: Tensor) -> Tensor:
    std = 0.5 / len(weight) ** 0.5
    return nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
