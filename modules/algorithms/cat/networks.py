"""The networks, rewards and losses of one stage of adversarial imitation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.algorithms.trpo import NormalPolicy
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import make_mlp
from modules.world.gaussian import sample_normal_like
from modules.world.normalizer import Normalizer

MAX_STANDARDIZED_INPUT = 5.0


class RunningNormalizer(Normalizer):
    """Standardizes features with the statistics of all rows that :meth:`update_statistics` has received."""

    variance: Tensor
    row_count: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__(feature_count)
        self.register_buffer("variance", torch.zeros(feature_count))
        self.register_buffer("row_count", torch.tensor(0))

    def update_statistics(self, rows: Tensor) -> None:
        """Add ``rows``, [N, features]. A feature that has been constant keeps a ``std`` of 1."""
        variance, mean = torch.var_mean(rows, 0, correction=0)
        weight = len(rows) / self.row_count.add_(len(rows)).to(rows.dtype)
        self.variance.lerp_(variance, weight).add_(weight * (1 - weight) * (mean - self.mean).square())
        self.mean.lerp_(mean, weight)
        self.std.copy_(self.variance.sqrt().where(self.variance >= 1e-12, 1))


class Discriminator(nn.Module):
    """Maps rows [s, a] to the logit of D, the probability that they are the expert's."""

    def __init__(self, pair_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.normalizer = RunningNormalizer(pair_dim)
        self.mlp = make_mlp((pair_dim, hidden_dim, hidden_dim, 1), init_xavier_, nn.Tanh())

    def forward(self, pairs: Tensor) -> Tensor:
        return self.mlp(self.normalizer(pairs)).squeeze(-1)

    def compute_rewards(self, pairs: Tensor) -> Tensor:
        """Return −ln(1 − D + 1e-8) for each row of ``pairs``."""
        return -((-self(pairs)).sigmoid() + 1e-8).log()

    def compute_loss(self, policy_pairs: Tensor, expert_pairs: Tensor, entropy_bonus: float) -> Tensor:
        """Return the cross-entropies of both sets, minus ``entropy_bonus`` times the mean entropy of D."""
        policy_logits, expert_logits = self(policy_pairs), self(expert_pairs)
        cross_entropy = functional.softplus(-expert_logits).mean() + functional.softplus(policy_logits).mean()
        logits = torch.cat([policy_logits, expert_logits])
        entropy = functional.softplus(logits) - logits * logits.sigmoid()
        return cross_entropy - entropy_bonus * entropy.mean()


class Imitator(nn.Module):
    """A policy, its value function and its discriminator. The last ``state_dim`` inputs are the state.

    Args:
        input_dim: The size of an observation.
        state_dim: The size of a state.
        action_dim: The size of an action.
        hidden_dim: The width of the two hidden layers of each network.
        initial_std: The policy's initial σ.
    """

    def __init__(
        self, input_dim: int, state_dim: int, action_dim: int, hidden_dim: int, initial_std: float
    ) -> None:
        super().__init__()
        self.state_dim = state_dim
        self.normalizer = RunningNormalizer(input_dim)
        self.policy = NormalPolicy(input_dim, hidden_dim, action_dim)
        nn.init.constant_(self.policy.log_std, math.log(initial_std))
        self.value = make_mlp((input_dim, hidden_dim, hidden_dim, 1), init_xavier_, nn.Tanh())
        self.discriminator = Discriminator(state_dim + action_dim, hidden_dim)

    def normalize_observations(self, observations: Tensor) -> Tensor:
        """Return the input of the policy and of the value function for raw ``observations``."""
        inputs = self.normalizer(observations.to(self.normalizer.mean.dtype))
        return inputs.clamp(-MAX_STANDARDIZED_INPUT, MAX_STANDARDIZED_INPUT)

    def compute_mean_actions(self, observations: Tensor) -> Tensor:
        """Return the policy's unclipped mean for ``observations``."""
        return self.policy.mean(self.normalize_observations(observations))

    @torch.no_grad()
    def sample_actions(self, observations: Tensor, rng: torch.Generator) -> Tensor:
        """Sample unclipped float32 actions for ``observations``."""
        mean = self.compute_mean_actions(observations)
        return mean.addcmul(self.policy.log_std.exp(), sample_normal_like(mean, rng)).float()

    def make_pairs(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return the discriminator's input: the states in ``observations``, and the executed ``actions``."""
        return torch.cat([observations[..., -self.state_dim :], actions.clamp(-1, 1)], -1)

    def compute_rewards(self, observations: Tensor, actions: Tensor) -> Tensor:
        """Return the policy's reward for taking ``actions`` at ``observations``."""
        return self.discriminator.compute_rewards(self.make_pairs(observations, actions))


class Corrector(Imitator):
    """An imitator that observes [a′, s], and loses ``action_penalty``·mean (a − a′)² of its reward."""

    def __init__(
        self, state_dim: int, action_dim: int, hidden_dim: int, initial_std: float, action_penalty: float
    ) -> None:
        super().__init__(action_dim + state_dim, state_dim, action_dim, hidden_dim, initial_std)
        self.action_penalty = action_penalty

    def get_distorted_actions(self, observations: Tensor) -> Tensor:
        """Return the a′ in ``observations``."""
        return observations[..., : -self.state_dim]

    def compute_rewards(self, observations: Tensor, actions: Tensor) -> Tensor:
        penalties = (actions - self.get_distorted_actions(observations)).square().mean(-1)
        return super().compute_rewards(observations, actions) - self.action_penalty * penalties
