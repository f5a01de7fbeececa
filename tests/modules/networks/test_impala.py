"""ImpalaEncoder against BBF's sizes, and against a direct implementation."""

import pytest
import torch
from torch.nn import functional

from datamodules.runtime.errors import UserError
from modules.acceleration import tiling
from modules.networks import ImpalaEncoder


def test_default_size_and_initialization_are_bbfs():
    encoder = ImpalaEncoder()
    encoder.build(4, 84)
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 1_552_192
    assert encoder(torch.rand(1, 4, 84, 84)).shape == (1, 128, 11, 11)
    conv = encoder.stages[1][0].conv
    assert conv.weight.abs().max().item() == pytest.approx((6 / (9 * (64 + 128))) ** 0.5, rel=1e-3)
    assert not conv.bias.any()


def encode_directly(images, parameters, pooling_paddings):
    def apply_next_convolution(x):
        return functional.conv2d(x, next(parameters), next(parameters), padding=1)

    x = images
    for padding in pooling_paddings:
        x = functional.pad(apply_next_convolution(x), padding * 2, value=-torch.inf)
        x = functional.max_pool2d(x, 3, 2)
        for _ in range(2):
            x = x + apply_next_convolution(apply_next_convolution(x.relu()).relu())
    return x.relu()


def test_tiled_outputs_and_gradients_equal_direct_ones(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(tiling, "MIN_TILES_PER_THREAD", 1)
    encoder, images = ImpalaEncoder((64, 64)), torch.rand(2, 3, 18, 18, dtype=torch.float64)
    encoder.build(3, 18)
    parameters = list(encoder.double().parameters())
    for bias in parameters[1::2]:
        torch.nn.init.normal_(bias, std=0.1)
    block = encoder.stages[0][1]
    block_output = tiling.conv2d_padded(block.first, images.new_zeros(2, 64, 9, 9))
    assert block_output.grad_fn.next_functions[0][0].name() == "_TiledConvolutionBackward"

    actual, expected = encoder(images), encode_directly(images, iter(parameters), [(0, 1), (1, 1)])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), parameters) for x in (actual, expected))
    )


@pytest.mark.parametrize("arguments", [{"filters": []}, {"filters": [8, 0]}, {"block_count": -1}])
def test_invalid_sizes_are_rejected(arguments):
    with pytest.raises(UserError, match=next(iter(arguments))):
        ImpalaEncoder(**arguments)


def test_pooling_alignment():
    encoder = ImpalaEncoder((1,), block_count=0)
    encoder.build(1, 84)
    torch.nn.init.dirac_(encoder.stages[0][0].conv.weight)
    # Symmetric padding would give 85.
    assert encoder(torch.arange(84.0 * 84).view(1, 1, 84, 84))[0, 0, 0, 0] == 170
