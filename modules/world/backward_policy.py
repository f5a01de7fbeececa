"""The backward policy π̃(a | s′): the distribution of the action that preceded a state."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.acceleration.cpu_backend import apply_in_chunks
from modules.core.optimization import backward_and_step, make_adam
from modules.networks.initializers import init_xavier_
from modules.networks.mlp import make_mlp
from modules.world.gaussian import compute_gaussian_nll, sample_truncated_normal, soft_clamp

BackwardLoss = Literal["likelihood", "gan"]


class BackwardPolicy(nn.Module):
    """A diagonal Gaussian, trained on real pairs (a, s′).

    Args:
        state_dim: The size of a state (O).
        action_dim: The size of an action (A).
        hidden_dim: The width of the two hidden layers.
        loss: ``likelihood`` is maximum likelihood. ``gan`` trains it as a conditional GAN's generator.
        std: The σ of :meth:`sample`. None uses the learned σ.
    """

    def __init__(
        self, state_dim: int, action_dim: int, hidden_dim: int, loss: BackwardLoss, std: float | None
    ) -> None:
        super().__init__()
        self.std = std
        self.mlp = make_mlp((state_dim, hidden_dim, hidden_dim, 2 * action_dim), init_xavier_)
        discriminator_sizes = (state_dim + action_dim, hidden_dim, hidden_dim, 1)
        self.discriminator = make_mlp(discriminator_sizes, init_xavier_) if loss == "gan" else None

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance for ``states``, [N, O]."""
        mean, unbounded_log_variance = apply_in_chunks(self.mlp, states).chunk(2, dim=-1)
        return mean.tanh(), soft_clamp(unbounded_log_variance, -10.0, 1.0)

    @torch.no_grad()
    def sample(self, states: Tensor, rng: torch.Generator) -> Tensor:
        mean, log_variance = self(states)
        std = (log_variance / 2).exp() if self.std is None else self.std
        return (mean + std * sample_truncated_normal(mean.shape, rng)).clamp(-1, 1)

    def update(
        self, states: Tensor, actions: Tensor, noise: Tensor, optimizers: dict[str, torch.optim.Optimizer]
    ) -> dict[str, Tensor]:
        """Take one step on ``actions`` and the ``states`` after them. Only the GAN uses ``noise``, [N, A]."""
        mean, log_variance = self(states)
        metrics = {}
        if self.discriminator is None:
            loss = compute_gaussian_nll(mean, log_variance, actions).mean()
        else:
            generated_actions = (mean + (log_variance / 2).exp() * noise).clamp(-1, 1)
            real_pairs = torch.cat([states, actions], -1)
            fake_pairs = torch.cat([states, generated_actions], -1)
            real_logits, fake_logits = self.discriminator(real_pairs), self.discriminator(fake_pairs.detach())
            error_logits = torch.cat([-real_logits, fake_logits], dim=-1)
            discriminator_loss = functional.softplus(error_logits).sum(-1).mean()
            backward_and_step(discriminator_loss, optimizers["discriminator"])
            metrics["loss/discriminator"] = discriminator_loss.detach()
            loss = -functional.logsigmoid(self.discriminator(fake_pairs)).mean()
        backward_and_step(loss, optimizers["backward_policy"])
        return metrics | {"loss/backward_policy": loss.detach()}

    def build_optimizers(
        self, device: torch.device, learning_rate: float
    ) -> dict[str, torch.optim.Optimizer]:
        if self.discriminator is None:
            return {"backward_policy": make_adam(self.mlp.parameters(), device, lr=learning_rate)}
        # At equal learning rates the two networks oscillate, and the generator's σ collapses.
        return {
            "backward_policy": make_adam(self.mlp.parameters(), device, lr=learning_rate, betas=(0.5, 0.999)),
            "discriminator": make_adam(
                self.discriminator.parameters(), device, lr=10 * learning_rate, betas=(0.5, 0.999)
            ),
        }
