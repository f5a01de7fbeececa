"""Stateless seeding: no generator state is saved in a checkpoint.

Each use of randomness gets a new generator, seeded from the run's seed, its purpose and its position. The
streams are therefore independent, and a resumed run samples the same values as an uninterrupted one.
"""

from hashlib import blake2b

import torch


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    """Return a 63-bit hash of ``seed``, ``purpose`` and ``position``."""
    key = "/".join(map(str, (seed, purpose, *position)))
    return int.from_bytes(blake2b(key.encode(), digest_size=8).digest()) >> 1


def make_generator(device: torch.device, seed: int, purpose: str, *position: int) -> torch.Generator:
    """Return a generator on ``device``, seeded with ``derive_seed(seed, purpose, *position)``."""
    return torch.Generator(device).manual_seed(derive_seed(seed, purpose, *position))
