"""DHMBPO's policy and critics. Both take raw states."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules import ranks
from modules.algorithms.dhmbpo.layers import DropoutMasks, EnsembleMLP
from modules.core.optimization import make_frozen_copy
from modules.networks.heads.actor_critic import GaussianPolicy
from modules.networks.initializers import init_orthogonal_linear_
from modules.networks.mlp import make_mlp
from modules.world.normalizer import Normalizer

MIN_ACTION_STD = 1e-5
CRITIC_DROPOUT_RATE = 0.001
CRITIC_NORM_EPSILON = 1e-5

BOUND_QUANTILES = (0.01, 0.99)
"""The quantiles of the soft rewards that define the value bounds l and u."""

BOUND_UPDATE_RATE = 3e-4


class SoftplusGaussianPolicy(GaussianPolicy):
    """A tanh-Gaussian with three SiLU layers and σ = softplus(ρ) + 1e-5.

    Args:
        normalizer: The state normalizer, which all networks share.
        hidden_dim: The width of the hidden layers.
        action_dim: The size of an action (A).
    """

    def __init__(self, normalizer: Normalizer, hidden_dim: int, action_dim: int) -> None:
        state_dim = len(normalizer.mean)
        super().__init__(state_dim, hidden_dim, action_dim, exact_log_density=True)
        sizes = (state_dim, *[hidden_dim] * 3, 2 * action_dim)
        self.mlp = nn.Sequential(normalizer, *make_mlp(sizes, init_orthogonal_linear_, nn.SiLU()))

    def compute_mean_and_log_std(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, unbounded_std = outputs.chunk(2, dim=-1)
        return mean, (functional.softplus(unbounded_std) + MIN_ACTION_STD).log()


class BoundedCritics(nn.Module):
    """An ensemble of Q-networks and its target networks. An output of −1 is the value l, and +1 is u.

    Args:
        normalizer: The state normalizer, which all networks share.
        hidden_dim: The width of the three hidden layers.
        action_dim: The size of an action (A).
        critic_count: The number of critics (C).

    Attributes:
        bounds: The value bounds (l, u).
        bound_rate: The rate of the next :meth:`update_bounds`, which is 1 for the first.
    """

    bounds: Tensor
    bound_rate: Tensor

    def __init__(self, normalizer: Normalizer, hidden_dim: int, action_dim: int, critic_count: int) -> None:
        super().__init__()
        self.normalizer = normalizer
        sizes = (len(normalizer.mean) + action_dim, *[hidden_dim] * 3, 1)
        self.online = EnsembleMLP(critic_count, sizes, [CRITIC_NORM_EPSILON] * 3, [CRITIC_DROPOUT_RATE] * 3)
        for parameter in self.online.layers[-1].parameters():
            nn.init.zeros_(parameter)
        self.target = make_frozen_copy(self.online)
        self.register_buffer("bounds", torch.tensor([-1.0, 1.0]))
        self.register_buffer("bound_rate", torch.ones(()))

    def forward(
        self, states: Tensor, actions: Tensor, dropout_masks: DropoutMasks | None, frozen: bool = False
    ) -> Tensor:
        """Return Q_c(``states``, ``actions``), [C, N]. If ``frozen``, the parameters receive no gradient."""
        return self._scale_outputs(self.online(self._make_inputs(states, actions), dropout_masks, frozen))

    def compute_target_values(self, states: Tensor, actions: Tensor, critic_indices: Tensor) -> Tensor:
        """Return the minimum over the target critics ``critic_indices``, clipped to the bounds: [N]."""
        outputs = self.target(self._make_inputs(states, actions), member_indices=critic_indices)
        return self._scale_outputs(outputs).amin(0).clamp(self.bounds[0], self.bounds[1])

    def update_bounds(self, values: Tensor) -> None:
        """Move the bounds toward the ``BOUND_QUANTILES`` of the ``values`` of all ranks."""
        sorted_values = ranks.gather(values.flatten()).sort().values  # torch.quantile reads on the host
        positions = [quantile * (len(sorted_values) - 1) for quantile in BOUND_QUANTILES]
        quantiles = [
            sorted_values[math.floor(position)].lerp(sorted_values[math.ceil(position)], position % 1)
            for position in positions
        ]
        self.bounds.lerp_(torch.stack(quantiles), self.bound_rate)
        self.bound_rate.fill_(BOUND_UPDATE_RATE)

    def _make_inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        return torch.cat([self.normalizer(states), actions], -1)

    def _scale_outputs(self, outputs: Tensor) -> Tensor:
        lower, upper = self.bounds.unbind()
        return (lower + upper) / 2 + outputs.squeeze(-1) * (upper - lower) / 2
