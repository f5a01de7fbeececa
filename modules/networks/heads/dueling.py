"""The noisy dueling head of Rainbow."""

from typing import Literal

import torch
from torch import Tensor, nn

Dueling = Literal["separate", "shared", "none"]


class NoisyLinear(nn.Module):
    """A linear layer with factorized Gaussian noise: W = μ + σ ⊙ (e_out e_inᵀ), b = μ_b + σ_b ⊙ e_out."""

    def __init__(self, in_features: int, out_features: int, sigma: float) -> None:
        super().__init__()
        self.mean, self.noisy = nn.Linear(in_features, out_features), sigma > 0
        self.initial_sigmas = sigma / in_features**0.5, sigma / out_features**0.5  # of the weight and bias
        if self.noisy:
            self.sigma = nn.Linear(in_features, out_features)
            for parameter, value in zip(self.sigma.parameters(), self.initial_sigmas, strict=True):
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor, noise: tuple[Tensor, ...]) -> Tensor:
        """Return Wx + b without materializing W. ``noise`` is (e_in, e_out), or empty to use μ and μ_b."""
        if not (noise and self.noisy):
            return self.mean(x)
        e_in, e_out = noise
        return torch.addcmul(self.mean(x), self.sigma(x * e_in), e_out)


class DuelingStream(nn.Module):
    """The two noisy layers of a value or advantage stream. :class:`DuelingHead` applies them."""

    def __init__(self, input_dim: int, hidden_dim: int, output_dim: int, sigma: float) -> None:
        super().__init__()
        self.first = NoisyLinear(input_dim, hidden_dim, sigma)
        self.second = NoisyLinear(hidden_dim, output_dim, sigma)
        self.noise_sizes = [input_dim, hidden_dim, hidden_dim, output_dim]


class DuelingHead(nn.Module):
    """Maps latents to the parameters of each action's return distribution, [N, A, atoms].

    Args:
        input_dim: The size of a flattened latent.
        hidden_dim: The width of each stream's hidden layer.
        action_count: The number A of discrete actions.
        atom_count: The number of outputs per action.
        sigma: The initial noise scale σ_0. 0 disables the noise.
        dueling: Whether the value stream has its own hidden layer (``separate``), uses that of the advantage
            stream (``shared``), or is omitted (``none``).
        gradient_scale: The factor applied to the gradient with respect to the latents.
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        action_count: int,
        atom_count: int,
        sigma: float,
        dueling: Dueling = "separate",
        gradient_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.atom_count, self.gradient_scale = atom_count, gradient_scale
        self.value = None if dueling == "none" else DuelingStream(input_dim, hidden_dim, atom_count, sigma)
        self.advantage = DuelingStream(input_dim, hidden_dim, action_count * atom_count, sigma)
        if self.value and dueling == "shared":
            self.value.first = self.advantage.first
        self.streams = [stream for stream in (self.value, self.advantage) if stream]
        self.noise_sizes = [size for stream in self.streams for size in stream.noise_sizes]

    def forward(self, z: Tensor, noise: Tensor | None) -> Tensor:
        """Return value + advantage − mean advantage, or only the advantage if there is no value stream.

        Args:
            z: Feature maps, [N, rows, columns, channels], or G batches of them, [G, N, ...].
            noise: One standard normal vector for all layers, one per batch as [G, 1, features], or None to
                use the mean weights.
        """
        factors = () if noise is None else (noise.sign() * noise.abs().sqrt()).split(self.noise_sizes, -1)
        z = z.flatten(-3)
        if z.requires_grad:
            z = z.detach().lerp(z, self.gradient_scale)
        hidden = self.advantage.first(z, factors[-4:-2]).relu()
        advantage = self.advantage.second(hidden, factors[-2:]).unflatten(-1, (-1, self.atom_count))
        if self.value is None:
            return advantage
        if self.value.first is not self.advantage.first:
            hidden = self.value.first(z, factors[:2]).relu()
        value = self.value.second(hidden, factors[2:4]).unsqueeze(-2)
        return value + advantage - advantage.mean(-2, keepdim=True)


class HeadProjection(nn.Module):
    """The projection g on Atari. It shares the mean weights of the first layer of each stream of ``head``.

    With ``advantage_only``, it omits the value stream.
    """

    def __init__(self, head: DuelingHead, advantage_only: bool = False) -> None:
        super().__init__()
        streams = [head.advantage] if advantage_only else head.streams
        self.layers = nn.ModuleList(stream.first.mean for stream in streams)
        self.out_features = sum(stream.first.mean.out_features for stream in streams)

    def forward(self, z: Tensor) -> Tensor:
        features = z.flatten(-3)
        return torch.cat([layer(features) for layer in self.layers], dim=-1)
