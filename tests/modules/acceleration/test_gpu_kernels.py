"""On a CPU, the GPU kernels equal the plain kernels, and the executor verifies this at run time."""

from functools import partial

import pytest
import torch
from torch import nn

from callbacks import CycleWarmup
from datamodules import StepContext
from modules.acceleration import convolution
from modules.acceleration.executor import Executor
from modules.acceleration.kernels import PLAIN_KERNELS, KernelSettings, use_kernels
from modules.networks import encoders
from modules.networks.augmentation import make_augmentation
from modules.networks.dynamics import ConvDynamics
from tests.helpers.graph_cases import CASES
from tests.helpers.toys import ToyTask, make_random_replay_buffer

GPU_KERNELS = KernelSettings(gpu_kernels=True)
PIXEL_CASES = [case for case in CASES if "/" in case]


def compute_output_and_gradients(function, inputs, kernels):
    with use_kernels(kernels):
        output = function()
    cotangent = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=output.dtype)
    return output, torch.autograd.grad(output, inputs, cotangent)


def assert_kernels_agree(function, inputs):
    actual, expected = (
        compute_output_and_gradients(function, inputs, kernels) for kernels in (GPU_KERNELS, PLAIN_KERNELS)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("channel_count", "size", "kernel_size", "stride"),
    [
        (9, 84, 3, 2),
        (9, 21, 3, 2),
        (4, 84, 8, 4),
        (4, 84, 5, 5),
        (3, 19, 3, 1),
        (1, 20, 2, 3),
        (16, 11, 4, 2),
    ],
)
def test_fused_convolution_equals_the_plain_one(channel_count, size, kernel_size, stride):
    stack = encoders.ConvStack(channel_count, size, [6], [kernel_size], [stride]).double()
    images = torch.randn(2, channel_count, size, size, dtype=torch.float64, requires_grad=True)
    assert_kernels_agree(partial(stack, images), [images, *stack.parameters()])


@pytest.mark.parametrize("augmentation_type", ["crop", "full_crop", "shift", "translate"])
def test_gathered_crops_equal_the_plain_ones(augmentation_type):
    augmentation, rng = make_augmentation(augmentation_type, 20, 16), torch.Generator().manual_seed(0)
    images = torch.randint(256, (5, 3, 20, 20), dtype=torch.uint8)
    params = augmentation.sample_params((40, 5), rng)
    with use_kernels(GPU_KERNELS):
        actual = augmentation.augment_and_encode(nn.Identity(), images, params, torch.float32)
    assert actual.equal(augmentation.augment_and_encode(nn.Identity(), images, params, torch.float32))


def test_channels_last_dynamics_equal_the_plain_ones():
    dynamics, actions = ConvDynamics(8, action_count=5).double(), torch.randint(5, (3, 4))
    z = torch.rand(4, 7, 7, 8, dtype=torch.float64, requires_grad=True)
    assert_kernels_agree(lambda: torch.stack(dynamics(z, actions)), [z, *dynamics.parameters()])


def train_with_kernels(case, kernels, dtype=torch.float64):
    task, make_agent = CASES[case]
    torch.manual_seed(0)
    agent = make_agent(ToyTask(task).get_spec()).to(dtype)
    agent.configure_optimizers()
    agent.executor, replay_buffer = Executor(kernels), make_random_replay_buffer(agent.spec)
    CycleWarmup(1).attach_agent(agent)
    metrics = [agent.learn(StepContext(step, 0, None, replay_buffer, seed=0)) for step in range(2)]
    return agent.describe_acceleration(), [metrics, agent.state_dict(), replay_buffer.priority]


@pytest.mark.parametrize("case", PIXEL_CASES)
def test_updates_with_gpu_kernels_equal_plain_ones(case):
    acceleration, actual = train_with_kernels(case, GPU_KERNELS)
    assert acceleration["gpu_kernels"] and acceleration["gradient_error"] < 1e-9
    torch.testing.assert_close(actual, train_with_kernels(case, PLAIN_KERNELS)[1], rtol=1e-6, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("case", PIXEL_CASES)
def test_compiled_gpu_kernels_equal_plain_ones(case):
    acceleration, actual = train_with_kernels(case, KernelSettings(compile=True, gpu_kernels=True))
    assert acceleration["fallback_reasons"] == []
    torch.testing.assert_close(actual, train_with_kernels(case, PLAIN_KERNELS)[1], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("case", ["dmc/playvirtual", "atari/playvirtual"])
def test_bfloat16_passes_verification_and_keeps_weights_and_metrics_in_float32(case):
    kernels = KernelSettings(gpu_kernels=True, bfloat16=True)
    acceleration, (metrics, weights, _) = train_with_kernels(case, kernels, torch.float32)
    assert acceleration["bfloat16"] and acceleration["gradient_error"] > 1e-4, acceleration
    assert {tensor.dtype for tensor in [*weights.values(), *metrics[0].values()]} == {torch.float32}


def convolve_without_relu(layer, images):
    return layer(images)


def convolve_with_doubled_gradient(layer, images):
    outputs = convolution.conv2d_relu(layer, images)
    return 2 * outputs - outputs.detach()


def raise_driver_error(layer, images):
    raise RuntimeError("no engine for this shape")


@pytest.mark.parametrize(
    ("faulty_kernel", "reason"),
    [
        (convolve_without_relu, "relative error"),
        (convolve_with_doubled_gradient, "relative error"),
        (raise_driver_error, "no engine for this shape"),
    ],
)
def test_faulty_kernel_falls_back_to_the_plain_ones(faulty_kernel, reason, monkeypatch):
    monkeypatch.setattr(encoders, "conv2d_relu", faulty_kernel)
    acceleration, actual = train_with_kernels("dmc/playvirtual", GPU_KERNELS)
    assert not acceleration["gpu_kernels"]
    assert reason in acceleration["fallback_reasons"][0]
    torch.testing.assert_close(
        actual, train_with_kernels("dmc/playvirtual", PLAIN_KERNELS)[1], rtol=0, atol=0
    )
