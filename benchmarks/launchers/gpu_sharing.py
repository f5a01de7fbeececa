"""GPU sharing: the number of concurrent runs, and NVIDIA's MPS, which lets their kernels overlap."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import ValidatedRun

MPS_CONTROL = "nvidia-cuda-mps-control"

START_INTERVAL_SECONDS = 2
"""The delay between the starts of GPU processes. CUDA initialization can fail if many start at once."""

MAX_WORKERS_PER_GPU = 8
CORES_PER_GPU_WORKER = 2
HOST_BYTES_PER_WORKER = 4e9
WORKING_MEMORY_BYTES = {"pixels": 6e9, "states": 2e9}
"""Device memory of a run at the paper's sizes, excluding its replay buffer."""


def choose_worker_count(runs: Sequence[ValidatedRun]) -> int:
    """Return how many copies of the largest of ``runs`` fit in this machine's cores and memory."""
    rank_count = max(Hardware.from_settings(run.settings).devices for run in runs)
    thread_count = max(run.settings["threads"] or 0 for run in runs)
    device_bytes = max(
        run.replay_bytes + WORKING_MEMORY_BYTES["pixels" if run.agent.spec.pixels else "states"]
        for run in runs
    )
    host_memory = Hardware("cpu").get_memory_bytes()
    if Hardware(runs[0].settings["trainer"]["accelerator"]).device_type == "cpu":
        limits = [torch.get_num_threads() // (thread_count or 1), host_memory // device_bytes]
    else:
        gpu_indices = range(torch.cuda.device_count())
        gpu_memory = min(torch.cuda.get_device_properties(index).total_memory for index in gpu_indices)
        limits = [
            torch.get_num_threads() // (thread_count or CORES_PER_GPU_WORKER),
            host_memory // HOST_BYTES_PER_WORKER,
            len(gpu_indices) * min(MAX_WORKERS_PER_GPU, gpu_memory // device_bytes),
        ]
    return max(1, int(min(limits)) // rank_count)


@contextmanager
def run_mps_daemon() -> Iterator[bool]:
    """Run a private MPS daemon for the processes that start within the block. Yield whether one started."""
    if (
        not (torch.cuda.is_available() and shutil.which(MPS_CONTROL))
        or "CUDA_MPS_PIPE_DIRECTORY" in os.environ
    ):
        yield False
        return
    with tempfile.TemporaryDirectory(prefix="roundtrip-mps-") as pipe_directory:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": pipe_directory, "CUDA_MPS_LOG_DIRECTORY": pipe_directory}
        # A client's CUDA_VISIBLE_DEVICES indexes the daemon's GPUs, so all must be visible to the daemon.
        environment = {
            name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"
        } | variables
        if subprocess.run(
            [MPS_CONTROL, "-d"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ).returncode:
            print(f"note: {MPS_CONTROL} did not start, so the runs are time-sliced on the GPU.", flush=True)
            yield False
            return
        os.environ.update(variables)
        try:
            yield True
        finally:
            for name in variables:
                del os.environ[name]
            subprocess.run([MPS_CONTROL], input=b"quit\n", env=environment, capture_output=True)
