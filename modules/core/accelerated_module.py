"""Applies compilation and CUDA graphs to a LightningModule's tensor code, so that no algorithm has to."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import torch
from lightning import LightningModule

from datamodules import ranks
from datamodules.runtime.errors import UserError
from modules.acceleration.compilation import (
    compile_for_gpu,
    compile_when_enabled,
    has_compiler,
    remove_interrupted_builds,
)
from modules.acceleration.cuda_graphs import CudaGraph, EmulatedGraph, Graph
from modules.acceleration.executor import Executor
from modules.acceleration.kernels import KernelSettings


class AcceleratedModule(LightningModule):
    """Owns the executor. :class:`~modules.Agent` documents the arguments."""

    compiled_methods: ClassVar[tuple[str, ...]] = ()
    """The methods of this class that ``compile`` compiles on any device. A subclass's override is not."""

    gpu_compiled_methods: ClassVar[tuple[str, ...]] = ()
    """The methods that it compiles only on a GPU, where the number of kernels determines their time."""

    uses_onednn_matmul: ClassVar[bool] = False
    """Whether learning is faster with :func:`use_onednn_matmul`, which slows down small products."""

    min_updates_for_compile: ClassVar[int] = 10_000
    use_bfloat16 = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).get("compiled_methods", ()):
            setattr(cls, name, compile_when_enabled(getattr(cls, name)))
        for name in vars(cls).get("gpu_compiled_methods", ()):
            setattr(cls, name, compile_for_gpu(getattr(cls, name)))

    def __init__(self, compile: bool | Literal["auto"], cuda_graph: bool | Literal["emulate"]) -> None:
        super().__init__()
        self.compile_enabled = compile
        self.cuda_graph = cuda_graph
        self.executor = Executor()
        self._earlier_fallback_reasons: list[str] = []  # from before the checkpoint

    def run_accelerated(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call ``function``, tensor code of fixed shapes, with the agent's kernels and CUDA graphs."""
        return self.executor.run_function(function, *arguments)

    def run_acting_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like :meth:`run_accelerated`, with the plain float32 kernels, which acting always uses."""
        return self.executor.run_function(function, *arguments, plain_kernels=True)

    def describe_acceleration(self) -> dict[str, Any]:
        """Return what the agent trains with, and the reason for each fallback from its settings."""
        executor = self.executor
        graph_type = executor.graph_type if executor.replay_count else None
        return asdict(executor.kernels) | {
            "cuda_graph": "emulate" if graph_type is EmulatedGraph else graph_type is CudaGraph,
            "gradient_error": executor.gradient_error,
            "fallback_reasons": list(
                dict.fromkeys(self._earlier_fallback_reasons + executor.fallback_reasons)
            ),
        }

    def select_compilation(self, update_count: int) -> None:
        """Set ``compile_enabled`` to a bool, for a run of ``update_count`` updates on this machine."""
        if self.cuda_graph == "emulate":
            if self.compile_enabled is True:
                raise UserError(
                    "model.cuda_graph=emulate cannot record compiled kernels. Set model.compile false."
                )
            self.compile_enabled = False
        elif self.compile_enabled == "auto":
            self.compile_enabled = update_count >= self.min_updates_for_compile and has_compiler()
        elif self.compile_enabled and not has_compiler():
            raise UserError("model.compile needs a C++ compiler. Install g++, or start the run with 'auto'.")

    def start_executor(self) -> None:
        """Select the kernels and the graph type for the module's current device and dtype."""
        has_bfloat16 = self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        is_float32 = next(self.parameters()).dtype == torch.float32
        kernels = KernelSettings(
            self.compile_enabled is True, self.on_gpu, self.use_bfloat16 and has_bfloat16 and is_float32
        )
        if kernels.compile:
            remove_interrupted_builds()
        self.executor = Executor(kernels, self._select_graph_type())

    def teardown(self, stage: str) -> None:
        self.executor.close()  # Lightning has moved the weights to the CPU

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["fallback_reasons"] = self.describe_acceleration()["fallback_reasons"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._earlier_fallback_reasons = checkpoint.get("fallback_reasons", [])

    def _select_graph_type(self) -> type[Graph] | None:
        if not self.cuda_graph or ranks.get_world_size() > 1:
            return None
        return CudaGraph if self.on_gpu else EmulatedGraph if self.cuda_graph == "emulate" else None
