"""The layers of PlaNet's encoder and decoder."""

import pytest
import torch
from torch import nn

from modules.networks.frame_autoencoder import FrameDecoder, FrameEncoder


def test_feature_maps_have_the_authors_shapes():
    encoder, decoder = FrameEncoder(3, 64, 32), FrameDecoder(230, 3, 64, 32)
    inputs = {encoder.convs.layers: torch.zeros(1, 3, 64, 64), decoder.layers: torch.zeros(1, 1024, 1, 1)}
    shapes = []
    for layers, x in inputs.items():
        for layer in layers:
            x = layer(x)
            shapes.append(tuple(x.shape[1:3]))
    assert shapes == [(32, 31), (64, 14), (128, 6), (256, 2), (128, 5), (64, 13), (32, 30), (3, 64)]
    assert encoder(torch.zeros(2, 1, 64, 64, 3)).shape == (2, 1, 1024)


@pytest.mark.parametrize("image_size", [8, 9, 20, 33, 64])
def test_decoder_equals_its_plain_transposed_convolutions(image_size):
    decoder, features = FrameDecoder(5, 3, image_size, 2).double(), torch.randn(2, 3, 5).double()
    expected = decoder.linear(features).view(6, -1, 1, 1)
    for layer in decoder.layers:
        nn.init.normal_(layer.bias)
        expected = layer(expected if layer is decoder.layers[0] else expected.relu())
    expected = expected.view(2, 3, 3, image_size, image_size).movedim(2, -1)
    torch.testing.assert_close(decoder(features), expected, rtol=0, atol=1e-12)
