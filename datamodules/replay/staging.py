"""Copies several arrays to a device in one transfer."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

ALIGNMENT_BYTES = 16


class StagingBuffer:
    """Named arrays in one block of pinned host memory, mirrored at fixed addresses on ``device``.

    Args:
        fields: The shape and dtype of each array, by name.

    Attributes:
        host_arrays: The NumPy arrays to fill.
        device_tensors: Their values at the latest :meth:`copy_to_device`.
    """

    def __init__(
        self, fields: Mapping[str, tuple[tuple[int, ...], torch.dtype]], device: torch.device
    ) -> None:
        byte_ranges, byte_count = {}, 0
        for name, (shape, dtype) in fields.items():
            byte_ranges[name] = slice(byte_count, byte_count + math.prod(shape) * dtype.itemsize)
            byte_count = math.ceil(byte_ranges[name].stop / ALIGNMENT_BYTES) * ALIGNMENT_BYTES

        def split_block(block: Tensor) -> dict[str, Tensor]:
            return {
                name: block[byte_ranges[name]].view(dtype).view(shape)
                for name, (shape, dtype) in fields.items()
            }

        self._host_block = torch.zeros(
            byte_count, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda"
        )
        self._device_block = torch.zeros(byte_count, dtype=torch.uint8, device=device)
        self.host_arrays = {name: tensor.numpy() for name, tensor in split_block(self._host_block).items()}
        self.device_tensors = split_block(self._device_block)

    def copy_to_device(self, non_blocking: bool) -> None:
        """Copy the arrays. If ``non_blocking``, they must stay unchanged until the next synchronization."""
        self._device_block.copy_(self._host_block, non_blocking=non_blocking)
