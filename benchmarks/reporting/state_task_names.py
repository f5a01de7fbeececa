"""Gives DMC tasks from states their own names, so that reports and score files never mix them with pixels."""

from collections.abc import Collection

from benchmarks.config.presets import list_methods
from benchmarks.config.settings import Settings
from datamodules.envs.dmc import STATE_FAMILY, DMCTask

DMC_STATES = "dmc_states"
"""The family and the report subject of these tasks."""

STATE_SUFFIX = "-states"


def get_reported_task(settings: Settings) -> str:
    """Return the name in reports of the task of a run with the nested ``settings``."""
    return settings["task"] + STATE_SUFFIX * (settings.get("env", {}).get("pixels") is False)


def get_planned_task(task: str, method: str, started_tasks: Collection[str]) -> str:
    """Return the name in reports of the ``task`` of a run that has not started, and so has no settings.

    Args:
        task: The task, or the reported name of another method's run on it.
        method: The name of the run's method or variant.
        started_tasks: The reported task names of that method's started runs.
    """
    pixel_task = task.removesuffix(STATE_SUFFIX)
    if pixel_task not in DMCTask.list_names():
        return task
    is_state_method = method in list_methods(STATE_FAMILY) and method not in list_methods(DMCTask.family)
    has_states = is_state_method or any(map(is_dmc_state_task, started_tasks))
    return pixel_task + STATE_SUFFIX * (has_states and pixel_task not in started_tasks)


def is_dmc_state_task(task: str) -> bool:
    return task.endswith(STATE_SUFFIX) and task.removesuffix(STATE_SUFFIX) in DMCTask.list_names()
