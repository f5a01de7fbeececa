"""Submits a suite's runs as Slurm job arrays, and monitors them."""

import inspect
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import submitit
from filelock import FileLock
from submitit.core.utils import FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.config.settings import Settings
from benchmarks.console import STARTING_ENVIRONMENT
from benchmarks.launchers.base import BaseLauncher
from benchmarks.launchers.jobs import Run, validate_single_node
from benchmarks.launchers.slurm_job import REQUEUE_IF_STOPPED, SAVE_EXIT_CODE, RequeueableJob
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.failures import find_cause, find_stop_message
from callbacks.checkpoints import handle_stop_signals
from callbacks.progress import ProgressDisplay
from datamodules.runtime.errors import UserError, make_unknown_name_error
from datamodules.runtime.files import write_text_atomic

DEFAULT_PARAMETERS: Settings = {
    "job_name": "roundtrip",
    "time": 24 * 60,
    "array_parallelism": 256,
    "stderr_to_stdout": True,
}
DEFAULT_SIGNAL_DELAY_SECONDS = 120
QUERY_INTERVAL_SECONDS = 10


class SlurmLauncher(BaseLauncher):
    """Submits the runs that are not already queued. A stop signal ends the monitoring, but not the jobs.

    Args:
        parameters: Keyword arguments of submitit's ``SlurmExecutor.update_parameters``.
        output_directory: The suite's directory. Slurm's logs are written to ``.slurm`` in it.
    """

    is_local = False
    interrupt_message = (
        "The jobs keep running. Repeat the command to monitor them, or stop them with scancel."
    )

    def __init__(self, parameters: Settings, output_directory: Path) -> None:
        super().__init__()
        self.parameters = _resolve_parameters(parameters)
        self.log_directory = output_directory.resolve() / ".slurm"

    def count_local_workers(self, run_count: int) -> None:
        return None

    def resolve_concurrency(self, validated_runs: Sequence[ValidatedRun], run_count: int) -> int:
        return self.parameters["array_parallelism"]

    def validate_runs(self, runs: Sequence[Run]) -> None:
        """Raise ``UserError`` if Slurm would reject the jobs of ``runs``. Nothing is submitted."""
        if not runs:
            return
        validate_single_node(runs)
        if not shutil.which("sbatch"):
            raise UserError("The suite has slurm options, but sbatch is not on PATH.")
        script = _make_sbatch_string("true", self.log_directory, **self.parameters)
        response = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
        if response.returncode:
            raise UserError(f"Slurm rejected the jobs: {' '.join(response.stderr.split())}")

    def launch_runs(self, runs: Sequence[Run]) -> None:
        if not runs:
            return
        with FileLock(self.log_directory / ".lock"), handle_stop_signals(self._handle_stop_signal):
            queued_ids = query_job_ids()
            self._submit_runs([run for run in runs if read_job_id(run.run_directory) not in queued_ids])
        with handle_stop_signals(self._handle_stop_signal), ProgressDisplay() as display:
            while runs and not self.received_signal:
                self._show_progress(runs, display)
                try:
                    queued_ids = query_job_ids()
                except ConnectionError:  # the controller is busy or restarting
                    continue
                queued_runs = []
                for run in runs:
                    if read_job_id(run.run_directory) in queued_ids:
                        queued_runs.append(run)
                    else:
                        display.remove_run(run.run_directory.name)
                        self._report_run(run)
                runs = queued_runs + self._poll_new_runs()

    def _submit_runs(self, runs: list[Run]) -> None:
        """Submit as many arrays as ``MaxArraySize`` requires. Together they obey ``array_parallelism``."""
        if not runs:
            return
        # Jobs inherit this environment, and the renderer selected here may be unavailable on a node.
        os.environ.clear()
        os.environ.update(STARTING_ENVIRONMENT)
        array_count = math.ceil(len(runs) / _query_max_array_size())
        concurrent_count = min(array_count, self.parameters["array_parallelism"])
        array_ids: list[str] = []
        for index in range(array_count):
            if self.received_signal:
                return
            overrides = {"array_parallelism": (self.parameters["array_parallelism"] + index) // array_count}
            if concurrent_count < array_count:
                overrides["array_parallelism"] = 1
            if index >= concurrent_count:
                overrides["dependency"] = f"afterany:{array_ids[index - concurrent_count]}"
            try:
                array_ids.append(self._submit_array(runs[index::array_count], overrides))
            except FailedJobError as error:
                raise UserError(
                    f"Slurm rejected array {index + 1} of {array_count}; repeat the command to submit the "
                    f"runs that are not queued: {' '.join(str(error).split())}"
                ) from None

    def _submit_array(self, runs: list[Run], overrides: Settings) -> str:
        executor = submitit.SlurmExecutor(self.log_directory)
        executor.update_parameters(**self.parameters | overrides)
        jobs = executor.map_array(
            RequeueableJob(0.75 * self.parameters["signal_delay_s"]),
            [Run(run.settings, RunDirectory(run.run_directory.path.resolve())) for run in runs],
        )
        for run, job in zip(runs, jobs, strict=True):
            write_text_atomic(run.run_directory.slurm_job_path, job.job_id)
        array_id = jobs[0].job_id.partition("_")[0]
        print(f"Submitted {len(jobs)} run(s) as Slurm job {array_id}.", flush=True)
        return array_id

    def _show_progress(self, runs: Sequence[Run], display: ProgressDisplay) -> None:
        for _ in range(QUERY_INTERVAL_SECONDS):
            for run in runs:
                self._show_status(run, display)
            if self.received_signal:
                return
            time.sleep(1)

    def _report_run(self, run: Run) -> None:
        if run.is_finished():
            self._print_message(run, run.format_score())
            return
        log_path = self.get_log_path(run)
        log_lines = log_path.read_text(errors="replace").splitlines() if log_path.exists() else []
        if message := find_stop_message(log_lines):
            self._print_message(run, message)
            return
        cause = (
            find_cause(log_lines)
            or (run.run_directory.read_result() or {}).get("error")
            or "its job ended before the run had finished"
        )
        self._report_failure(
            run, f"{cause.splitlines()[0]} (see {run.run_directory.log_path} and {log_path})"
        )

    def get_log_path(self, run: Run) -> Path:
        """Return the file to which submitit redirects the output of the latest job of ``run``."""
        return self.log_directory / f"{read_job_id(run.run_directory)}_0_log.out"


def parse_time_limit(value: object) -> float:
    """Convert ``value``, in any format of ``sbatch --time``, to seconds. Unlimited is infinity."""
    text = str(value)
    if text.lower() in ("infinite", "unlimited"):
        return math.inf
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", text):
        raise UserError(f"slurm.time must be whole minutes or [days-]hours:minutes:seconds, not {value!r}.")
    days, _, time_text = text.rpartition("-")
    fields = [int(field) for field in time_text.split(":")]
    unit_seconds = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(map(int.__mul__, fields, unit_seconds)) or math.inf


def _resolve_parameters(user_parameters: Settings) -> Settings:
    """Validate ``user_parameters``, and add the defaults and the requeue logic."""
    known_keys = inspect.signature(_make_sbatch_string).parameters.keys() - {"command", "folder", "map_count"}
    if unknown_keys := user_parameters.keys() - known_keys:
        raise make_unknown_name_error(
            "option", f"slurm.{min(unknown_keys)}", [f"slurm.{key}" for key in known_keys]
        )
    parameters = DEFAULT_PARAMETERS | user_parameters
    limit_seconds = parse_time_limit(parameters["time"])
    parameters.setdefault("signal_delay_s", math.ceil(min(DEFAULT_SIGNAL_DELAY_SECONDS, limit_seconds / 3)))
    for key in ("signal_delay_s", "array_parallelism"):
        if type(parameters[key]) is not int or parameters[key] < 1:
            raise UserError(f"slurm.{key} must be a positive integer, not {parameters[key]!r}.")
    if parameters["signal_delay_s"] >= limit_seconds:
        raise UserError(
            f"slurm.signal_delay_s={parameters['signal_delay_s']} leaves no time to train within "
            f"slurm.time={parameters['time']}."
        )
    for key in ("setup", "teardown", "srun_args"):
        lines = parameters.get(key) or []
        if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
            raise UserError(f"slurm.{key} must be a list of strings, not {lines!r}.")
    flags = parameters.get("additional_parameters") or {}
    if not isinstance(flags, dict):
        raise UserError(f"slurm.additional_parameters must be a mapping, not {flags!r}.")
    if not flags.keys() & {"no-requeue", "no_requeue"}:
        flags = {"requeue": True} | flags  # the cluster's default may be JobRequeue=0
    teardown = [SAVE_EXIT_CODE, *(parameters.get("teardown") or []), REQUEUE_IF_STOPPED]
    return parameters | {"additional_parameters": flags, "teardown": teardown}


def read_job_id(run_directory: RunDirectory) -> str | None:
    return run_directory.slurm_job_path.read_text() if run_directory.slurm_job_path.exists() else None


def query_job_ids() -> set[str]:
    """Return the pending and running jobs. Unlike sacct, squeue works on a cluster without accounting."""
    return set(_query_slurm("squeue", "--all", "--noheader", "--array", "--format=%i").split())


def _query_max_array_size() -> int:
    """Return the maximum number of tasks in one array, or 1 if arrays are disabled."""
    config = _query_slurm("scontrol", "show", "config")
    return max(1, min(map(int, re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config))))


def _query_slurm(*command: str) -> str:
    response = subprocess.run(command, capture_output=True, text=True)
    if response.returncode:
        raise ConnectionError(f"{command[0]} failed: {response.stderr.strip()}")
    return response.stdout
