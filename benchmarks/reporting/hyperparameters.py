"""The table of the settings with which each method was run."""

from collections import defaultdict
from collections.abc import Iterator

from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.records import Record, group_records
from benchmarks.reporting.table import Entry, SettingValue, Table

OMITTED_SETTINGS = {"task", "variant", "method", "evaluation.every"}

SettingRow = tuple[str, list[SettingValue | None]]
"""A label and one value per method. The value is None if the method does not have the setting."""


def make_hyperparameter_table(comparison: Comparison) -> Table | None:
    """Return a row per setting and a column per method, or None if no record has a config.

    The rows form three groups: values that differ, settings that only some methods have, and shared values.
    """
    # Finished runs come last and so take precedence: only they record the precision that was used.
    runs = sorted((run for run in comparison.records if run.settings), key=lambda run: run.score is not None)
    runs_by_method = group_records(runs, lambda run: run.method)
    if not (methods := [method for method in comparison.methods if method in runs_by_method]):
        return None
    runs_by_task = [{run.task: run for run in runs_by_method[method]} for method in methods]

    groups: list[list[list[Entry]]] = [[], [], []]
    keys = {key for run in runs for key in run.settings}
    # A group that another method fills in, such as model.encoder, has no row for being null.
    empty_groups = {
        key
        for key in keys
        if any(other_key.startswith(f"{key}.") for other_key in keys)
        and all(run.settings.get(key) is None for run in runs)
    }
    for key in sorted(keys - OMITTED_SETTINGS - empty_groups):
        for label, values in _make_setting_rows(comparison, key, runs_by_task):
            has_different_values = len({str(value) for value in values if value is not None}) > 1
            groups[0 if has_different_values else 1 if None in values else 2].append([label, *values])
    rows = [row for group in groups for row in group]
    boundaries = {len(groups[0]), len(groups[0]) + len(groups[1])} - {0, len(rows)}

    caption = f"{comparison.title}: hyperparameters."
    if len(methods) > 1:
        caption += " Values that differ between methods come first, and shared values last."
    caption += " A dash marks a setting that does not apply to a method." * any(None in row for row in rows)
    header = ["Setting", *map(comparison.get_label, methods)]
    return Table(
        f"{comparison.name}-hyperparameters", caption, header, rows, sorted(boundaries), is_collapsed=True
    )


def _make_setting_rows(
    comparison: Comparison, key: str, runs_by_task: list[dict[str, Record]]
) -> Iterator[SettingRow]:
    """Yield one row for ``key`` or, if it varies by task, one for each group of tasks with equal values."""
    columns = [
        {task: SettingValue(run.settings[key]) for task, run in runs.items() if key in run.settings}
        for runs in runs_by_task
    ]
    if all(len(set(map(str, column.values()))) <= 1 for column in columns):
        yield key, [next(iter(column.values()), None) for column in columns]
        return
    task_groups = defaultdict(list)
    for task in comparison.tasks:
        if any(task in column for column in columns):
            task_groups[tuple(str(column.get(task)) for column in columns)].append(task)
    for index, tasks in enumerate(sorted(task_groups.values(), key=len), 1):
        is_remainder = index == len(task_groups) and len(tasks) > 1
        scope = "other tasks" if is_remainder else ", ".join(map(comparison.get_label, tasks))
        yield f"{key} ({scope})", [column.get(tasks[0]) for column in columns]
