"""Selects the cases of ``benchmarks.speed``: one for each workload of each run."""

from typing import NamedTuple

from benchmarks.config.command_line import CommandLine
from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.settings import Settings
from benchmarks.config.suite import load_suite
from benchmarks.profiling.estimates import get_timing_key

DEFAULT_TASKS = ["cheetah-run", "pong", "boxing", "hopper"]  # Pong has 6 actions, and Boxing 18

CPU_SKIPPED_METHODS = ("bbf", "bbf_cycle", "bbf_rr8", "dreamer", "mlr", "mlr_cycle", "planet", "simple")
"""Each takes minutes to time on a CPU, where it is therefore not selected by default."""


class Case(NamedTuple):
    """A run's resolved settings, one of its workloads, and the key under which the timing is stored."""

    settings: Settings
    workload_name: str
    timing_key: Settings


def select_cases(command: CommandLine, other_options: list[str]) -> dict[str, Case]:
    """Return the cases of ``command`` by name, and print the default methods that a CPU skips.

    ``other_options`` are the command's own options, which are suggested for a mistyped key.
    """
    has_default_methods = not (command.files or command.options.keys() & {"method", "methods"})
    if not command.files:
        command.options.setdefault("tasks", command.options.pop("task", DEFAULT_TASKS))
        command.options.setdefault("methods", command.options.pop("method", "all"))
    run_configs = load_suite(command).run_configs
    cases, skipped_methods = {}, set()
    for config, run in zip(run_configs, validate_configs(run_configs, other_options), strict=True):
        is_on_cpu = Hardware.from_settings(run.settings).device_type == "cpu"
        if has_default_methods and is_on_cpu and config["method"] in CPU_SKIPPED_METHODS:
            skipped_methods.add(config["method"])
            continue
        for workload_name in run.agent.get_workloads():
            name = f"{config['variant'] or config['method']}/{config['task']}:{workload_name}"
            cases[name.removesuffix(":")] = Case(
                run.settings, workload_name, get_timing_key(config, workload_name)
            )
    if skipped_methods:
        print(f"A CPU skips {', '.join(sorted(skipped_methods))}, unless --methods selects them.")
    return cases
