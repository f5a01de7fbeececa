"""Estimates the activation memory of an agent by running its workloads on the meta device."""

import weakref
from collections.abc import Hashable
from copy import deepcopy
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from datamodules import StepContext
from datamodules.replay.buffer import ReplayBuffer
from modules.acceleration.host_reads import observe_operators
from modules.core.agent import Agent

REPLAY_CAPACITY = 10_000

type Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class StorageTracker:
    """Runs operators on meta tensors, and records the peak size of the live storages that they allocate."""

    # Most meta kernels are written in Python, and both a recurrence and similar runs repeat the same calls.
    _output_layouts: ClassVar[dict[Hashable, Layout]] = {}

    def __init__(self) -> None:
        self.live_bytes = self.peak_bytes = 0

    def run_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return ``operator(*args, **kwargs)``, and count its new storages until they are freed."""
        key = operator, _describe_argument(args), _describe_argument(list(kwargs.items()))
        if layout := self._output_layouts.get(key):
            result = torch.empty_strided(layout[0], layout[1], dtype=layout[2], device="meta")
            new_storages = {result.untyped_storage()}
        else:
            result = operator(*args, **kwargs)
            new_storages = _get_storages(result) - _get_storages([args, list(kwargs.values())])
            if new_storages and isinstance(result, Tensor) and result.is_meta:
                self._output_layouts[key] = result.shape, result.stride(), result.dtype
        for storage in new_storages:
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._release_bytes, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return result

    def _release_bytes(self, byte_count: int) -> None:
        self.live_bytes -= byte_count


class ActivationEstimate(NamedTuple):
    """The peak size of activations and gradients. Unless it ``is_complete``, a workload was not counted."""

    peak_bytes: int
    is_complete: bool


class _MetaGenerator(torch.Generator):
    """A CPU generator that reports the meta device, for which PyTorch has no generator."""

    device = torch.device("meta")


class _MetaStepContext(StepContext):
    def make_generator(self, purpose: str) -> torch.Generator:
        return _MetaGenerator()


@lru_cache(maxsize=256)  # validated runs with equal settings and spaces share their agent
def estimate_activations(agent: Agent, warmup: int) -> ActivationEstimate:
    """Run each workload once, eagerly and in float32, on a copy of ``agent`` on the meta device.

    A workload that reads tensor values on the host cannot run there, and is not counted.

    Args:
        agent: An agent whose parameters are on the meta device.
        warmup: The environment step at which the workloads run.
    """
    replay_buffer = ReplayBuffer(agent.spec, REPLAY_CAPACITY, "meta")
    replay_buffer.write_count = replay_buffer.max_sequence_length = REPLAY_CAPACITY
    step = _MetaStepContext(warmup, warmup, None, replay_buffer, seed=0)
    peak_bytes, is_complete = 0, True
    for workload_name in agent.get_workloads():
        tracker = StorageTracker()
        try:
            step_function = _copy_for_tracing(agent).get_workloads()[workload_name].prepare(step)
            with observe_operators(tracker.run_operator, lambda _: None):
                step_function(step)
        except Exception:  # a user's agent may raise any type, and the run itself does not use this device
            is_complete = False
        peak_bytes = max(peak_bytes, tracker.peak_bytes)
    return ActivationEstimate(peak_bytes, is_complete)


def _copy_for_tracing(agent: Agent) -> Agent:
    """Return a copy of ``agent`` whose optimizers take no step. Their state is not an activation."""
    agent = deepcopy(agent).to("meta")
    agent.updates_per_step = min(agent.updates_per_step, 1)  # consecutive updates reuse their memory
    agent.optimizers_by_name = agent.build_optimizers()
    for optimizer in agent.optimizers_by_name.values():
        vars(optimizer)["step"] = lambda *_: None
    return agent


def _describe_argument(value: Any) -> Any:
    """Return, as a hashable key, the properties of ``value`` that determine the layout of an output."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_describe_argument, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _get_storages(value: Any) -> set[torch.UntypedStorage]:
    if isinstance(value, list | tuple):
        return set().union(*map(_get_storages, value))
    return {value.untyped_storage()} if isinstance(value, Tensor) else set()
