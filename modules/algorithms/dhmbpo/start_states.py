"""The settings of the distribution rollouts, and their backward part."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from datamodules import EnvSpec
from datamodules.runtime.errors import validate_range
from modules.algorithms.dhmbpo.model import DynamicsModel, ModelSettings
from modules.world.backward_policy import BackwardPolicy
from modules.world.normalizer import Normalizer


@dataclass(frozen=True)
class DistributionSettings:
    """The rollouts that supply the start states of the updates.

    Args:
        horizon: The total number of model steps from a real state (D). 0 stores only real states.
        backward_horizon: How many of those steps go backward in time, as in BMPO (k1).
        backward_std: The σ with which the backward policy is sampled. None uses the learned σ.
        backward_window: The number of most recent transitions on which the backward policy trains.
        period: The number of updates between two collections, each of one minibatch of states per update.
        retained_periods: The capacity of the buffer, in collections.
    """

    horizon: int = 20
    backward_horizon: int = 0
    backward_std: float | None = 0.1
    backward_window: int = 10_000
    period: int = 20
    retained_periods: int = 10

    def __post_init__(self) -> None:
        validate_range(0, horizon=self.horizon, backward_std=self.backward_std)
        validate_range(0, self.horizon, backward_horizon=self.backward_horizon)
        validate_range(1, period=self.period, retained_periods=self.retained_periods)
        validate_range(1, backward_window=self.backward_window)


class BackwardSampler(nn.Module):
    """A backward model and BMPO's backward policy, which together sample the predecessors of states.

    Args:
        spec: The task's spaces and termination rule.
        normalizer: The state normalizer, which all networks share.
        hidden_dim: The width of the backward policy's hidden layers.
        ensemble: The settings of the backward model.
        settings: The rollouts' length and the backward policy's σ.
    """

    def __init__(
        self,
        spec: EnvSpec,
        normalizer: Normalizer,
        hidden_dim: int,
        ensemble: ModelSettings,
        settings: DistributionSettings,
    ) -> None:
        super().__init__()
        self.spec, self.normalizer, self.horizon = spec, normalizer, settings.backward_horizon
        self.model = DynamicsModel(normalizer, spec.actions, ensemble, backward=True)
        (state_dim,) = spec.observation_shape
        self.policy = BackwardPolicy(state_dim, spec.actions, hidden_dim, "likelihood", settings.backward_std)

    def sample_predecessors(self, states: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return k1 steps of predecessors of ``states``, [k1, B, O], and a mask, [k1, B].

        The mask is false from a row's first terminal state on, since no update may start in one.
        """
        steps = []
        for _ in range(self.horizon):
            _, states = self.model.step(states, self.policy.sample(self.normalizer(states), rng), rng)
            steps.append(states)
        predecessors = torch.stack(steps)
        return predecessors, self.spec.is_terminal(predecessors).cumsum(0) == 0

    def update_policy(
        self, next_states: Tensor, actions: Tensor, optimizers: dict[str, torch.optim.Optimizer]
    ) -> dict[str, Tensor]:
        """Take one maximum-likelihood step on ``actions`` and the raw ``next_states`` that followed them."""
        return self.policy.update(
            self.normalizer(next_states), actions, torch.zeros_like(actions), optimizers
        )
