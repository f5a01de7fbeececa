"""The part of a Slurm job that runs on the compute node. It is requeued after a stop signal."""

import math
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.launchers.jobs import Job, Run
from benchmarks.runs.failures import find_stop_message
from callbacks.checkpoints import handle_stop_signals

MAX_REQUEUE_COUNT = 1000

SAVE_EXIT_CODE = "roundtrip_exit_code=$?"
REQUEUE_IF_STOPPED = f"""
job_id=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
case $roundtrip_exit_code in {128 + signal.SIGTERM}|{128 + signal.SIGUSR2})
    state=$(squeue --noheader --jobs="$job_id" --format=%T)
    if [ "$state" = RUNNING ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {MAX_REQUEUE_COUNT} ]; then
        scontrol requeue "$job_id"
    fi
esac
exit $roundtrip_exit_code"""
"""The end of the batch script, which also covers a signal that arrives while Python is starting.

A job is still RUNNING after the time-limit warning and during a preemption's grace time. After ``scancel``,
which sends SIGTERM too, it is not.
"""


class RequeueableJob:
    """Trains one run in a child process, and exits with 143 if a signal stopped it.

    Args:
        checkpoint_timeout_seconds: The time allowed for saving after the time-limit warning. When it
            expires, the child is killed, and the requeued job resumes from the previous checkpoint.
    """

    def __init__(self, checkpoint_timeout_seconds: float) -> None:
        self.checkpoint_timeout_seconds = checkpoint_timeout_seconds
        self.is_stopping = False
        self.kill_deadline = math.inf

    def __call__(self, run: Run) -> None:
        core_count = int(os.environ.get("SLURM_CPUS_PER_TASK", 1))
        gpus = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
        # This replaces submitit's handlers, which ignore SIGTERM and requeue without waiting for the save.
        with handle_stop_signals(self._record_signal), tempfile.TemporaryDirectory() as temporary_directory:
            job = Job(run, Path(temporary_directory, "settings.yaml"), core_count, gpus)
            while job.process.poll() is None:
                if time.monotonic() > self.kill_deadline:
                    job.process.kill()
                elif self.is_stopping:
                    job.process.terminate()
                time.sleep(0.2)
        if run.is_finished():
            return
        if self.is_stopping or job.was_stopped():
            sys.exit(128 + signal.SIGTERM)
        if job.process.returncode == 0 and (message := find_stop_message(job.read_log_lines())):
            print(
                message, flush=True
            )  # a limit such as trainer.max_time, after which the job is not requeued
            return
        sys.exit(f"error: {job.collect_cause()}")

    def _record_signal(self, signal_number: int, frame: Any) -> None:
        self.is_stopping = True
        if signal_number == signal.SIGUSR2:
            self.kill_deadline = time.monotonic() + self.checkpoint_timeout_seconds
