"""Estimates of the memory, the disk space and, from ``benchmarks.speed``'s timings, the duration of runs."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.config.presets import apply_presets, get_task_family
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.profiling.activations import ActivationEstimate, estimate_activations
from datamodules.envs.registry import find_benchmark_task
from datamodules.runtime.errors import UserError
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget

TYPICAL_EPISODE_LENGTH = 1000
"""The assumed agent steps of an evaluation episode, unless the time limit is shorter."""

TIMING_JSON_KEYS = ("kind", "task", "actions", "seconds", "units", "step_seconds")
"""The stored key of each field of :class:`Timing`."""


class Timing(NamedTuple):
    """The fields of one case of ``benchmarks.speed`` that an estimate uses."""

    timing_key: Settings
    task: str
    action_count: int
    operation_seconds: float
    units_per_operation: int
    step_seconds: float


class ResourceEstimate(NamedTuple):
    """One run's resource use.

    Attributes:
        replay_bytes: The size of the replay buffers, of which each rank has one.
        training_bytes: The size of each rank's weights, gradients and optimizer state, plus the peak size
            of the activations of one whole minibatch.
        is_lower_bound: Whether ``training_bytes`` omits some activations.
        disk_bytes: The size of two checkpoints, since the old one is kept while the new one is written.
        hours: The duration, or None if a workload has no timing.
    """

    replay_bytes: int
    training_bytes: int
    is_lower_bound: bool
    disk_bytes: int
    hours: float | None


def get_timing_key(run_config: Settings, workload_name: str) -> Settings:
    """Return the key under which a workload of ``run_config`` matches a stored timing.

    Workloads with equal keys take about equally long on all tasks of a family with the same action count.
    """
    method = {key: run_config[key] for key in ("method", "preset") if key in run_config}
    task = run_config["task"]
    is_benchmark_task = find_benchmark_task(task)
    defaults = flatten_settings(apply_presets(method | {"task": task})) if is_benchmark_task else {}
    overrides = {
        key: value
        for key, value in flatten_settings(run_config).items()
        if key.startswith(("agent", "model.", "env.", "trainer.")) and value != defaults.get(key)
    }
    tasks = get_task_family(task, run_config) if is_benchmark_task else task
    case_suffix = "" if workload_name == UPDATE_WORKLOAD else f":{workload_name}"
    return method | {"tasks": tasks, "part": case_suffix} | overrides


def read_timings(path: Path) -> list[Timing]:
    try:
        cases = json.loads(path.read_bytes()).values()
        return [Timing(*(case[key] for key in TIMING_JSON_KEYS)) for case in cases]
    except (ValueError, AttributeError, KeyError, TypeError):
        raise UserError(f"{path} was not written by benchmarks.speed --out.") from None


def estimate_resources(run_config: Settings, run: ValidatedRun, timings: list[Timing]) -> ResourceEstimate:
    """Estimate the resources of ``run``. ``run_config`` is its config before defaults were filled in."""
    # Adam stores two moments for each trained parameter.
    weight_bytes = sum(
        parameter.nbytes * (3 if parameter.requires_grad else 1) for parameter in run.agent.parameters()
    )
    # The gradients of the previous update remain allocated during a forward pass.
    gradient_bytes = sum(parameter.nbytes for parameter in run.agent.parameters() if parameter.requires_grad)
    # The activations of state methods are small, and their refits and rollouts read values on the host.
    activations = ActivationEstimate(peak_bytes=0, is_complete=False)
    if run.agent.spec.pixels:
        activations = estimate_activations(run.agent, run.settings["data"]["warmup"])
    device_count = Hardware.from_settings(run.settings).devices
    dtype_factor = 2 if run.settings["trainer"]["precision"] == "64-true" else 1
    return ResourceEstimate(
        replay_bytes=run.replay_bytes * device_count,
        training_bytes=dtype_factor
        * ((weight_bytes + gradient_bytes) * device_count + activations.peak_bytes),
        is_lower_bound=not activations.is_complete,
        disk_bytes=2 * (run.replay_bytes + weight_bytes),
        hours=_estimate_hours(run_config, run, timings),
    )


def format_estimates(
    runs: dict[str, tuple[int, ResourceEstimate]], concurrent_run_count: int, has_timings: bool
) -> str:
    """Format one line for each of ``runs``, which maps a name to its steps and estimate, and the totals."""
    name_width, lines = max(map(len, runs)), []
    for name, (steps, estimate) in runs.items():
        hours = "  not timed" if estimate.hours is None else f"{estimate.hours:9,.2f} h"
        sizes = _format_total_sizes([estimate], 1)
        lines.append(f"{name:{name_width}} {steps:9,} steps  {sizes}{hours if has_timings else ''}")
    estimates = [estimate for _, estimate in runs.values()]
    run_count = min(concurrent_run_count, len(estimates))
    lines.append(f"With {run_count} at once, at most:  {_format_total_sizes(estimates, run_count)}")

    durations = [estimate.hours for estimate in estimates if estimate.hours is not None]
    if durations:
        lines.append(f"In sequence, {len(durations)} run(s) take about {sum(durations):,.1f} hours.")
    if len(durations) < len(estimates):
        lines.append(
            f"To estimate {'the other durations' if durations else 'durations'}, pass these options to "
            "benchmarks.speed with --out speed.json, and add --speed speed.json here."
        )
    return "\n".join(lines)


def _format_total_sizes(estimates: list[ResourceEstimate], run_count: int) -> str:
    """Format, for each resource, the sum of the ``run_count`` largest of ``estimates``."""
    sizes = [(estimate.replay_bytes, estimate.training_bytes, estimate.disk_bytes) for estimate in estimates]
    replay, training, disk = np.sort(sizes, axis=0)[-run_count:].sum(0) / 1e9
    marker = "+" if any(estimate.is_lower_bound for estimate in estimates) else " "
    return f"replay {replay:5.2f} GB  training {training:5.2f}{marker}GB  disk {disk:5.2f} GB"


def _estimate_hours(run_config: Settings, run: ValidatedRun, timings: list[Timing]) -> float | None:
    """Sum the workloads' durations. A task without a timing is interpolated by its action count."""
    if not timings:
        return None
    budget, total_seconds = _get_step_budget(run), 0.0
    for workload_name, workload in run.agent.get_workloads().items():
        timing_key = get_timing_key(run_config, workload_name)
        matches = [timing for timing in timings if timing.timing_key == timing_key]
        matches = [timing for timing in matches if timing.task == run_config["task"]] or matches
        if not matches:
            return None
        matches.sort(key=lambda timing: timing.action_count)
        seconds_per_unit = np.interp(
            run.agent.spec.actions,
            [timing.action_count for timing in matches],
            [timing.operation_seconds / timing.units_per_operation for timing in matches],
        )
        total_seconds += float(seconds_per_unit) * workload.count_units(budget)
    return (total_seconds + matches[0].step_seconds * sum(budget)) / 3600


def _get_step_budget(run: ValidatedRun) -> StepBudget:
    spec, steps, evaluation = run.agent.spec, run.settings["steps"], run.settings["evaluation"]
    warmup_steps = min(steps, run.settings["data"]["warmup"])
    evaluation_count = 1 + (-(-steps // evaluation["every"]) if evaluation["every"] else 0)
    episode_length = min(spec.time_limit or TYPICAL_EPISODE_LENGTH, TYPICAL_EPISODE_LENGTH)
    return StepBudget(
        warmup=warmup_steps // spec.env_steps_per_action,
        learning=(steps - warmup_steps) // spec.env_steps_per_action,
        evaluation=evaluation_count * evaluation["episodes"] * episode_length,
    )
