"""Checks each run against the protocol of its own method, and describes how those protocols differ."""

import json
from collections import defaultdict
from functools import cache
from typing import Any

from benchmarks.config.custom_methods import restore_custom_method
from benchmarks.config.protocols import BenchmarkProtocol, get_benchmark_protocol
from benchmarks.reporting.records import Record, group_records
from datamodules.runtime.errors import UserError


def find_protocol_deviations(runs: list[Record]) -> dict[str, list[str]]:
    """Return, by method, the keys of the settings in which one of ``runs`` violates its own protocol."""
    deviations = defaultdict(set)
    for run in runs:
        for key, allowed_values in _get_run_protocol(run).items():
            if run.settings.get(key) not in allowed_values:
                deviations[run.method].add(key)
    return {method: sorted(keys) for method, keys in deviations.items()}


def describe_protocol_differences(runs: list[Record]) -> dict[str, str]:
    """Return, by method of ``runs``, the values that its protocol allows and its family's does not."""
    descriptions = {}
    for method, method_runs in group_records(runs, lambda run: run.method).items():
        runs_by_task = {run.task: run for run in method_runs}
        tasks_by_entry = defaultdict(list)
        for task, run in runs_by_task.items():
            family_protocol = get_benchmark_protocol(str(run.family), task)
            for key, values in _get_run_protocol(run).items():
                if any(value not in family_protocol.get(key, values) for value in values):
                    tasks_by_entry[f"{key}={_format_values(values)}"].append(task)
        if tasks_by_entry:
            descriptions[method] = ", ".join(
                entry if len(tasks) == len(runs_by_task) else f"{entry} ({', '.join(tasks)})"
                for entry, tasks in sorted(tasks_by_entry.items())
            )
    return descriptions


def _get_run_protocol(run: Record) -> BenchmarkProtocol:
    return _load_protocol(str(run.family), run.task, str(run.settings["method"]), json.dumps(run.preset))


@cache
def _load_protocol(family: str, task: str, method: str, preset_json: str) -> BenchmarkProtocol:
    """Return the protocol of ``method``, or of the run's copy of a user's preset if it has one."""
    layers = json.loads(preset_json)
    try:
        return get_benchmark_protocol(family, task, restore_custom_method(layers) if layers else method)
    except UserError:  # a malformed copy declares no protocol
        return get_benchmark_protocol(family, task)


def _format_values(values: list[Any]) -> str:
    return " or ".join(value if isinstance(value, str) else json.dumps(value) for value in values)
