"""Adafactor, compared with a direct NumPy evaluation of its formulas."""

import numpy as np
import pytest
import torch
from torch import nn

from modules.algorithms.simple.adafactor import Adafactor


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize("shape", [(5,), (4, 3), (4, 3, 2, 2)])
@pytest.mark.parametrize("initial_scale", [0, 1])
def test_steps_match_the_formulas(shape, initial_scale):
    rng = np.random.default_rng(0)
    expected, moment = initial_scale * rng.normal(size=shape), 0
    parameter = nn.Parameter(torch.tensor(expected))
    optimizer = Adafactor([parameter], lr=0.1, warmup_updates=3)
    for index, gradient_scale in enumerate([1, 1, 30, 0.1, 0, 1]):  # the third update is clipped
        gradient, decay = gradient_scale * rng.normal(size=shape), 1 - (index + 1) ** -0.8
        moment = estimate = decay * moment + (1 - decay) * (gradient**2 + 1e-30)
        if len(shape) > 1:
            estimate = moment.sum(1, keepdims=True) * moment.sum(0) / moment.sum((0, 1))
        direction = gradient / np.sqrt(estimate)
        step_size = 0.1 * min(1, index / 3) * max(compute_rms(expected), 1e-3)
        expected = expected - step_size * direction / max(1, compute_rms(direction))
        parameter.grad = torch.tensor(gradient)
        optimizer.step()
        np.testing.assert_allclose(parameter.detach(), expected, rtol=1e-10)


def test_zero_gradient_leaves_a_float32_parameter_unchanged():
    parameter = nn.Parameter(torch.ones(4, 3))
    optimizer, parameter.grad = Adafactor([parameter], lr=0.1, warmup_updates=1), torch.zeros(4, 3)
    optimizer.step()
    optimizer.step()
    assert (parameter == 1).all()
