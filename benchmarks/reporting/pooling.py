"""Decides which records are seeds of one method, and renames or rejects the others."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from torch import nn

from benchmarks.config.presets import apply_presets, list_benchmark_tasks, list_methods
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.reporting.records import BFLOAT16, Record, group_records
from datamodules.runtime.errors import UserError

if TYPE_CHECKING:
    from benchmarks.config.lightning_cli import ValidatedRun

IGNORED_SETTINGS = {"task", "variant", "evaluation.every"}
PER_TASK_SETTINGS = {"data.demonstrations", "data.demonstrations_sha256"}
"""Each task has its own value, so these split a method only if they differ within a task."""
BATCH_NORM_CLASSES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
WORLD_SIZE = "trainer.devices"
LATENT_DYNAMICS = ("representation.forward_model", "representation.backward_model")
"""Every pixel agent has these modules, but calls them only if its ``horizon`` is positive."""


def disambiguate_names(records: list[Record]) -> list[Record]:
    """Append to a method's name the settings in which its runs differ, or the names of its score files."""
    renamed = []
    for method, group in group_records(records, lambda record: record.method).items():
        runs = [record for record in group if record.settings]
        labels_by_setting = list(_label_differences(runs))
        for index, run in enumerate(runs):
            suffix = ", ".join(labels[index] for labels in labels_by_setting)
            renamed.append(replace(run, method=f"{method} ({suffix})") if suffix else run)
        rows = [record for record in group if record.line_number]
        if len(rows) < len(group):
            file_names = ", ".join(dict.fromkeys(row.source.name for row in rows))
            rows = [replace(row, method=f"{method} ({file_names})") for row in rows]
        renamed += rows + [record for record in group if not (record.settings or record.line_number)]
    return renamed


def deduplicate_seeds(records: list[Record]) -> list[Record]:
    """Keep one copy of each seed. Raise ``UserError`` if scores conflict or one file repeats a seed."""
    unique: dict[tuple[str, str, str], Record] = {}
    for record in records:
        key = record.method, record.task, record.seed
        if (previous := unique.setdefault(key, record)) is record:
            continue
        has_conflict = len({previous.score, record.score} - {None}) > 1
        if has_conflict or (record.line_number and record.source == previous.source):
            raise UserError(
                f"{record.method} on {record.task} has seed {record.seed} twice: {previous.location} scores "
                f"{previous.score}, and {record.location} scores {record.score}. Remove one from the report."
            )
        if previous.score is None and record.score is not None:
            unique[key] = record
    return list(unique.values())


def _label_differences(runs: list[Record]) -> Iterator[list[str]]:
    """Yield one ``key=value`` label per run, for each setting that splits ``runs`` into several methods."""
    for key in sorted({key for run in runs for key in run.settings} - IGNORED_SETTINGS):
        values = [run.settings.get(key) for run in runs]
        if all(value == values[0] for value in values):
            continue
        if key in PER_TASK_SETTINGS:
            task_values = {(run.task, value) for run, value in zip(runs, values, strict=True)}
            if len(task_values) == len({run.task for run in runs}):
                continue
        if key == BFLOAT16 and len({run.settings.get(key) for run in runs if run.source_hash}) < 2:
            continue  # only a finished run records the precision that it used
        if key == WORLD_SIZE and not any(_may_use_batch_norm(run.settings) for run in runs):
            continue
        # Presets vary some settings by task, such as DMC's action repeat. Those values are one configuration.
        presets = _get_task_specific_presets(runs, key)
        labels = [
            f"{key}={'preset' if index in presets and presets[index] == value else value}"
            for index, value in enumerate(values)
        ]
        if len(set(labels)) > 1:
            yield labels


