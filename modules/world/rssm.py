"""The recurrent state-space model (RSSM) of PlaNet and Dreamer (Hafner et al., arXiv 1811.04551)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional

from modules.acceleration.compilation import compile_for_gpu
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import split_linear

MIN_STD = 0.1


class Posterior(NamedTuple):
    """The filtered states of L steps of B sequences."""

    features: Tensor  # [L, B, S + D]
    outputs: Tensor  # [L, B, 2·S]; μ and the unconstrained σ of the distribution of s


class RSSM(nn.Module):
    """Latent dynamics whose state, the features, joins a Gaussian sample s and a GRU's hidden state h.

    Args:
        action_dim: The size A of an action.
        embedding_dim: The size E of an encoded frame.
        stochastic_dim: The size S of s.
        deterministic_dim: The size D of h.
        hidden_dim: The width of the GRU's input, and of the hidden layers of the prior and the posterior.
        activation: The activation of those three layers.
    """

    def __init__(
        self,
        action_dim: int,
        embedding_dim: int,
        stochastic_dim: int,
        deterministic_dim: int,
        hidden_dim: int,
        activation: nn.Module,
    ) -> None:
        super().__init__()
        self.stochastic_dim, self.deterministic_dim = stochastic_dim, deterministic_dim
        self.feature_dim = stochastic_dim + deterministic_dim
        self.activation = activation
        self.input_layer = init_xavier_(nn.Linear(stochastic_dim + action_dim, hidden_dim))
        self.cell = nn.GRUCell(hidden_dim, deterministic_dim)
        self.prior_hidden = init_xavier_(nn.Linear(deterministic_dim, hidden_dim))
        self.prior_output = init_xavier_(nn.Linear(hidden_dim, 2 * stochastic_dim))
        self.posterior_hidden = init_xavier_(nn.Linear(deterministic_dim + embedding_dim, hidden_dim))
        self.posterior_output = init_xavier_(nn.Linear(hidden_dim, 2 * stochastic_dim))
        nn.init.xavier_uniform_(self.cell.weight_ih)
        nn.init.orthogonal_(self.cell.weight_hh)
        nn.init.zeros_(self.cell.bias_ih)
        nn.init.zeros_(self.cell.bias_hh)

    def observe_sequence(
        self, embeddings: Tensor, previous_actions: Tensor, noise: Tensor, features: Tensor | None = None
    ) -> Posterior:
        """Filter ``embeddings``, [L, B, E], each of which followed one of ``previous_actions``, [L, B, A].

        ``noise``, [L, B, S], is standard normal. ``features``, [B, S + D], is the preceding state, or zeros.
        """
        if features is None:
            features = embeddings.new_zeros(embeddings.shape[1], self.feature_dim)
        sample, hidden = self.split_features(features)
        # The terms without the state are computed for all steps at once, as is the prior in compute_kl.
        sample_weight, action_terms = split_linear(self.input_layer, previous_actions)
        hidden_weight, embedding_terms = split_linear(self.posterior_hidden, embeddings)
        steps = []
        for action_term, embedding_term, step_noise in zip(action_terms, embedding_terms, noise, strict=True):
            hidden = self.cell(self.activation(torch.addmm(action_term, sample, sample_weight)), hidden)
            x = self.activation(torch.addmm(embedding_term, hidden, hidden_weight))
            outputs = self.posterior_output(x)
            sample = _sample_gaussian(outputs, step_noise)
            steps.append((sample, hidden, outputs))
        samples, hidden_states, all_outputs = map(torch.stack, zip(*steps, strict=True))
        return Posterior(torch.cat([samples, hidden_states], dim=-1), all_outputs)

    def imagine_step(self, features: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """Sample the prior after ``actions``, [N, A], in ``features``, [N, S + D], with ``noise``, [N, S]."""
        sample, hidden = self.split_features(features)
        hidden = self.cell(self.activation(self.input_layer(torch.cat([sample, actions], dim=-1))), hidden)
        return torch.cat([_sample_gaussian(self.compute_prior_outputs(hidden), noise), hidden], dim=-1)

    def imagine_sequence(self, features: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """Return the features after each of ``actions``, [H, N, A], with ``noise``, [H, N, S]."""
        steps = [features]
        for step_actions, step_noise in zip(actions, noise, strict=True):
            steps.append(self.imagine_step(steps[-1], step_actions, step_noise))
        return torch.stack(steps)[1:]

    def compute_prior_outputs(self, hidden: Tensor) -> Tensor:
        """Return μ and the unconstrained σ of the prior, [N, 2·S], for ``hidden``, [N, D]."""
        return self.prior_output(self.activation(self.prior_hidden(hidden)))

    def compute_kl(self, posterior: Posterior) -> Tensor:
        """Return KL(posterior ‖ prior) of each step of ``posterior``, [L, B], summed over the dimensions."""
        _, hidden = self.split_features(posterior.features.flatten(0, 1))
        prior_outputs = self.compute_prior_outputs(hidden).view_as(posterior.outputs)
        posterior_normal, prior_normal = (
            Normal(*compute_mean_and_std(outputs), validate_args=False)  # validation is a host read
            for outputs in (posterior.outputs, prior_outputs)
        )
        return kl_divergence(posterior_normal, prior_normal).sum(-1)

    def split_features(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return s and h of ``features``."""
        sample, hidden = features.split([self.stochastic_dim, self.deterministic_dim], dim=-1)
        return sample, hidden


def compute_mean_and_std(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return μ and σ for the ``outputs`` of the prior or the posterior."""
    mean, unconstrained_std = outputs.chunk(2, dim=-1)
    return mean, functional.softplus(unconstrained_std) + MIN_STD


@compile_for_gpu
def _sample_gaussian(outputs: Tensor, noise: Tensor) -> Tensor:
    return torch.addcmul(*compute_mean_and_std(outputs), noise)
