"""Selects the kernels with which tensor code runs: eager or compiled, and optimized for a CPU or a GPU."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from modules.acceleration.overrides import override_attribute

RECOMPILE_LIMIT = 256
"""Compiled versions per function. Each input shape and each agent has its own."""


@dataclass(frozen=True)
class KernelSettings:
    """The kernel selection. The defaults select the plain kernels, against which all others are verified.

    Args:
        compile: Whether to compile the functions that :mod:`modules.acceleration.compilation` marks.
        gpu_kernels: Whether to use the memory layouts and fused operations for tensor cores. They also run on
            a CPU, for tests.
        bfloat16: Whether feature maps are bfloat16 instead of float32. Requires ``gpu_kernels``.
    """

    compile: bool = False
    gpu_kernels: bool = False
    bfloat16: bool = False


PLAIN_KERNELS = KernelSettings()


class _ThreadState(threading.local):
    """Not a ``ContextVar``, because ``torch.compile`` cannot trace one in PyTorch 2.11."""

    def __init__(self) -> None:
        self.settings = PLAIN_KERNELS


_thread_state = _ThreadState()


def get_kernel_settings() -> KernelSettings:
    """Return the settings of the calling thread's innermost :func:`use_kernels` block.

    A backward function must not call this, because autograd runs CUDA backward passes in another thread.
    """
    return _thread_state.settings


@contextmanager
def use_kernels(settings: KernelSettings) -> Iterator[None]:
    """Apply ``settings`` to the calling thread within the block, and restore PyTorch's flags afterwards.

    PyTorch's TF32 and cuDNN flags are process-wide, so ``gpu_kernels`` also sets them for other threads.
    """
    with ExitStack() as stack:
        stack.enter_context(override_attribute(_thread_state, "settings", settings))
        if settings.compile:
            # config.patch is not used, because in PyTorch 2.16 each call leaks a ContextVar.
            stack.enter_context(override_attribute(torch.compiler.config, "recompile_limit", RECOMPILE_LIMIT))
            stack.enter_context(override_attribute(torch._dynamo.config, "trace_autograd_ops", True))
        if settings.gpu_kernels:
            stack.enter_context(_use_tf32_matmul())
            stack.enter_context(override_attribute(torch.backends.cudnn, "benchmark", True))
            # Deterministic algorithms let a graph replay be compared bitwise with an eager call.
            stack.enter_context(override_attribute(torch.backends.cudnn, "deterministic", True))
        yield


@contextmanager
def _use_tf32_matmul() -> Iterator[None]:
    """Enable TF32 matmul on CUDA within the block, unless the caller has enabled it already."""
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    if previous_precision == "tf32":
        yield
        return
    # allow_tf32 sets both the legacy flag and fp32_precision. Reading it raises if the two disagree.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = previous_precision
