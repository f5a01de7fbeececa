"""Cleanup after training processes that were killed while they committed their results."""

from collections.abc import Iterable
from contextlib import suppress

from filelock import Timeout

from benchmarks.runs.directory import RunDirectory


def complete_interrupted_commits(run_directories: Iterable[RunDirectory]) -> None:
    """Complete the commit in each of the finished ``run_directories`` that no process has locked."""
    for run_directory in run_directories:
        if run_directory.staging_directory.exists():
            with suppress(Timeout), run_directory.make_lock():
                run_directory.complete_commit()
