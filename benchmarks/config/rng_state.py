"""Saves, seeds and restores the global CPU generators of Python, NumPy and PyTorch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

type RngState = tuple[Any, Any, torch.Tensor]


def get_rng_state() -> RngState:
    """Return the states of the three generators."""
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_rng_state(state: RngState) -> None:
    """Restore a ``state`` from :func:`get_rng_state`."""
    python_state, numpy_state, torch_state = state
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_rng_state(torch_state)


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seed the generators with ``seed``, and restore their previous states on exit."""
    previous_state = get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would also seed every GPU
        yield
    finally:
        set_rng_state(previous_state)
