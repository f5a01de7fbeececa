"""Counts a GPU's overheads: operations outside graphs, host synchronizations and kernels."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import median_high
from typing import Any

import torch
from lightning import Callback, Trainer
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import apply_smoke_sizes
from benchmarks.config.settings import Settings, merge_settings
from callbacks import Metrics
from modules.acceleration.host_reads import observe_operators

SKIPPED_STEP_COUNT = 12
"""The number of learning steps before counting starts, in which graphs are captured and verified."""

COUNTED_STEP_COUNT = 7


COUNT_NAMES = ("eager_ops_per_step", "host_syncs_per_step")


@contextmanager
def record_host_operations() -> Iterator[dict[str, int]]:
    """Yield the numbers of eager operators and of host reads in the block, by ``COUNT_NAMES``."""
    counts = dict.fromkeys(COUNT_NAMES, 0)

    def count_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counts["eager_ops_per_step"] += 1
        return operator(*args, **kwargs)

    def count_host_read(name: str) -> None:
        counts["host_syncs_per_step"] += 1

    with observe_operators(count_operator, count_host_read):
        yield counts


class HostOperationCounter(Callback):
    """Counts eager operators and host reads between the ends of consecutive steps, then stops the fit."""

    def __init__(self) -> None:
        self._step_counts: list[dict[str, int]] = []
        self._learning_step_count = 0
        self._exit_stack = ExitStack()

    def get_medians(self) -> dict[str, int]:
        """Return the counts of a typical step: one without a refit or a graph verification."""
        return {name: median_high(counts[name] for counts in self._step_counts) for name in COUNT_NAMES}

    def on_train_batch_end(self, trainer: Trainer, agent: Any, outputs: Any, step: Any, _: Any) -> None:
        self._exit_stack.close()
        self._learning_step_count += agent.is_learning(step) and not step.phase
        if len(self._step_counts) == COUNTED_STEP_COUNT:
            trainer.should_stop = True
        elif self._learning_step_count >= SKIPPED_STEP_COUNT:
            self._step_counts.append(self._exit_stack.enter_context(record_host_operations()))

    def on_train_end(self, *_: Any) -> None:
        self._exit_stack.close()

    def on_exception(self, *_: Any) -> None:
        self._exit_stack.close()


def make_counting_config(config: Settings) -> Settings:
    """Return ``config`` at smoke sizes, which do not affect the counts of a captured step.

    Graphs are emulated, so that the counts on a CPU are those that a GPU would have.
    """
    model = {"compile": False, "cuda_graph": config["model"]["cuda_graph"] and "emulate"}
    return merge_settings(apply_smoke_sizes(config), {"model": model, "trainer.devices": 1})


def count_host_operations(config: Settings) -> dict[str, int]:
    """Train ``config`` for a few steps, and return the counts of a typical agent step."""
    cli = RunCLI(make_counting_config(config) | {"steps": config["steps"]})
    data, counter = cli.datamodule, HostOperationCounter()
    data.steps = data.max_capacity * data.spec.env_steps_per_action  # the counter ends the fit
    data.agent_steps, data.capacity = data.max_capacity, min(data.capacity, 1000)
    with tempfile.TemporaryDirectory() as output_directory:
        callbacks = [cli.components.cycle_warmup, Metrics(), counter, cli.components.checkpoint]
        trainer = cli.build_trainer(default_root_dir=output_directory, logger=False, callbacks=callbacks)
        trainer.fit(cli.model, datamodule=data)
    return counter.get_medians()


def count_kernels(function: Callable[[], Any], device: torch.device) -> int:
    """Count the kernels of ``function``. On a CPU, these are outermost operators and compiled calls."""
    if device.type == "cuda":
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            function()
        return sum(event.device_type == DeviceType.CUDA for event in profiler.events())

    compiled_calls: list[Any] = []

    def record_compiled_call(frame: Any, event: str, callee: Any) -> None:
        if event == "c_call" and getattr(callee, "__name__", None) == "kernel":  # Inductor's entry point
            compiled_calls.append(callee)

    with profile(activities=[ProfilerActivity.CPU]) as profiler, ExitStack() as stack:
        stack.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(record_compiled_call)
        function()
    return len(compiled_calls) + sum(map(_is_outermost_kernel, profiler.events()))


def _is_outermost_kernel(event: Any) -> bool:
    namespace, _, name = event.name.partition("::")
    if namespace == "roundtrip":  # a fused operator, which is one kernel on a GPU
        return True
    if (
        namespace != "aten"
        or name.startswith("empty")
        or (event.cpu_parent and event.cpu_parent.name.startswith(("aten::", "roundtrip::")))
    ):
        return False
    operator = getattr(torch.ops.aten, name)
    return not any(getattr(operator, overload).is_view for overload in operator.overloads())
