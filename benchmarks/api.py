"""The commands from Python. Runs train in child processes, so a call changes no global state."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd

from benchmarks.config.python_options import format_arguments
from benchmarks.reporting import results as report_results
from benchmarks.reporting.metric_curves import read_metric_curves
from benchmarks.runs.failures import RunError
from benchmarks.suite_process import run_suite_process
from datamodules.runtime.errors import UserError

__all__ = ["RunError", "UserError", "load_curves", "load_results", "run_suite", "run_training"]

type PathArgument = str | os.PathLike[str]
type PathArguments = PathArgument | Iterable[PathArgument]


def run_training(
    method: PathArgument | None = None,
    task: str | None = None,
    *,
    variant: str | None = None,
    out: PathArgument = "runs",
    verbose: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Train or resume one run, unless it has finished, and return its row of :func:`load_results`.

    Args:
        method: The name of a preset. By default the task's default method.
        task: The task. It is required unless a ``config`` file in ``options`` sets it.
        variant: Replaces ``method`` in the run directory's path and in reports.
        out: The run directory is ``out/METHOD/TASK/seedN``.
        verbose: Whether to print the progress.
        options: Run options, such as ``seed=2`` or ``model={"batch_size": 64}``.

    Raises:
        UserError: If an option is invalid. Nothing has been trained.
        RunError: If the run fails. The message has the cause.
    """
    variants: dict[str, Any] | None = None if variant is None else {variant: {}}
    names = {"methods": method, "tasks": task, "variants": variants}
    options = {key: value for key, value in names.items() if value is not None} | options
    return _run_and_load_results(options | {"out": out}, is_single_run=True, verbose=verbose)


def run_suite(config: PathArguments | None = None, *, verbose: bool = True, **options: Any) -> pd.DataFrame:
    """Train the unfinished runs of a suite, write its report, and return its rows of :func:`load_results`.

    Args:
        config: A suite file, or several, of which later ones override earlier ones.
        verbose: Whether to print the progress and the report's scores.
        options: Suite and run options that override ``config``, such as ``seeds=[1, 2]`` or ``workers=2``.

    Raises:
        UserError: If an option is invalid. Nothing has been trained.
        RunError: If runs have failed, after all others have ended. The message has each cause.
    """
    files = None if config is None else _convert_to_paths(config, "config")
    return _run_and_load_results({"config": files} | options, is_single_run=False, verbose=verbose)


def load_results(paths: PathArguments) -> pd.DataFrame:
    """Return one row for each run below ``paths``, and for each row of a score file in ``paths``.

    The columns are method, variant, task, seed, steps, score, status and path.
    """
    return report_results.load_results(_convert_to_paths(paths, "paths"))


def load_curves(runs: pd.DataFrame | PathArguments) -> pd.DataFrame:
    """Return one row for each logged step of ``runs``: rows of :func:`load_results`, or its paths.

    The columns are method, variant, task, seed, env_steps, and each metric, such as ``eval/return``. A
    metric is NaN at the steps at which it was not logged.
    """
    return read_metric_curves(runs if isinstance(runs, pd.DataFrame) else load_results(runs))


def _run_and_load_results(options: dict[str, Any], is_single_run: bool, verbose: bool) -> pd.DataFrame:
    if options.keys() & {"dry_run", "speed"}:
        raise UserError("dry_run and speed are available only in `roundtrip run`.")
    try:
        return load_results(run_suite_process(format_arguments(options), is_single_run, verbose))
    except UserError as error:
        for env_id in gym.registry:
            if str(error).startswith((f"Unknown task '{env_id}'", f"Cannot make {env_id}:")):
                error.add_note(
                    "A training process does not inherit this process's registrations. If your code "
                    f"registers {env_id}, do so in a module, and name the task 'my_module:{env_id}'."
                )
        raise


def _convert_to_paths(paths: PathArguments, name: str) -> list[Path]:
    items = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | dict) else [paths]
    if not all(isinstance(item, str | os.PathLike) for item in items):
        raise UserError(f"{name} must be a path or a list of paths, not {paths!r:.80}.")
    return [Path(str(item)).expanduser() for item in items]
