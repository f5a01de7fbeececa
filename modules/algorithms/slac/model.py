"""SLAC's sequential latent variable model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

from datamodules import EnvSpec
from datamodules.replay.histories import HistoryBatch
from modules.algorithms.slac.conditional import ConditionalGaussian, reparameterize_noise
from modules.core.metrics import Metrics
from modules.networks.leaky_autoencoder import LeakyDecoder, LeakyEncoder


class Posterior(NamedTuple):
    """A sample from the posterior of B sequences of L frames, time-major."""

    features: Tensor  # [L, B, feature_dim]
    latents: Tensor  # [L, B, z1_dim + z2_dim]
    z1_mean: Tensor  # [L, B, z1_dim]; unused where is_first is true, except at index 0
    z1_std: Tensor


class LatentModel(nn.Module):
    """A model of frames and rewards with the latent z = [z¹, z²]. ``SLAC`` documents the arguments.

    The prior and the posterior share the distribution of z², so only z¹ has a KL term.
    """

    def __init__(
        self,
        spec: EnvSpec,
        filters: int,
        feature_dim: int,
        z1_dim: int,
        z2_dim: int,
        hidden_dim: int,
        decoder_variance: float,
    ) -> None:
        super().__init__()
        self.z1_dim, self.z2_dim, self.latent_dim = z1_dim, z2_dim, z1_dim + z2_dim
        self.decoder_variance = decoder_variance
        self.encoder = LeakyEncoder(spec.observation_shape, filters, feature_dim)
        self.decoder = LeakyDecoder(spec.observation_shape, filters, self.latent_dim)
        self.first_z1_posterior = ConditionalGaussian(feature_dim, hidden_dim, z1_dim)
        self.first_z2_prior = ConditionalGaussian(z1_dim, hidden_dim, z2_dim)
        self.z1_prior = ConditionalGaussian(z2_dim + spec.actions, hidden_dim, z1_dim)
        self.z1_posterior = ConditionalGaussian(z2_dim + feature_dim + spec.actions, hidden_dim, z1_dim)
        self.z2_prior = ConditionalGaussian(self.latent_dim + spec.actions, hidden_dim, z2_dim)
        self.reward_head = ConditionalGaussian(2 * self.latent_dim + spec.actions, hidden_dim, 1)

    def sample_posterior(self, images: Tensor, actions: Tensor, is_first: Tensor, noise: Tensor) -> Posterior:
        """Encode a batch of sequences, and sample their latents.

        Args:
            images: The uint8 frames, [L, B, C, H, W].
            actions: The actions between them, [L − 1, B, A].
            is_first: Where a frame is a copy of frame 0, as in a padded history, [L, B]. So is its latent.
            noise: Standard normal noise, [L, B, z1_dim + z2_dim].
        """
        features = self.encoder(images)
        z1_noise, z2_noise = noise.split([self.z1_dim, self.z2_dim], dim=-1)
        distributions = [self.first_z1_posterior(features[0])]
        z1 = reparameterize_noise(distributions[0], z1_noise[0])
        z2 = reparameterize_noise(self.first_z2_prior(z1), z2_noise[0])
        z1_samples, z2_samples = [z1], [z2]

        z1_steps = self.z1_posterior.bind_contexts(torch.cat([features[1:], actions], dim=-1))
        z2_steps = self.z2_prior.bind_contexts(actions)
        for index, (z1_step, z2_step) in enumerate(zip(z1_steps, z2_steps, strict=True), 1):
            distributions.append(z1_step(z2))
            z1 = reparameterize_noise(distributions[-1], z1_noise[index])
            next_z2 = reparameterize_noise(z2_step(torch.cat([z1, z2], dim=-1)), z2_noise[index])
            z2 = torch.where(is_first[index, :, None], z2, next_z2)
            z1_samples.append(z1)
            z2_samples.append(z2)

        all_z1 = torch.where(is_first[..., None], z1_samples[0], torch.stack(z1_samples))
        return Posterior(
            features,
            torch.cat([all_z1, torch.stack(z2_samples)], dim=-1),
            torch.stack([distribution.loc for distribution in distributions]),
            torch.stack([distribution.scale for distribution in distributions]),
        )

    def sample_history_posterior(self, windows: HistoryBatch, noise: Tensor) -> Posterior:
        """Call :meth:`sample_posterior` on the replayed ``windows``, with ``noise``."""
        return self.sample_posterior(
            windows.observations, windows.previous_actions[1:], windows.is_first, noise
        )

    def sample_prior(self, latents: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """Sample the T latents after ``latents``, [B, Z], given ``actions`` and ``noise``, [T, B, Z]."""
        samples = []
        for action, step_noise in zip(actions, noise, strict=True):
            z2 = latents[:, self.z1_dim :]
            z1 = reparameterize_noise(self.z1_prior(z2, action), step_noise[:, : self.z1_dim])
            z2 = reparameterize_noise(self.z2_prior(z1, z2, action), step_noise[:, self.z1_dim :])
            samples.append(latents := torch.cat([z1, z2], dim=-1))
        return torch.stack(samples)

    def compute_loss(self, windows: HistoryBatch, posterior: Posterior) -> tuple[Tensor, Metrics]:
        """Return the negative ELBO of ``windows`` at ``posterior``, summed over time, and its terms.

        The first real frame of a padded window counts once, through its copy at index 0.
        """
        latents, actions = posterior.latents, windows.previous_actions[1:]
        transition_mask = (windows.is_valid & ~windows.is_first)[1:]
        frame_mask = torch.cat([torch.ones_like(transition_mask[:1]), transition_mask])

        errors = self.decoder(latents) - windows.observations.to(latents.dtype) / 255
        image_losses = errors.square().sum((2, 3, 4)) / (2 * self.decoder_variance)
        reward_distribution = self.reward_head(latents[:-1], actions, latents[1:])
        reward_losses = -reward_distribution.log_prob(windows.rewards[1:, :, None]).squeeze(-1)
        terms = {
            "loss/reconstruction": (image_losses * frame_mask).sum(0).mean(),
            "loss/kl": (self.compute_kl(posterior, actions) * frame_mask).sum(0).mean(),
            "loss/reward": (reward_losses * transition_mask).sum(0).mean(),
        }
        loss = torch.stack(list(terms.values())).sum()
        return loss, {name: value.detach() for name, value in (terms | {"loss/model": loss}).items()}

    def compute_kl(self, posterior: Posterior, actions: Tensor) -> Tensor:
        """Return KL(q(z¹)‖p(z¹)) at each frame of ``posterior``, [L, B], given its L − 1 ``actions``."""
        prior = self.z1_prior(posterior.latents[:-1, :, self.z1_dim :], actions)
        prior_mean = torch.cat([torch.zeros_like(prior.loc[:1]), prior.loc])
        prior_std = torch.cat([torch.ones_like(prior.scale[:1]), prior.scale])
        return kl_divergence(
            Normal(posterior.z1_mean, posterior.z1_std, validate_args=False),
            Normal(prior_mean, prior_std, validate_args=False),
        ).sum(-1)
