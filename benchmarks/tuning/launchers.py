"""The local and Slurm launchers, extended to take runs from a scheduler and to cancel them."""

import subprocess
import time
from abc import abstractmethod
from collections import deque
from contextlib import suppress

from benchmarks.launchers.base import BaseLauncher
from benchmarks.launchers.jobs import Run
from benchmarks.launchers.local import LocalLauncher
from benchmarks.launchers.slurm import SlurmLauncher, query_job_ids, read_job_id
from benchmarks.tuning.scheduler import Scheduler
from benchmarks.tuning.search import Search

POLL_INTERVAL_SECONDS = 1
DEFAULT_SLURM_TRIALS = 8
"""The default number of concurrent trials on Slurm. Sampling and pruning need earlier trials' results."""


class SearchLauncher(BaseLauncher):
    """Launches each run that a scheduler supplies, and reports failures to it."""

    scheduler: Scheduler

    def launch_trials(self, scheduler: Scheduler) -> None:
        """Train the runs of ``scheduler`` until it has no more, or until a stop signal."""
        self.scheduler = scheduler
        # The second poll ends a trial whose last run finished during the first.
        while not self.received_signal and (runs := scheduler.poll_new_runs() or scheduler.poll_new_runs()):
            self.launch_runs(runs)
        scheduler.mark_pruned_runs()

    @abstractmethod
    def cancel_run(self, run: Run) -> None:
        """Stop ``run``, or remove it from the queue."""

    def _report_failure(self, run: Run, cause: str) -> None:
        if not self.received_signal:  # otherwise the signal may be the cause, and the run resumes later
            self.scheduler.record_failure(run, cause)


class LocalSearchLauncher(SearchLauncher, LocalLauncher):
    """Starts the next run, of any trial, as soon as a worker is idle."""

    next_poll_time = 0.0

    def cancel_run(self, run: Run) -> None:
        self.pending_runs = deque(pending_run for pending_run in self.pending_runs if pending_run != run)
        for job in self.jobs.values():
            if job.run == run:
                job.process.terminate()

    def _poll_new_runs(self) -> list[Run]:
        has_idle_worker = len(self.jobs) + len(self.pending_runs) < self.worker_count
        if self.received_signal or not (has_idle_worker or time.monotonic() >= self.next_poll_time):
            return []
        self.next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
        return self.scheduler.poll_new_runs()


class SlurmSearchLauncher(SearchLauncher, SlurmLauncher):
    """Submits a job for the next run, of any trial, whenever one has ended."""

    interrupt_message = (
        "The submitted jobs keep running, but no trial is started or pruned. Repeat the command to continue, "
        "or stop them with scancel."
    )

    def cancel_run(self, run: Run) -> None:
        if job_id := read_job_id(run.run_directory):
            # The name protects an unrelated job that has reused a stale id.
            name_filter = f"--name={self.parameters['job_name']}"
            subprocess.run(["scancel", "--quiet", name_filter, job_id], capture_output=True)

    def _poll_new_runs(self) -> list[Run]:
        runs = [] if self.received_signal else self.scheduler.poll_new_runs()
        while runs and not self.received_signal:
            with suppress(ConnectionError):  # the controller is busy or restarting
                queued_ids = query_job_ids()
                self._submit_runs([run for run in runs if read_job_id(run.run_directory) not in queued_ids])
                break
            time.sleep(POLL_INTERVAL_SECONDS)
        return runs


def make_search_launcher(search: Search) -> SearchLauncher:
    """Return a Slurm launcher if the suite of ``search`` has Slurm options, and otherwise a local one."""
    suite = search.suite
    if suite.slurm is None:
        return LocalSearchLauncher(suite.workers)
    defaults = {"array_parallelism": DEFAULT_SLURM_TRIALS * search.runs_per_trial}
    return SlurmSearchLauncher(defaults | suite.slurm, suite.output_directory)
