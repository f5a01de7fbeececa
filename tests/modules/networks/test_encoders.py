"""Edge cases and argument validation of the encoders."""

import pytest
import torch

from datamodules.runtime.errors import UserError
from modules.networks.encoders import ConvStack, min_max_normalize


def test_constant_latent_is_normalized_to_zero():
    assert min_max_normalize(torch.full((2, 4), 3.0), (1,)).equal(torch.zeros(2, 4))


@pytest.mark.parametrize(
    ("strides", "message"),
    [([9, 1], "convolution 1 is 2×2, too small for its kernel size 3"), ([2], r"strides=\[2\]")],
)
def test_invalid_strides_raise_with_their_values(strides, message):
    with pytest.raises(UserError, match=message):
        ConvStack(3, 20, filters=[8, 8], kernels=[3, 3], strides=strides)
