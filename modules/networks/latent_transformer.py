"""MLR's predictive decoder: a transformer over the latents and actions of a window."""

import torch
from torch import Tensor, nn

from modules.acceleration.compilation import compile_for_gpu
from modules.networks.mlp import make_mlp

WEIGHT_STD = 0.02


class TransformerBlock(nn.Module):
    """Pre-norm, single-head self-attention without a causal mask, then an MLP of twice the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value = init_truncated_normal_(nn.Linear(width, 3 * width, bias=False))
        self.attention_output = init_truncated_normal_(nn.Linear(width, width))
        self.mlp = make_mlp((width, 2 * width, width), init_truncated_normal_, nn.GELU())

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform ``tokens``, [B, T, width]."""
        query, key, value = self.query_key_value(self.attention_norm(tokens)).chunk(3, dim=-1)
        # The fused attention kernels have a nondeterministic backward pass, and T is small.
        attention = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        tokens = tokens + self.attention_output(attention @ value)
        return tokens + self.mlp(self.mlp_norm(tokens))


class LatentTransformer(nn.Module):
    """Transforms K latent tokens and K action tokens. The two tokens of a step share a position encoding.

    Args:
        latent_dim: The dimension of a latent, and of each token.
        action_dim: The dimension of an action.
        step_count: The number of steps of a window (K).
        depth: The number of blocks.
    """

    position_encoding: Tensor

    def __init__(self, latent_dim: int, action_dim: int, step_count: int, depth: int) -> None:
        super().__init__()
        self.action_embedding = init_truncated_normal_(nn.Linear(action_dim, latent_dim))
        self.blocks = nn.Sequential(*(TransformerBlock(latent_dim) for _ in range(depth)))
        encoding = make_position_encoding(step_count, latent_dim)
        self.register_buffer("position_encoding", encoding, persistent=False)

    @compile_for_gpu
    def forward(self, latents: Tensor, actions: Tensor) -> Tensor:
        """Return the outputs at the tokens of ``latents``, [K, B, latent_dim], given ``actions``."""
        positions = self.position_encoding[:, None]
        embedded_actions = self.action_embedding(actions.to(latents.dtype))
        tokens = torch.cat([latents + positions, embedded_actions + positions])
        return self.blocks(tokens.transpose(0, 1)).transpose(0, 1)[: len(latents)]


def make_position_encoding(step_count: int, width: int) -> Tensor:
    """Return [``step_count``, ``width``]: columns 2i and 2i + 1 are sin and cos of k / 10000^(2i/width)."""
    angles = torch.arange(step_count)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width].contiguous()


def init_truncated_normal_(layer: nn.Linear) -> nn.Linear:
    """Sample the weight of ``layer`` from N(0, 0.02²) truncated at ±0.02, and zero its bias."""
    nn.init.trunc_normal_(layer.weight, std=WEIGHT_STD, a=-WEIGHT_STD, b=WEIGHT_STD)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
