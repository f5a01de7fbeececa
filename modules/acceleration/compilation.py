"""Decorators that apply ``torch.compile`` while the active :class:`KernelSettings` enable it."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path

import torch

from modules.acceleration.kernels import KernelSettings, get_kernel_settings

MAX_LINK_SECONDS = 3
"""A library without a header that is older than this is not being written any more."""


def compile_when_enabled[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile ``function`` on any device, if the active settings have ``compile``.

    Decorate one step of a rollout, which compiles in a fraction of the time of the unrolled loss.
    """
    return _compile_conditionally(function, lambda settings: settings.compile)


def compile_for_gpu[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Compile ``function`` only if the active settings have both ``compile`` and ``gpu_kernels``.

    Use it for code whose run time on a GPU is dominated by the number of kernels.
    """
    return _compile_conditionally(function, lambda settings: settings.compile and settings.gpu_kernels)


def has_compiler() -> bool:
    """Return whether the C++ compiler that ``torch.compile`` would call is installed."""
    default_compiler = "clang++" if platform.system() == "Darwin" else "g++"
    return shutil.which(os.environ.get("CXX", default_compiler)) is not None


def remove_interrupted_builds() -> None:
    """Delete each library in PyTorch's cache whose linker was killed, which would fail every later run.

    PyTorch links in place, and takes any existing file for a finished one.
    """
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    for path in Path(cache_dir()).glob("*/*.so"):
        with suppress(OSError), path.open("rb") as file:  # another process may delete it first
            has_header = any(file.read(4))
            if not has_header and time.time() - path.stat().st_mtime > MAX_LINK_SECONDS:
                path.unlink()


def _compile_conditionally[**Arguments, Result](
    function: Callable[Arguments, Result], is_enabled: Callable[[KernelSettings], bool]
) -> Callable[Arguments, Result]:
    @cache
    def get_compiled_function() -> Callable[Arguments, Result]:
        return torch.compile(function, fullgraph=True, dynamic=False)

    @wraps(function)
    def dispatch_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not is_enabled(get_kernel_settings()):
            return function(*args, **kwargs)
        return get_compiled_function()(*args, **kwargs)

    return dispatch_call
