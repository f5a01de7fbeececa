"""The training subprocess of a run, with its CPU threads and GPUs."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.config.hardware import Hardware, get_thread_count
from benchmarks.config.settings import Settings
from benchmarks.config.yaml_io import dump_yaml
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.failures import CAUSE_DESCRIPTOR_VARIABLE, find_cause
from callbacks.checkpoints import STOP_SIGNALS
from datamodules.envs.rendering import get_chosen_renderer_variables, get_egl_device
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import write_text_atomic
from datamodules.runtime.processes import get_import_path_variables


class Run(NamedTuple):
    settings: Settings
    run_directory: RunDirectory

    def is_finished(self) -> bool:
        return self.run_directory.is_finished(self.settings["steps"])

    def format_score(self) -> str:
        return self.run_directory.format_outcome()


class Job:
    """A ``benchmarks.train`` subprocess whose output is appended to the run's log.

    Args:
        run: The run to train.
        config_path: A temporary file for the settings. It must exist until the process has ended.
        core_count: The number of cores for all of its ranks.
        gpus: Its ``CUDA_VISIBLE_DEVICES``. None inherits the variable.
    """

    def __init__(self, run: Run, config_path: Path, core_count: int, gpus: list[str] | None = None) -> None:
        self.run = run
        thread_count = get_thread_count(run.settings, core_count)
        write_text_atomic(config_path, dump_yaml(run.settings | {"threads": thread_count}))
        command = [
            "-m",
            "benchmarks.train",
            f"--config={config_path}",
            f"--out={run.run_directory.path.parents[2]}",
        ]
        run.run_directory.path.mkdir(parents=True, exist_ok=True)
        with run.run_directory.log_path.open("ab") as log_file:
            self.log_offset = log_file.tell()
            self.cause_descriptor, write_descriptor = os.pipe()
            os.set_blocking(self.cause_descriptor, False)  # a forked descendant may keep the pipe open
            with os.fdopen(write_descriptor, "wb"):
                self.process = subprocess.Popen(
                    [sys.executable, *command],
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    pass_fds=[write_descriptor],
                    env=make_process_environment(thread_count, gpus)
                    | {CAUSE_DESCRIPTOR_VARIABLE: str(write_descriptor)},
                )

    def read_log_lines(self) -> list[str]:
        """Return the lines that were logged since this job started. The user may have deleted the log."""
        with suppress(FileNotFoundError), self.run.run_directory.log_path.open("rb") as log_file:
            log_file.seek(self.log_offset)
            return log_file.read().decode(errors="replace").splitlines()
        return []

    def was_stopped(self) -> bool:
        """Return whether the process ended because of a stop signal, handled or not."""
        return any(
            self.process.returncode in (-signal_number, 128 + signal_number) for signal_number in STOP_SIGNALS
        )

    def collect_cause(self) -> str:
        """Return a non-empty line with the cause of the exit, and close the pipe. Call it only once."""
        with os.fdopen(self.cause_descriptor, "rb", buffering=0) as pipe:
            if reported_cause := pipe.read():
                return reported_cause.decode()
        exit_code = self.process.returncode
        if exit_code == -signal.SIGKILL:
            return "killed by SIGKILL, which the kernel also sends when memory runs out"
        if self.was_stopped():
            return f"stopped by {signal.Signals(abs(exit_code) % 128).name}"
        log_lines = [line for line in self.read_log_lines() if line.strip()]
        if exit_code < 0:
            status = f"killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
        else:
            status = f"exited with code {exit_code} before the run had finished"
        return find_cause(log_lines) or "; last output: ".join([status, *log_lines[-1:]])


def validate_single_node(runs: Sequence[Run]) -> None:
    """Raise ``UserError`` unless a launcher can start all ranks of each of ``runs`` as one job."""
    has_several_nodes = any(Hardware.from_settings(run.settings).num_nodes > 1 for run in runs)
    if has_several_nodes or torch.distributed.is_torchelastic_launched():
        raise UserError(
            "A suite starts each run on one node: set trainer.devices. For trainer.num_nodes or torchrun, "
            "use roundtrip train."
        )


def get_slot_gpus(slot: int, device_count: int) -> list[str] | None:
    """Return ``device_count`` visible GPUs for worker ``slot``, assigned round-robin. None without GPUs."""
    gpu_count = torch.cuda.device_count()
    if not gpu_count:
        return None
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_names = (
        [name.strip() for name in visible_devices.split(",")]
        if visible_devices
        else list(map(str, range(gpu_count)))
    )
    return [
        gpu_names[(slot * device_count + rank) % gpu_count] for rank in range(min(device_count, gpu_count))
    ]


def make_process_environment(thread_count: int, gpus: list[str] | None) -> dict[str, str]:
    """Return a job's environment. Rendering uses ``thread_count`` threads, or the first of ``gpus``."""
    defaults = {"LP_NUM_THREADS": str(thread_count if thread_count > 1 else 0)}
    # The job must import the same source code and user modules as this process.
    variables = get_import_path_variables() | get_chosen_renderer_variables()
    if gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if (device := get_egl_device(gpus[0])) is not None:
            defaults["MUJOCO_EGL_DEVICE_ID"] = device
    return defaults | dict(os.environ) | variables
