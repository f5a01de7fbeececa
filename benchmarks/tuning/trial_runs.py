"""The runs of a trial: their settings, their evaluations so far, and their cleanup after pruning."""

import math

from filelock import Timeout

from benchmarks.launchers.jobs import Run
from benchmarks.runs.directory import RunDirectory
from benchmarks.tuning.search import Search
from benchmarks.tuning.trial import Curve, Trial
from callbacks import MetricsFile


def make_trial_runs(search: Search, trial: Trial, worker_count: int | None) -> list[Run]:
    """Return the runs of ``trial``, or raise the cause of their invalidity.

    Seeds vary slowest, so that pruning, which needs a run of every task, can start early. ``worker_count``
    is as for :meth:`Search.validate_parameters`.
    """
    validated_runs = search.validate_parameters(trial.parameters, worker_count)
    runs = []
    for seed in search.suite.seeds:
        for validated_run in validated_runs:
            settings = validated_run.settings | {"variant": trial.name, "seed": seed}
            run_directory = RunDirectory.from_settings(search.suite.output_directory, settings)
            run_directory.validate_and_merge_config(settings)
            runs.append(Run(settings, run_directory))
    return runs


def read_curve(run: Run) -> Curve:
    """Return the finite evaluations that ``run`` has logged, at the steps at which they were due."""
    budget, interval = run.settings["steps"], run.settings["evaluation"]["every"] or 1
    curve = {}
    for step, row in MetricsFile(run.run_directory.path / "metrics.csv").read_rows().items():
        if math.isfinite(value := float(row.get("eval/return") or "nan")):
            # An action repeat, which may be searched, delays an evaluation by a few steps.
            curve[budget if step >= budget else step - step % interval] = value
    if run.is_finished():
        curve[budget] = (run.run_directory.read_result() or {})["score"]
    return curve


def mark_runs_as_pruned(search: Search, trial: Trial) -> bool:
    """Give the unfinished runs of ``trial`` the status ``pruned``, and delete their checkpoints.

    Return whether that is complete. It is not while a run is still saving.
    """
    is_complete = True
    for config_path in (search.suite.output_directory / trial.name).glob("*/seed*/config.yaml"):
        run_directory = RunDirectory(config_path.parent)
        try:
            if run_directory.read_result() is None:
                with run_directory.make_lock():
                    _mark_run_as_pruned(run_directory)
        except Timeout:
            is_complete = False
    return is_complete


def _mark_run_as_pruned(run_directory: RunDirectory) -> None:
    run_directory.complete_commit()
    if run_directory.read_result() is None:
        if not run_directory.read_config()["checkpoint"]["keep"]:
            run_directory.checkpoint_path.unlink(missing_ok=True)
        run_directory.write_result({"status": "pruned", "score": None})
