"""Planners, which select an action by simulating its return in a model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.runtime.errors import validate_range
from modules.acceleration.cpu_backend import use_onednn_matmul
from modules.world.gaussian import sample_normal_like, sample_truncated_normal
from modules.world.simulator import Dynamics, Policy


def compute_rollout_returns(
    states: Tensor,
    select_actions: Callable[[Tensor, int], Tensor],
    horizon: int,
    dynamics: Dynamics,
    is_terminal: Callable[[Tensor], Tensor],
    discount: float = 1.0,
    value_function: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return Σ γ^i·r_i + γ^H·V(s_H) for each of ``states``, up to and including a terminal transition.

    ``select_actions(states, i)`` returns the actions of step i. A non-finite return is replaced by −10⁶.
    """
    returns = states.new_zeros(states.shape[:-1])
    not_done = torch.ones_like(states[..., 0], dtype=torch.bool)
    with use_onednn_matmul(states.device):
        for step in range(horizon):
            rewards, states = dynamics(states, select_actions(states, step))
            returns += discount**step * rewards.where(not_done, 0)
            not_done &= ~is_terminal(states)
        if value_function is not None:
            returns += discount**horizon * value_function(states).where(not_done, 0)
    return returns.where(returns.isfinite(), -1e6)


def plan_random_shooting(
    state: Tensor,
    candidates: Tensor,
    policy: Policy,
    horizon: int,
    dynamics: Dynamics,
    is_terminal: Callable[[Tensor], Tensor],
    discount: float,
    value_function: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the first action among ``candidates``, [N, A], with the highest return from ``state``, [O].

    ``policy`` selects the later actions. This is BMPO's MPC.
    """

    def select_actions(states: Tensor, step: int) -> Tensor:
        return policy(states) if step else candidates

    states = state.expand(len(candidates), -1)
    returns = compute_rollout_returns(
        states, select_actions, horizon, dynamics, is_terminal, discount, value_function
    )
    return candidates[returns.argmax(0, keepdim=True)][0]  # a scalar index would cause a host read


@dataclass(frozen=True)
class CEM:
    """The cross-entropy method, over plans whose actions are in [−1, 1].

    Args:
        horizon: The number of steps in a plan.
        population: The number of plans sampled in each iteration.
        elites: The number of best plans to which the sampling distribution is fitted.
        iterations: The maximum number of iterations. The plan stops changing once no variance exceeds 0.001.
        momentum: The weight of the previous mean and variance in each iteration's update.
    """

    horizon: int = 30
    population: int = 500
    elites: int = 50
    iterations: int = 5
    momentum: float = 0.1

    def __post_init__(self) -> None:
        validate_range(1, horizon=self.horizon, population=self.population, iterations=self.iterations)
        validate_range(1, self.population, elites=self.elites)
        validate_range(0, 1, momentum=self.momentum)

    def optimize_plan(
        self, mean: Tensor, score_plans: Callable[[Tensor], Tensor], rng: torch.Generator
    ) -> Tensor:
        """Maximize ``score_plans``, which takes [population, H, A], starting from the plan ``mean``."""
        variance = torch.full_like(mean, 2**2 / 16)
        for _ in range(self.iterations):
            has_converged = variance.max() <= 0.001  # a mask and not a break, so that a graph can capture it
            std = variance.sqrt().minimum((1 - mean.abs()) / 2)
            plans = mean + std * sample_truncated_normal((self.population, *mean.shape), rng)
            elite_plans = plans[score_plans(plans).topk(self.elites).indices]
            elite_variance, elite_mean = torch.var_mean(elite_plans, 0, correction=0)
            mean = mean.where(has_converged, elite_mean.lerp(mean, self.momentum))
            variance = variance.where(has_converged, elite_variance.lerp(variance, self.momentum))
        return mean


@dataclass(frozen=True)
class ClippedCEM:
    """PlaNet's cross-entropy method, which starts from N(0, 1) and clips its samples to [−1, 1].

    Args:
        horizon: The number of steps in a plan.
        population: The number of plans sampled in each iteration.
        elites: The number of best plans to which the sampling distribution is fitted.
        iterations: The number of iterations.
    """

    horizon: int = 12
    population: int = 1000
    elites: int = 100
    iterations: int = 10

    def __post_init__(self) -> None:
        validate_range(1, horizon=self.horizon, population=self.population, iterations=self.iterations)
        validate_range(1, self.population, elites=self.elites)

    def optimize_plans(
        self, batch_size: int, action_dim: int, score_plans: Callable[[Tensor], Tensor], rng: torch.Generator
    ) -> Tensor:
        """Return the mean plans, [H, B, A], of ``batch_size`` independent searches, sampled with ``rng``.

        ``score_plans`` maps plans, [H, B, population, ``action_dim``], to their scores, [B, population].
        """
        mean = torch.zeros(self.horizon, batch_size, 1, action_dim, device=rng.device)
        std = torch.ones_like(mean)
        for _ in range(self.iterations):
            noise = sample_normal_like(mean.expand(-1, -1, self.population, -1), rng)
            plans = torch.addcmul(mean, std, noise).clamp_(-1, 1)
            with use_onednn_matmul(plans.device):
                indices = score_plans(plans).topk(self.elites).indices
            elite_plans = plans.take_along_dim(indices[None, :, :, None], dim=2)
            variance, mean = torch.var_mean(elite_plans, 2, correction=0, keepdim=True)
            std = (variance + 1e-6).sqrt()
        return mean.squeeze(2)
