"""The launcher that trains runs in subprocesses on this machine."""

import tempfile
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.launchers.base import BaseLauncher
from benchmarks.launchers.gpu_sharing import START_INTERVAL_SECONDS, choose_worker_count, run_mps_daemon
from benchmarks.launchers.jobs import Job, Run, get_slot_gpus, validate_single_node
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.failures import find_stop_message, format_cause
from benchmarks.runs.training import EXIT_CODE_LOCKED
from callbacks.checkpoints import handle_stop_signals
from callbacks.progress import ProgressDisplay

POLL_INTERVAL_SECONDS = 0.1


class LocalLauncher(BaseLauncher):
    """Trains runs in a pool of subprocesses. A failed run is reported, and the others continue.

    A run that another process has locked is retried until it has finished or can be started here.

    Args:
        workers: The maximum number of concurrent runs. ``auto`` selects as many as fit on this machine,
            and runs them under MPS.
    """

    is_local = True
    interrupt_message = "Stopped. Repeat the command to resume."

    def __init__(self, workers: int | Literal["auto"]) -> None:
        super().__init__()
        self.is_worker_count_automatic = workers == "auto"
        self.worker_count = 1 if workers == "auto" else workers
        self.jobs: dict[int, Job] = {}
        self.pending_runs: deque[Run] = deque()
        self.locked_directories: set[RunDirectory] = set()
        self.next_start_time = 0.0

    def count_local_workers(self, run_count: int) -> int:
        return min(self.worker_count, run_count)

    def resolve_concurrency(self, validated_runs: Sequence[ValidatedRun], run_count: int) -> int:
        if self.is_worker_count_automatic:
            self.worker_count = min(choose_worker_count(validated_runs), run_count)
            print(f"Using {self.worker_count} worker(s).")
        return self.count_local_workers(run_count)

    def validate_runs(self, runs: Sequence[Run]) -> None:
        validate_single_node(runs)

    def launch_runs(self, runs: Sequence[Run]) -> None:
        shares_gpus = len(runs) > 1 and all(
            _uses_gpu(run) and run.settings["trainer"]["devices"] == 1 for run in runs
        )
        with run_mps_daemon() if self.is_worker_count_automatic and shares_gpus else nullcontext():
            self._run_jobs(runs)

    def _run_jobs(self, runs: Sequence[Run]) -> None:
        self.worker_count = self.count_local_workers(len(runs))
        self.pending_runs.extend(runs)
        with (
            handle_stop_signals(self._handle_stop_signal),
            ProgressDisplay() as display,
            tempfile.TemporaryDirectory() as temporary_directory,
        ):
            while self.jobs or (self.pending_runs and not self.received_signal):
                for _ in range(len(self.pending_runs)):
                    if self.received_signal or len(self.jobs) == self.worker_count:
                        break
                    if time.monotonic() < self.next_start_time:
                        break
                    self._dispatch_run(self.pending_runs.popleft(), Path(temporary_directory))
                time.sleep(POLL_INTERVAL_SECONDS)
                for slot, job in list(self.jobs.items()):
                    if job.process.poll() is not None:
                        display.remove_run(job.run.run_directory.name)
                        self._report_job(self.jobs.pop(slot))
                    else:
                        self._show_status(job.run, display)
                self.pending_runs.extend(self._poll_new_runs())

    def _dispatch_run(self, run: Run, temporary_directory: Path) -> None:
        try:
            if run.run_directory.is_locked():
                self._defer_run(run)
            elif run.is_finished():  # by another process
                self._print_message(run, run.format_score())
            else:
                self._start_job(run, temporary_directory)
        except OSError as error:
            self._report_failure(run, format_cause(error))

    def _defer_run(self, run: Run) -> None:
        self.pending_runs.append(run)
        if run.run_directory not in self.locked_directories:
            self.locked_directories.add(run.run_directory)
            self._print_message(run, "another process is training it; waiting for its lock")

    def _start_job(self, run: Run, temporary_directory: Path) -> None:
        slot = min(set(range(self.worker_count)) - self.jobs.keys())
        core_count = torch.get_num_threads() // self.worker_count
        hardware = Hardware.from_settings(run.settings)
        gpus = None if hardware.gpu_indices else get_slot_gpus(slot, hardware.devices)
        self.jobs[slot] = Job(run, temporary_directory / f"{slot}.yaml", core_count, gpus)
        if _uses_gpu(run):
            self.next_start_time = time.monotonic() + START_INTERVAL_SECONDS
        if self.received_signal:  # the signal arrived before the job was in self.jobs
            self.jobs[slot].process.terminate()

    def _report_job(self, job: Job) -> None:
        run, cause = job.run, job.collect_cause()
        if not run.is_finished() and job.process.returncode == EXIT_CODE_LOCKED and self._was_locked(job):
            self._defer_run(run)
            return
        for line in job.read_log_lines():
            if line.startswith("note: "):
                self._print_message(run, line)
        if run.is_finished():  # user code can exit with any code, and a signal can follow the commit
            self._print_message(run, run.format_score())
        elif self.received_signal and job.was_stopped():
            self._print_message(run, "stopped")
        elif job.process.returncode == 0 and (message := find_stop_message(job.read_log_lines())):
            self._print_message(run, message)
        else:
            self._report_failure(run, f"{cause} (see {run.run_directory.log_path})")

    @staticmethod
    def _was_locked(job: Job) -> bool:
        return any(line.startswith("Another process is training") for line in job.read_log_lines())

    def _handle_stop_signal(self, signal_number: int, frame: Any) -> None:
        super()._handle_stop_signal(signal_number, frame)
        for job in self.jobs.values():
            job.process.terminate()


def _uses_gpu(run: Run) -> bool:
    return Hardware(run.settings["trainer"]["accelerator"]).device_type == "cuda"
