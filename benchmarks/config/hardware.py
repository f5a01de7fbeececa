"""A run's device options, and checks of this machine's device count and memory."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from benchmarks.config.settings import Settings
from datamodules.runtime.errors import UserError

ALL_DEVICES = ("auto", -1, "-1")


@dataclass
class Hardware:
    """The devices of a run.

    Args:
        accelerator: The device type. ``auto`` selects a CUDA GPU if one is available, and otherwise the CPU.
        devices: The number of GPUs or CPU processes on each node.
        num_nodes: The number of nodes.
        gpu_indices: The indices of the GPUs, if the user has chosen them.
    """

    accelerator: str = "auto"
    devices: int = 1
    num_nodes: int = 1
    gpu_indices: list[int] | None = None

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Read the ``trainer`` group of the resolved ``settings``."""
        trainer = settings["trainer"]
        indices = trainer["devices"] if isinstance(trainer["devices"], list) else None
        device_count = len(indices) if indices else trainer["devices"]
        return cls(trainer.get("accelerator", "auto"), device_count, trainer.get("num_nodes", 1), indices)

    @property
    def world_size(self) -> int:
        """The number of ranks. Each processes a shard of every minibatch."""
        return self.devices * self.num_nodes

    @property
    def device_type(self) -> str:
        is_cpu = self.accelerator == "cpu" or (self.accelerator == "auto" and not torch.cuda.is_available())
        return "cpu" if is_cpu else "cuda"

    def get_memory_bytes(self) -> int:
        """Return the memory of one GPU, or the host memory that this process may use."""
        if self.device_type == "cuda":
            return torch.cuda.get_device_properties(0).total_memory
        return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *read_cgroup_memory_limits()])

    def check_capacity(self, replay_bytes: int, workers: int = 1) -> None:
        """Raise ``UserError`` unless ``workers`` concurrent runs fit, with ``replay_bytes`` on each rank."""
        process_count = workers * self.devices
        gpu_count = torch.cuda.device_count() if self.device_type == "cuda" else 0
        if self.gpu_indices and max(self.gpu_indices) >= gpu_count:
            raise UserError(
                f"trainer.devices={self.gpu_indices} lists GPU indices, but the run has {gpu_count} GPU(s). "
                "For CPU processes, set their number."
            )
        if self.device_type == "cuda":
            if gpu_count < self.devices:
                raise UserError(f"trainer.devices={self.devices}, but PyTorch finds {gpu_count} GPU(s).")
            process_count = workers if self.gpu_indices else -(-process_count // gpu_count)
        memory_bytes = self.get_memory_bytes()
        if process_count * replay_bytes > memory_bytes:
            suffix = f" in each of {process_count} processes" if process_count > 1 else ""
            raise UserError(
                f"The replay buffer needs {replay_bytes / 1e9:.1f} GB{suffix}, and the device has "
                f"{memory_bytes / 1e9:.1f} GB. Lower data.capacity, steps or workers."
            )


def resolve_devices(devices: Any, accelerator: str) -> int | list[int]:
    """Convert Lightning's ``devices`` to a count or a list of GPU indices. ``auto`` is every GPU, or 1."""
    if devices in ALL_DEVICES:
        return max(1, torch.cuda.device_count()) if Hardware(accelerator).device_type == "cuda" else 1
    if isinstance(devices, str) and re.fullmatch(r"\d+(, ?\d+)*,?", devices):
        devices = [int(index) for index in re.findall(r"\d+", devices)] if "," in devices else int(devices)
    if isinstance(devices, list) and devices and all(type(index) is int and index >= 0 for index in devices):
        if len(set(devices)) == len(devices):
            return devices
    elif type(devices) is int and devices >= 1:
        return devices
    raise UserError(f"trainer.devices must be at least 1, auto, or distinct GPU indices, not {devices}.")


def read_cgroup_memory_limits(root: Path = Path("/")) -> list[int]:
    """Return the limits in bytes of this process's cgroup and its ancestors. Containers set them."""
    membership_path, limits = root / "proc/self/cgroup", []
    for line in membership_path.read_text().splitlines() if membership_path.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 2 has one hierarchy, with an empty controller list.
        mount, file_name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group_path = Path(group.lstrip("/"))
        for ancestor in (group_path, *group_path.parents):
            with suppress(OSError, ValueError):  # not visible in this namespace, or "max"
                limits.append(int((root / "sys/fs/cgroup" / mount / ancestor / file_name).read_text()))
    return limits


def get_thread_count(settings: Settings, core_count: int) -> int:
    """Return the CPU threads per rank of the run with ``settings``, if it has ``core_count`` cores."""
    return settings["threads"] or max(1, core_count // Hardware.from_settings(settings).devices)
