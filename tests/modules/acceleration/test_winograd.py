"""Winograd convolutions equal the direct convolution."""

import pytest
import torch
from torch.nn import functional

from modules.acceleration import tiling, winograd


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 3e-5)])
@pytest.mark.parametrize("size", [1, 2, 3, 6, 7, 8])
@pytest.mark.parametrize("uses_onednn", [False, True])
def test_winograd_equals_direct_convolution(uses_onednn, size, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(winograd, "is_onednn_matmul_enabled", lambda: uses_onednn)
    x, weight = torch.rand(5, 16, size, size, dtype=dtype), torch.randn(12, 16, 3, 3, dtype=dtype)
    kernel = winograd.prepare_kernel(weight, size)
    actual = winograd.apply_convolution(x.permute(2, 3, 0, 1), kernel).permute(2, 3, 0, 1)
    expected = functional.conv2d(x.double(), weight.double(), padding=1)
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("size", "thread_count"), [(9, 1), (10, 2), (15, 3), (16, 6), (41, 1), (41, 2)])
def test_tiled_values_and_gradients_equal_direct_ones(size, thread_count, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(tiling, "MIN_TILES_PER_THREAD", 1)
    layer = torch.nn.Conv2d(64, 72, 3, dtype=dtype)
    images = torch.rand(6, 64, size, size, dtype=dtype, requires_grad=True)
    tiled_outputs, preactivations = tiling.conv2d_relu_tiled(layer, images), layer(images)
    convolution_node = tiled_outputs.grad_fn.next_functions[0][0].next_functions[0][0]
    assert convolution_node.name() == "_TiledConvolutionBackward"
    # Near 0, the derivative of the ReLU depends on the rounding error.
    gradient = torch.randn_like(preactivations) * (preactivations.abs() > 0.01)

    def append_gradients(outputs):
        return [outputs, *torch.autograd.grad(outputs, [images, *layer.parameters()], gradient)]

    pairs = zip(append_gradients(tiled_outputs), append_gradients(preactivations.relu()), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).norm() < tolerance * expected.norm()
