"""CUDA graphs, which launch thousands of kernels with one call, and their emulation on a CPU."""

import gc
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from modules.acceleration.host_reads import observe_operators


class Graph(ABC):
    """A recording of tensor operations, with their Python arguments and tensor addresses fixed."""

    @abstractmethod
    def capture_function(self, function: Callable[[], Any], generators: Sequence[torch.Generator]) -> Any:
        """Record ``function`` without changing any tensor, and return the outputs that each replay fills.

        A replay samples from the current state of ``generators``. Reading a tensor value on the host raises.
        """

    @abstractmethod
    def replay(self) -> None:
        """Run the recorded operations."""

    @staticmethod
    @contextmanager
    def use_capture_stream() -> Iterator[None]:
        """Run eager code on the stream that captures use, to initialize the libraries' per-stream state."""
        yield


class CudaGraph(Graph):
    """A ``torch.cuda.CUDAGraph`` on the current device."""

    def capture_function(self, function: Callable[[], Any], generators: Sequence[torch.Generator]) -> Any:
        self._graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings():  # PyTorch 2.11 requires the registration, and 2.16 deprecates it
            warnings.filterwarnings("ignore", r"CUDAGraph\.register_generator_state")
            for generator in generators:
                self._graph.register_generator_state(generator)
        with self.use_capture_stream(), ExitStack() as stack:
            # Each graph must allocate its own cuBLAS workspace. In some releases after PyTorch 2.11,
            # destroying a graph frees the workspace of its stream, even if other graphs address it.
            torch._C._cuda_clearCublasWorkspaces()
            stack.callback(torch._C._cuda_clearCublasWorkspaces)
            torch.cuda.empty_cache()  # the graph allocates from a private pool
            if gc.isenabled():  # garbage-collecting another graph would invalidate this capture
                gc.disable()
                stack.callback(gc.enable)
            self._graph.capture_begin()
            stack.callback(self._end_capture)
            # A host read then raises before it reaches the driver, which would leave the capture unfinished.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            return function()

    def replay(self) -> None:
        self._graph.replay()

    def _end_capture(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # After a driver error, the default generator stays in capture mode, so eager sampling raises.
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            generator.graphsafe_set_state(generator.clone_state())
            raise

    @staticmethod
    @contextmanager
    def use_capture_stream() -> Iterator[None]:
        current_stream = torch.cuda.current_stream()
        capture_stream = _get_capture_stream(torch.cuda.current_device())
        capture_stream.wait_stream(current_stream)
        try:
            with torch.cuda.stream(capture_stream):
                yield
        finally:
            current_stream.wait_stream(capture_stream)


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


class _RecordedCall(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[Any]


class EmulatedGraph(Graph):
    """Emulates a CUDA graph on a CPU, for tests without a GPU. It cannot record compiled kernels."""

    def capture_function(self, function: Callable[[], Any], generators: Sequence[torch.Generator]) -> Any:
        self._calls: list[_RecordedCall] = []
        original_values: list[tuple[Tensor, Tensor]] = []

        def record_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            for tensor in _get_mutated_tensors(operator, args, kwargs):
                original_values.append((tensor.detach(), tensor.clone()))
            result = operator(*args, **kwargs)
            outputs = [] if operator._schema.is_mutable else tree_leaves(result)
            # An alias keeps the address, and is unaffected by later changes to the tensor's metadata.
            self._calls.append(
                _RecordedCall(operator, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, outputs)))
            )
            return result

        def reject_host_read(name: str) -> None:
            raise RuntimeError(f"{name} reads a tensor value on the host")

        try:
            with torch.random.fork_rng(devices=[]), observe_operators(record_operator, reject_host_read):
                return function()
        finally:
            with torch.no_grad():
                for tensor, value in reversed(original_values):
                    tensor.copy_(value)

    def replay(self) -> None:
        with torch.no_grad(), _disable_current_modes():  # as on a GPU, no dispatch mode sees a replay
            for operator, args, kwargs, outputs in self._calls:
                result = operator(*args, **kwargs)
                for output, value in zip(outputs, tree_leaves(result), strict=False):
                    if isinstance(output, Tensor):
                        output.copy_(value)


def _get_mutated_tensors(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = operator._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    mutated = [values.get(parameter.name) for parameter in parameters if parameter.is_write]
    if operator is torch.ops.aten.native_batch_norm.default:  # its schema omits the running statistics
        mutated = [values["running_mean"], values["running_var"]]
    return [leaf for leaf in tree_leaves(mutated) if isinstance(leaf, Tensor)]
