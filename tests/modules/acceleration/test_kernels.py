"""Kernel settings are thread-local, guard compiled code, and restore PyTorch's flags."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from modules.acceleration.compilation import compile_when_enabled
from modules.acceleration.convolution import conv2d_relu
from modules.acceleration.kernels import PLAIN_KERNELS, KernelSettings, get_kernel_settings, use_kernels

COMPILED_KERNELS = KernelSettings(compile=True)
COMPILED_GPU_KERNELS = KernelSettings(compile=True, gpu_kernels=True)
COMPILED_BFLOAT16_KERNELS = KernelSettings(compile=True, gpu_kernels=True, bfloat16=True)


def call_in_new_thread(function, *args):
    with ThreadPoolExecutor(1) as thread_pool:
        return thread_pool.submit(function, *args).result()


def read_flags():
    return {
        "fp32_precision": torch.backends.cuda.matmul.fp32_precision,
        "allow_tf32": torch.backends.cuda.matmul.allow_tf32,
        "matmul_precision": torch.get_float32_matmul_precision(),
        "benchmark": torch.backends.cudnn.benchmark,
        "deterministic": torch.backends.cudnn.deterministic,
        "recompile_limit": torch.compiler.config.recompile_limit,
        "trace_autograd_ops": torch._dynamo.config.trace_autograd_ops,
    }


def test_settings_are_thread_local_and_nest():
    with use_kernels(COMPILED_GPU_KERNELS):
        assert call_in_new_thread(get_kernel_settings) == PLAIN_KERNELS
        with use_kernels(PLAIN_KERNELS):
            assert get_kernel_settings() == PLAIN_KERNELS
        assert get_kernel_settings() == COMPILED_GPU_KERNELS
    assert get_kernel_settings() == PLAIN_KERNELS


def test_function_compiles_once_per_settings_in_any_thread(monkeypatch):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    @compile_when_enabled
    def add_settings(x):
        settings = get_kernel_settings()
        return x + settings.gpu_kernels + 2 * settings.bfloat16

    def call_with_settings(settings):
        with use_kernels(settings):
            return add_settings(torch.zeros(())).item()

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    for settings, expected in [
        (COMPILED_KERNELS, 0),
        (COMPILED_GPU_KERNELS, 1),
        (COMPILED_BFLOAT16_KERNELS, 3),
    ] * 2:
        assert call_with_settings(settings) == expected
        assert call_in_new_thread(call_with_settings, settings) == expected
    with use_kernels(COMPILED_GPU_KERNELS):  # the same process-wide flags, so only the settings differ
        assert call_in_new_thread(call_with_settings, COMPILED_BFLOAT16_KERNELS) == 3
        assert add_settings(torch.zeros(())).item() == 1
    assert len(graphs) == 3


def test_compiled_backward_runs_in_a_thread_with_other_settings(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    layer, images = torch.nn.Conv2d(3, 8, 3, stride=2).double(), torch.randn(2, 3, 9, 9, dtype=torch.float64)

    @compile_when_enabled
    def compute_loss(images):
        return conv2d_relu(layer, images).sum() * (1 + get_kernel_settings().gpu_kernels)

    with use_kernels(COMPILED_GPU_KERNELS):
        actual = call_in_new_thread(torch.autograd.grad, compute_loss(images), layer.weight)
    torch.testing.assert_close(actual, torch.autograd.grad(2 * layer(images).relu().sum(), layer.weight))


def test_flags_are_restored_after_an_exception():
    initial_flags = read_flags()
    with pytest.raises(ZeroDivisionError), use_kernels(COMPILED_GPU_KERNELS):
        assert all(value != initial_flags[name] for name, value in read_flags().items())
        raise ZeroDivisionError
    assert read_flags() == initial_flags
    assert get_kernel_settings() == PLAIN_KERNELS


def test_flags_that_the_caller_has_set_are_preserved(monkeypatch):
    cuda_matmul, onednn_matmul = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    default_precisions = cuda_matmul.fp32_precision, onednn_matmul.fp32_precision
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("medium")
    try:
        initial_flags = read_flags()
        with use_kernels(COMPILED_GPU_KERNELS):
            assert torch.backends.cuda.matmul.allow_tf32
        assert read_flags() == initial_flags
    finally:
        torch.set_float32_matmul_precision("highest")
        cuda_matmul.fp32_precision, onednn_matmul.fp32_precision = default_precisions


def test_flags_are_restored_after_overlapping_blocks_in_two_threads():
    initial_flags = read_flags()
    second_block = use_kernels(COMPILED_GPU_KERNELS)
    with ThreadPoolExecutor(1) as thread_pool:
        with use_kernels(COMPILED_GPU_KERNELS):
            thread_pool.submit(second_block.__enter__).result()
        thread_pool.submit(second_block.__exit__, None, None, None).result()
    assert read_flags() == initial_flags
