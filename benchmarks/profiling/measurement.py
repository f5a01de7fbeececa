"""The process that ``benchmarks.speed`` times: one workload of an agent, on a full replay buffer.

Its arguments are a run's config as JSON and the workload's name. It prints one line when it is ready. For
each count that it reads from stdin, it runs that many operations and prints one line. At the end of the input
it prints its remaining measurements.
"""

import json
import math
import os
import resource
import sys
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import apply_smoke_sizes
from benchmarks.config.settings import Settings, merge_settings
from benchmarks.console import silence_lightning
from benchmarks.profiling.benchmark_process import get_peak_bytes
from benchmarks.profiling.operation_counts import (
    count_host_operations,
    count_kernels,
    make_counting_config,
    record_host_operations,
)
from datamodules import ReplayDataModule, StepContext, Task
from datamodules.envs.episode import Episode
from datamodules.replay.buffer import COLUMNS, ReplayBuffer
from datamodules.runtime.profiling import PhaseTimer
from modules.acceleration.cpu_backend import disable_malloc_trim, use_onednn_matmul
from modules.acceleration.cuda_graphs import CudaGraph
from modules.acceleration.executor import VERIFIED_REPLAYS, WARMUP_CALL_COUNT, Executor
from modules.acceleration.kernels import KernelSettings
from modules.core.agent import Agent
from modules.core.metrics import read_metrics
from modules.core.phased_agent import PhasedAgent
from modules.core.workloads import UPDATE_WORKLOAD


def make_full_replay_buffer(data: ReplayDataModule, device: torch.device) -> ReplayBuffer:
    """Return a replay buffer of ``data``'s capacity, filled with copies of one random sequence."""
    spec, rng = data.spec, torch.Generator().manual_seed(0)
    noise = np.random.default_rng(0).integers(256, size=(1000, *spec.observation_shape), dtype=np.uint8)
    noise = noise if spec.pixels else (noise / 1000 + 0.8).astype(np.float32)
    replay_buffer = ReplayBuffer(spec, data.capacity, device)
    replay_buffer.start_episode(noise[0])
    for step, observation in enumerate(noise[1 : replay_buffer.capacity], 1):
        replay_buffer.add_transition(
            spec.sample_random_actions((), rng), step % 2, observation, terminal=step % 250 == 0, reset=False
        )
    sequence_length = replay_buffer.write_count - 1
    for name in COLUMNS:
        for chunk in getattr(replay_buffer, name)[sequence_length : replay_buffer.capacity].split(
            sequence_length
        ):
            chunk.copy_(getattr(replay_buffer, name)[: len(chunk)])
    replay_buffer.write_count = replay_buffer.capacity
    replay_buffer.rebuild_index()
    return replay_buffer


class WorkloadRunner:
    """Builds the agent of ``config`` on a full replay buffer, and runs its workload ``workload_name``.

    Attributes:
        cycle_length: The number of operations after which their cost repeats.
    """

    def __init__(self, config: Settings, workload_name: str, kernels: KernelSettings | None = None) -> None:
        cli = RunCLI(config)
        self.device, self.data = torch.device(cli.hardware.device_type), cli.datamodule
        self.agent = cli.model.to(self.device)
        self.workload = self.agent.get_workloads()[workload_name]
        self.agent.configure_optimizers()
        if self.device.type == "cpu":
            disable_malloc_trim()
        if kernels:
            self.agent.executor = Executor(kernels)
        cli.components.cycle_warmup.attach_agent(self.agent)
        self.replay_buffer, warmup = make_full_replay_buffer(self.data, self.device), self.data.warmup
        self._steps = (
            StepContext(env_step, warmup, None, self.replay_buffer, self.data.seed)
            for env_step in count(warmup)
        )
        self.step_seconds = time_agent_step(self.agent, self.data.task)
        self._step_function = self.workload.prepare(next(self._steps))
        self.cycle_length = math.lcm(self.workload.period, self.workload.operations_per_call)

    def run_updates(self, update_count: int) -> None:
        with use_onednn_matmul(self.device, self.agent.uses_onednn_matmul):
            for _ in range(update_count // self.workload.operations_per_call):
                self._step_function(next(self._steps))
                get_synchronized_time(self.device)  # a run also synchronizes after each agent step

    def warm_up(self) -> None:
        """Finish compilation, graph capture and verification before the timed rounds."""
        has_cuda_graphs = self.agent.executor.graph_type is CudaGraph
        replay_count = VERIFIED_REPLAYS[-1 if has_cuda_graphs else 1] + 1
        self.run_updates(
            self.cycle_length * (WARMUP_CALL_COUNT + replay_count if self.agent.executor.graph_type else 1)
        )

    def count_kernels_per_update(self) -> float:
        return count_kernels(partial(self.run_updates, self.cycle_length), self.device) / self.cycle_length

    def count_host_operations_per_call(self) -> dict[str, int]:
        """Return the counts of one call of the workload, including the read of its metrics."""
        with record_host_operations() as counts:
            if isinstance(result := self._step_function(next(self._steps)), dict):
                read_metrics(result)
        return counts

    def count_flop_per_update(self) -> float:
        self.agent.executor = Executor()  # graphs and fused kernels would hide matmuls from the counter
        flop_formulas = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1]}
        with FlopCounterMode(display=False, custom_mapping=flop_formulas) as counter:
            self.run_updates(self.cycle_length)
        return counter.get_total_flops() / self.cycle_length


