"""CPU optimizations: cache-sized chunks, the choice of matmul library, and allocator settings."""

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import torch
from torch import Tensor

from modules.acceleration.overrides import override_attribute

CHUNK_ROW_COUNT = 1000
"""Rows per chunk of a CPU batch, chosen so that the activations fit in the cache."""

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
"""The ``mallopt`` parameters of glibc's ``malloc.h``."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_onednn_matmul_enabled = False


_thread_state = _ThreadState()


def apply_in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a row-wise ``function`` to ``x``, [..., N, features]: on a CPU, one chunk of N at a time."""
    if torch.compiler.is_exporting():  # chunks would fix the batch size
        return function(x)
    chunk_count = -(-x.shape[:-1].numel() // CHUNK_ROW_COUNT)
    if x.device.type != "cpu" or chunk_count <= 1:
        return function(x)
    return torch.cat([function(chunk) for chunk in x.chunk(chunk_count, dim=-2)], dim=-2)


@contextmanager
def use_onednn_matmul(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Dispatch float32 matmul to oneDNN within the block, if ``enabled`` and ``device`` is an AMD CPU.

    oneDNN uses AVX-512 on those CPUs, and MKL does not. PyTorch dispatches to oneDNN only if the process-wide
    flag ``mkldnn.matmul.fp32_precision`` is ``bf16``. It is set only after :func:`is_onednn_matmul_exact` has
    verified that oneDNN does not down-convert on this CPU. While it is set,
    ``torch.get_float32_matmul_precision`` raises, and compilation for a GPU may call that function.
    """
    cpu = torch.cpu.get_capabilities()
    is_faster = (
        device.type == "cpu" and "AMD" in cpu["cpu_name"] and cpu["avx512_bf16"] and not cpu["amx_bf16"]
    )
    if not (enabled and is_faster and is_onednn_matmul_exact()):
        yield
        return
    with override_attribute(_thread_state, "is_onednn_matmul_enabled", True), _allow_bfloat16_matmul():
        yield


def is_onednn_matmul_enabled() -> bool:
    """Return whether :func:`use_onednn_matmul` has enabled oneDNN for the calling thread."""
    return _thread_state.is_onednn_matmul_enabled


@cache
def is_onednn_matmul_exact() -> bool:
    """Check once that matmul with the identity keeps all 24 significand bits when bfloat16 is allowed."""
    values = torch.rand(2, 256, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    identity = torch.eye(256, dtype=torch.float32).repeat(2, 1, 1)
    with _allow_bfloat16_matmul():
        return torch.bmm(values, identity).equal(values) and identity[0].mm(values[0]).equal(values[0])


def disable_malloc_trim() -> None:
    """Make glibc reuse freed tensor memory, which it otherwise unmaps and page-faults in on every update.

    The change is process-wide and permanent, so only commands may call this function.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MMAP_MAX, 0)


def _allow_bfloat16_matmul() -> AbstractContextManager[None]:
    return override_attribute(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")  # type: ignore[attr-defined]