def _get_task_specific_presets(runs: list[Record], key: str) -> dict[int, Any]:
    """Return the preset value of ``key`` by run index, for methods whose presets vary it between tasks."""
    presets: dict[int, Any] = {}
    for method in {run.settings["method"] for run in runs}:
        indexed_runs = {index: run for index, run in enumerate(runs) if run.settings["method"] == method}
        families = {run.task: run.family for run in indexed_runs.values()}
        if len(families) == 1 or not all(families.values()):
            continue
        if any(run.preset for run in indexed_runs.values()):
            values = _get_custom_preset_values(list(indexed_runs.values()), key)
        elif all(method in list_methods(family) for family in families.values()):
            values = _get_preset_values(method, list(families), key)
        else:
            continue
        if len(set(map(repr, values.values()))) > 1:
            presets |= {index: values[run.task] for index, run in indexed_runs.items()}
    return presets


def _get_preset_values(method: str, tasks: list[str], key: str) -> dict[str, Any]:
    """Return the value of ``key`` on each task: the preset's, or else the constructor's default."""
    values = {task: _load_preset(method, task)[key] for task in tasks if key in _load_preset(method, task)}
    default_tasks = [task for task in tasks if task not in values]
    for task in default_tasks:
        # Only an environment's defaults depend on the task, and building a preset is slow.
        source_task = task if key.startswith("env.") else default_tasks[0]
        values[task] = flatten_settings(_build_preset(method, source_task).settings).get(key)
    return values


def _get_custom_preset_values(runs: list[Record], key: str) -> dict[str, Any]:
    """Return the value of ``key`` on each task, from the stored copy of the preset that fits most ``runs``.

    The copies differ if the file was edited between runs. The user's class is not imported, so the value of
    the first run on a task for which the preset does not set ``key`` stands for the constructor's default.
    """
    candidates = []
    for preset in dict.fromkeys(json.dumps(run.preset) for run in runs if run.preset):
        settings = {run.task: _load_custom_preset(preset, run.settings["task"]) for run in runs}
        default = next((run.settings.get(key) for run in runs if key not in settings[run.task]), None)
        candidates.append({task: task_settings.get(key, default) for task, task_settings in settings.items()})
    return max(candidates, key=lambda values: sum(values[run.task] == run.settings.get(key) for run in runs))


def _may_use_batch_norm(settings: Settings) -> bool:
    """Return False only if the run's classes are those of a shipped preset that runs no BatchNorm layer."""
    method = settings["method"]
    for family, tasks in list_benchmark_tasks().items():
        if method in list_methods(family) and _load_preset(method, tasks[0])["agent"] == settings.get(
            "agent"
        ):
            preset = _build_preset(method, tasks[0])
            has_custom_classes = not _get_class_paths(settings) <= _get_class_paths(
                flatten_settings(preset.settings)
            )
            unused_prefixes = () if getattr(preset.agent, "horizon", 0) else LATENT_DYNAMICS
            return has_custom_classes or any(
                isinstance(layer, BATCH_NORM_CLASSES) and not name.startswith(unused_prefixes)
                for name, layer in preset.agent.named_modules()
            )
    return True


def _get_class_paths(settings: Settings) -> set[str]:
    return {str(value) for key, value in settings.items() if key.endswith(".class_path")}


@cache
def _load_preset(method: str, task: str) -> Settings:
    return flatten_settings(apply_presets({"method": method, "task": task}))


@cache
def _load_custom_preset(preset_json: str, task: str) -> Settings:
    """Return the settings of a stored preset on ``task``, or none if the preset does not apply to it."""
    try:
        return flatten_settings(apply_presets({"preset": json.loads(preset_json), "task": task}))
    except UserError:
        return {}


@cache
def _build_preset(method: str, task: str) -> "ValidatedRun":
    """Instantiate a shipped preset on the meta device. No class that a stored run names is imported."""
    from benchmarks.config.lightning_cli import (
        validate_configs,  # slow to import, and most reports do not need it
    )

    return validate_configs([apply_presets({"method": method, "task": task})], workers=None)[0]
