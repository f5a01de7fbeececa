"""MLR's transformer decoder."""

import math

import pytest
import torch
from torch import nn

from modules.networks.latent_transformer import LatentTransformer, TransformerBlock, make_position_encoding


def test_mlr_decoder():
    decoder = LatentTransformer(latent_dim=50, action_dim=6, step_count=16, depth=2)
    latents, actions = torch.randn(16, 3, 50), torch.randn(16, 3, 6)
    for block in decoder.blocks:
        assert sum(parameter.numel() for parameter in block.parameters()) == 20_400
        nn.init.zeros_(block.attention_output.weight)
        nn.init.zeros_(block.mlp[-1].weight)
    assert decoder(latents, actions).equal(latents + decoder.position_encoding[:, None])
    assert decoder.position_encoding[1, :2].tolist() == pytest.approx([0.841471, 0.540302], abs=1e-6)


@pytest.mark.parametrize("width", [50, 5])
def test_position_encoding_alternates_sines_and_cosines(width):
    expected = [
        (math.cos if column % 2 else math.sin)(15 / 10_000 ** (2 * (column // 2) / width))
        for column in range(width)
    ]
    assert make_position_encoding(16, width)[15].tolist() == pytest.approx(expected, abs=1e-5)


def test_block_equals_pytorchs_encoder_layer():
    block = TransformerBlock(10).double()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.5)
    layer = nn.TransformerEncoderLayer(10, 1, 20, 0.0, "gelu", batch_first=True, norm_first=True).double()
    layer.norm1, layer.norm2 = block.attention_norm, block.mlp_norm
    layer.linear1, _, layer.linear2 = block.mlp
    layer.self_attn.in_proj_weight = block.query_key_value.weight  # in_proj_bias starts at 0
    layer.self_attn.out_proj = block.attention_output
    tokens = torch.randn(3, 8, 10, dtype=torch.float64)
    torch.testing.assert_close(block(tokens), layer(tokens), rtol=1e-12, atol=1e-12)