def estimate_gpu_kernel_count(config: Settings, workload_name: str) -> float:
    """Count the kernels of the GPU's code path on a CPU, at smoke sizes."""
    model = config["model"]
    update_counts = {key: value for key, value in model.items() if key == "updates_per_step"}
    kernels = KernelSettings(compile=model["compile"], gpu_kernels=True)
    runner = WorkloadRunner(
        merge_settings(apply_smoke_sizes(config), {"model": update_counts}), workload_name, kernels
    )
    runner.warm_up()
    return runner.count_kernels_per_update()


def count_case_host_operations(config: Settings, workload_name: str, agent: Agent) -> dict[str, int]:
    """Return the counts of one agent step, or of one call if ``agent`` runs the workload in its phases."""
    has_phases = next(agent.iterate_training_phases(config["data"]["warmup"]), None) is not None
    if not (isinstance(agent, PhasedAgent) or (has_phases and workload_name != UPDATE_WORKLOAD)):
        return count_host_operations(config)
    runner = WorkloadRunner(make_counting_config(config), workload_name)
    runner.warm_up()
    return runner.count_host_operations_per_call()


def serve_requests(config: Settings, workload_name: str) -> None:
    torch.set_num_threads(config["threads"] or torch.get_num_threads())
    runner = WorkloadRunner(config, workload_name)
    agent, device, is_on_cpu = runner.agent, runner.device, runner.device.type == "cpu"
    if agent.executor.graph_type or not is_on_cpu:  # otherwise the first request is the warm-up
        runner.warm_up()
    _send_reply(at_least=runner.cycle_length, acceleration=agent.describe_acceleration())
    for line in sys.stdin:
        start = get_synchronized_time(device)
        with PhaseTimer().activate() as phase_timer:
            runner.run_updates(int(line))
        seconds = get_synchronized_time(device) - start
        # A GPU's sampling is queued, or is part of a graph, so the host cannot measure it.
        _send_reply(sampling_share=is_on_cpu * phase_timer.seconds["sampling"] / seconds)

    host_peak_bytes = get_peak_bytes(resource.getrusage(resource.RUSAGE_SELF))
    _send_reply(
        peak_bytes=(host_peak_bytes if is_on_cpu else torch.cuda.max_memory_reserved())
        - runner.replay_buffer.nbytes,
        replay_bytes=runner.replay_buffer.nbytes,
        acceleration=agent.describe_acceleration(),
        kernels=estimate_gpu_kernel_count(config, workload_name)
        if is_on_cpu
        else runner.count_kernels_per_update(),
        **count_case_host_operations(config, workload_name, agent),
        flop=runner.count_flop_per_update(),
        matrix_rate=measure_matmul_rate(device),
        units=runner.workload.units_per_operation,
        actions=runner.data.spec.actions,
        step_seconds=runner.step_seconds,
    )


def time_agent_step(agent: Agent, task: Task) -> float:
    """Return the median seconds of acting without planning, plus one step of ``task``'s environment."""
    rng, durations = torch.Generator(agent.device), list[float]()
    with task.make_env(training=True) as env:
        episode = Episode(env, seed=0)
        while len(durations) < 15 and not episode.done:
            start, observations = (
                get_synchronized_time(agent.device),
                torch.from_numpy(episode.observation)[None],
            )
            actions = agent.act(observations.to(agent.device), rng, False, [episode.policy_state])
            episode.step(actions.cpu().numpy()[0])
            durations.append(get_synchronized_time(agent.device) - start)
    return median(durations)


def measure_matmul_rate(device: torch.device) -> float:
    """Return the peak FLOP/s of a large float32 matmul on ``device``."""
    size = 8192 if device.type == "cuda" else 1024 * math.ceil(torch.get_num_threads() ** (1 / 3))
    matrix, durations = torch.rand(size, size, device=device), []
    for _ in range(5):
        start = get_synchronized_time(device)
        with use_onednn_matmul(device):
            matrix.mm(matrix)
        durations.append(get_synchronized_time(device) - start)
    return 2 * size**3 / min(durations)


def get_synchronized_time(device: torch.device) -> float:
    """Wait for ``device``, and return ``time.perf_counter()``."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _send_reply(**measurements: Any) -> None:
    print(json.dumps(measurements), file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    silence_lightning()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs an error if there is no GPU
    with redirect_stdout(sys.stderr):  # stdout is reserved for the replies
        serve_requests(json.loads(sys.argv[1]), sys.argv[2])
