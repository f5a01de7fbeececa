"""Advances a search: ends trials, samples new ones, and supplies a run for each idle worker."""

from collections.abc import Callable
from itertools import count

from benchmarks.launchers.jobs import Run
from benchmarks.runs.commits import complete_interrupted_commits
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.failures import format_cause
from benchmarks.tuning.scoring import Scorer
from benchmarks.tuning.search import Search
from benchmarks.tuning.space import format_parameters
from benchmarks.tuning.storage import SearchDirectory
from benchmarks.tuning.study import find_pruning_step, sample_parameters
from benchmarks.tuning.trial import Trial
from benchmarks.tuning.trial_runs import make_trial_runs, mark_runs_as_pruned, read_curve

MAX_INITIAL_FAILURES = 10
"""No trial is sampled while this many have failed and none has finished."""


class Scheduler:
    """Holds the trials of a search. A trial is stored before its runs start, and again when it ends.

    Args:
        search: The search, whose directory's lock the caller holds.
        concurrency: The maximum number of concurrent runs.
        is_local: Whether the runs train on this machine.
        cancel_run: Stops a run, or removes it from the launcher's queue.
    """

    def __init__(
        self, search: Search, concurrency: int, is_local: bool, cancel_run: Callable[[Run], None]
    ) -> None:
        self.search, self.concurrency, self.cancel_run = search, concurrency, cancel_run
        self.worker_count = concurrency if is_local else None
        self.directory = SearchDirectory(search.suite.output_directory)
        self.trials = self.directory.read_trials(search)
        self.runs_by_trial: dict[int, list[Run]] = {}
        self.launched_directories: set[RunDirectory] = set()
        self.retried_directories: set[RunDirectory] = set()
        self.unmarked_trials = self._select_trials("pruned")

    def resume_trials(self, retry_failed: bool) -> None:
        """Prepare the interrupted trials, and the failed ones if ``retry_failed`` or if all have failed."""
        failed_trials = self._select_trials("failed")
        if retry_failed or len(failed_trials) == len(self.trials):
            for trial in failed_trials:
                trial.state, trial.cause = "running", None
                self.directory.write_trial(trial)
        for trial in self._select_trials("running"):
            self._prepare_trial(trial, "resumed")

    def poll_new_runs(self) -> list[Run]:
        """End the trials that have finished or are to be pruned, and return the runs to launch now."""
        for trial in self._select_trials("running"):
            self._update_trial(trial)
        self.mark_pruned_runs()
        while len(unfinished := self._list_unfinished_runs()) < self.concurrency and self._can_add_trial():
            self._add_trial()
        waiting_runs = [run for run in unfinished if run.run_directory not in self.launched_directories]
        new_runs = waiting_runs[: self.concurrency - (len(unfinished) - len(waiting_runs))]
        self.launched_directories.update(run.run_directory for run in new_runs)
        return new_runs

    def record_failure(self, run: Run, cause: str) -> None:
        """Fail the trial of ``run`` with ``cause``. Retry a run that was killed without a result."""
        run_directory = run.run_directory
        trial = next(trial for trial in self.trials if trial.name == run.settings["variant"])
        if trial.state != "running":  # the run was canceled
            return
        is_first_crash = run_directory.read_result() is None and run_directory not in self.retried_directories
        # A Slurm job whose id was lost in a kill holds the lock until it has finished the run.
        if is_first_crash or run_directory.is_locked():
            print(f"{run_directory.name}: retrying after: {cause}", flush=True)
            self.retried_directories.add(run_directory)
            self.launched_directories.discard(run_directory)
        else:
            self._fail_trial(trial, cause)

    def mark_pruned_runs(self) -> None:
        """Apply :func:`mark_runs_as_pruned` to each pruned trial until all of its runs have stopped."""
        self.unmarked_trials = [
            trial for trial in self.unmarked_trials if not mark_runs_as_pruned(self.search, trial)
        ]

    def _select_trials(self, state: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.state == state]

    def _list_unfinished_runs(self) -> list[Run]:
        return [run for runs in self.runs_by_trial.values() for run in runs if not run.is_finished()]

    def _can_add_trial(self) -> bool:
        return len(self.trials) < self.search.trial_count and (
            len(self._select_trials("failed")) < MAX_INITIAL_FAILURES or bool(self._select_trials("finished"))
        )

    def _add_trial(self) -> None:
        used_numbers = {trial.number for trial in self.trials}
        number = next(number for number in count() if number not in used_numbers)
        trial = Trial(number, sample_parameters(self.search, self.trials, number))
        self.directory.write_trial(trial)
        self.trials.append(trial)
        self._prepare_trial(trial, "started")

    def _prepare_trial(self, trial: Trial, event: str) -> None:
        print(f"{trial.name} {event}: {format_parameters(trial.parameters)}", flush=True)
        try:
            self.runs_by_trial[trial.number] = make_trial_runs(self.search, trial, self.worker_count)
        except Exception as error:  # a user's constructor may raise any type
            self._fail_trial(trial, format_cause(error))

    def _update_trial(self, trial: Trial) -> None:
        runs = self.runs_by_trial[trial.number]
        is_finished = all(run.is_finished() for run in runs)  # first, so that the curves are complete
        curves = {(run.settings["task"], run.settings["seed"]): read_curve(run) for run in runs}
        has_new_evaluations, trial.curves = curves != trial.curves, curves
        if is_finished:
            complete_interrupted_commits(run.run_directory for run in runs)
            trial.state = "finished"
            self._end_trial(trial, "finished")
        elif has_new_evaluations:
            budgets = {run.settings["task"]: run.settings["steps"] for run in runs}
            if step := find_pruning_step(self.search, trial, Scorer(self.trials), budgets):
                trial.state, trial.pruned_step = "pruned", step
                self._end_trial(trial, f"pruned at {step:,} steps")
                self.unmarked_trials.append(trial)

    def _fail_trial(self, trial: Trial, cause: str) -> None:
        trial.state, trial.cause = "failed", cause
        self._end_trial(trial, f"failed: {cause}")

    def _end_trial(self, trial: Trial, outcome: str) -> None:
        # Runs are canceled first: after a kill in between, the trial resumes, and no job is left unmonitored.
        for run in self.runs_by_trial.pop(trial.number, []):
            if not run.is_finished():
                self.cancel_run(run)
        self.directory.write_trial(trial)
        print(f"{trial.name} {outcome}", flush=True)
