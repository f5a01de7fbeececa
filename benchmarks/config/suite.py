"""Expands a suite's layers into the settings of each of its runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple

from benchmarks.config.agents import import_agent_class
from benchmarks.config.command_line import CommandLine
from benchmarks.config.loading import read_entries
from benchmarks.config.presets import (
    apply_presets,
    find_method,
    get_default_method,
    get_method_label,
    get_task_family,
    list_methods,
    load_method_preset,
    validate_method_name,
)
from benchmarks.config.settings import Settings, flatten_settings, merge_settings
from benchmarks.config.suggestions import make_checked_name_error
from benchmarks.config.suite_layer import Selector, SuiteLayer, load_methods, parse_layer
from datamodules.envs.registry import find_task
from datamodules.imitation import ImitationDataModule
from datamodules.runtime.errors import UserError

MAX_CONFIGS = 10_000
"""Combinations of method or variant, grid point and task. Each is validated before any run starts."""
MAX_RUNS = 100_000


@dataclass(frozen=True)
class Suite:
    """Methods (or variants) × grid × tasks × seeds.

    Attributes:
        run_configs: The settings of each method and task, which all ``seeds`` share.
        workers: The number of concurrent runs, or ``auto`` for the launcher to choose it.
        slurm: submitit's parameters, or None to run on this machine.
    """

    run_configs: list[Settings]
    seeds: list[int]
    output_directory: Path
    workers: int | Literal["auto"]
    slurm: Settings | None
    paper_scale: bool


class _Variant(NamedTuple):
    """A method and its overrides. The directory name has ``name``, after the method if ``has_prefix``."""

    method: str
    name: str | None
    overrides: Settings
    has_prefix: bool


def load_suite(command: CommandLine) -> Suite:
    """Validate the ``--config`` files and options of ``command``, and expand them into runs."""
    entries_by_file = [(str(path), read_entries(path)) for path in command.files]
    file_entries = [entry for _, entries in entries_by_file for entry in entries]
    methods = load_methods([*file_entries, *command.options.items()])
    files = [parse_layer(entries, source, methods=methods) for source, entries in entries_by_file]
    command_line = parse_layer(command.options.items(), "the command line", True, methods)
    layers = [*files, command_line]
    options = _merge_options(files, command_line)
    if "tasks" not in options:
        raise UserError(
            "The suite has no tasks. Set them, as in --config configs/quickstart.yaml or --tasks '[pong]'."
        )
    tasks, seeds, grid = options["tasks"], options.get("seeds", [1]), options.get("grid", {})
    if overridden_keys := grid.keys() & flatten_settings(command_line.shared).keys():
        key = min(overridden_keys)
        raise UserError(f"The grid varies {key}. To choose its values, use --grid.{key} '[...]'.")

    grid_size = prod(map(len, grid.values()))
    _validate_size(len(tasks) * grid_size, len(seeds))  # a lower bound, before any environment is created
    _validate_method_names(layers, tasks, set(methods.values()))
    _validate_variant_methods(layers, options)
    variants: list[tuple[Selector, _Variant]] = []
    for task in tasks:
        settings = merge_settings(*_select_options(layers, Selector(task=task)))
        family = get_task_family(task, settings)
        benchmark = getattr(find_task(task)[0], "family", family)  # `only.dmc` also selects state runs
        default_method = get_default_method(family, settings.get("agent"))
        for variant in _list_variants(options, family, default_method, "methods" in command_line.options):
            variants.append((Selector(benchmark, find_method(variant.method, "*"), task), variant))
        _validate_size(len(variants) * grid_size, len(seeds))

    run_configs = []
    for run, variant in variants:
        for suffix, point in _iterate_grid(grid):
            settings = _merge_run_options(layers, run, variant.overrides, point)
            label = _make_label(variant, None if "agent" in grid else settings.get("agent")) + suffix
            names = {
                "method": run.method,
                "task": run.task,
                "variant": None if label == run.method else label,
            }
            run_configs.append(apply_presets(settings | names))
    _validate_unique_names(run_configs)

    slurm = options.get("slurm", False)
    return Suite(
        run_configs,
        seeds,
        output_directory=options.get("out") or Path("runs", "+".join(path.stem for path in command.files)),
        workers=options.get("workers", 1),
        slurm=None if slurm is False else slurm,
        paper_scale=options.get("paper_scale", False),
    )


def _merge_options(files: list[SuiteLayer], command_line: SuiteLayer) -> Settings:
    """Merge suite options. Later ones replace earlier ones, but ``slurm`` and ``--variants`` merge by key."""
    options: Settings = {}
    for layer in (*files, command_line):
        updates = dict(layer.options)
        if updates.get("slurm", False) is not False:
            parameters = {} if updates["slurm"] is True else updates["slurm"]
            updates["slurm"] = merge_settings(options.get("slurm") or {}, parameters)
        if "variants" in updates and layer is command_line:
            declared = options.get("variants", {})
            updates["variants"] = declared | {
                name: merge_settings(declared.get(name, {}), section)
                for name, section in updates["variants"].items()
            }
        options |= updates
    return options


def _validate_method_names(layers: list[SuiteLayer], tasks: list[str], known_methods: set[str]) -> None:
    """Reject a method in ``layers`` that is not in ``known_methods``. Suggest one that runs all ``tasks``."""
    settings_by_task = {task: merge_settings(*_select_options(layers, Selector(task=task))) for task in tasks}
    for layer in layers:
        names = [] if layer.options.get("methods") == ["all"] else layer.options.get("methods", [])
        sections = layer.options.get("variants", {}).values()
        for name in [*names, *(section["method"] for section in sections if "method" in section)]:
            validate_method_name(name, known_methods, settings_by_task)


def _validate_variant_methods(layers: list[SuiteLayer], options: Settings) -> None:
    """Reject a method in ``options`` that no variant runs, unless a later layer has set the variants."""
    last_keys = [keys for layer in layers if (keys := layer.options.keys() & {"methods", "variants"})][-1:]
    methods_precede_variants = last_keys == [{"variants"}]
    variant_methods = {section.get("method") for section in options.get("variants", {}).values()}
    if variant_methods and None not in variant_methods and not methods_precede_variants:
        for method in options.get("methods", []):
            if method not in ("all", *variant_methods):
                raise UserError(f"methods lists {method}, but every variant sets a different method.")


def _list_reward_methods(family: str) -> list[str]:
    """Return the methods of ``family`` that ``all`` selects: those that need no demonstrations."""
    agents = {method: load_method_preset(family, method)["agent"] for method in list_methods(family)}
    return [
        method
        for method, agent in agents.items()
        if not issubclass(import_agent_class(agent).datamodule_class, ImitationDataModule)
    ]


def _list_variants(options: Settings, family: str, default_method: str, filtered: bool) -> list[_Variant]:
    """Pair each selected variant with its own method, or else with each of the suite's methods.

    If ``filtered``, omit the variants whose own method is not among the suite's.
    """
    method_names = options.get("methods", [default_method])
    method_names = _list_reward_methods(family) if method_names == ["all"] else method_names
    declared: dict[str, Settings] = options.get("variants", {})
    selected_names = dict.fromkeys(options.get("variant_names", declared))

    def validate_variant(name: str) -> None:
        for variant in _list_variants(options | {"variant_names": [name]}, family, default_method, filtered):
            find_method(variant.method, family)

    for name in selected_names:
        if name not in declared:
            raise make_checked_name_error("variant", name, declared, validate_variant)

    variants = [] if declared else [_Variant(method, None, {}, True) for method in method_names]
    for name, overrides in declared.items():
        if name not in selected_names:
            continue
        if "method" not in overrides:
            variants += [_Variant(method, name, overrides, len(method_names) > 1) for method in method_names]
        elif not filtered or overrides["method"] in method_names:
            variants.append(_Variant(overrides["method"], name, overrides, False))
    if not variants:
        raise UserError("No method or variant of the suite is left to run.")
    return variants


def _select_options(layers: list[SuiteLayer], run: Selector) -> list[Settings]:
    """Return the run options of ``layers`` that apply to ``run``, in increasing precedence."""
    return [section for layer in layers for section in layer.select_sections(run)]


def _merge_run_options(layers: list[SuiteLayer], run: Selector, *overrides: Settings) -> Settings:
    """Merge the options of ``run``. ``overrides`` precede the last of ``layers``, the command line."""

    def merge_layers(selector: Selector) -> Settings:
        file_options = _select_options(layers[:-1], selector)
        return merge_settings(*file_options, *overrides, *layers[-1].select_sections(selector))

    settings = merge_layers(run)
    if not any(layer.is_smoke for layer in layers):
        return settings
    family = get_task_family(str(run.task), settings | {"method": run.method})
    find_method(run.method, family)
    return merge_layers(run._replace(smoke_family=family))


def _iterate_grid(grid: dict[str, list[Any]]) -> Iterator[tuple[str, Settings]]:
    """Yield each point with its directory suffix, which has a key's last component if that is unique."""
    short_keys = [key.rpartition(".")[2] for key in grid]
    counts = Counter(short_keys)
    labels = [short if counts[short] == 1 else key for key, short in zip(grid, short_keys, strict=True)]
    for values in product(*grid.values()):
        suffix = "".join(f"-{label}={value}" for label, value in zip(labels, values, strict=True))
        yield suffix.replace(" ", ""), dict(zip(grid, values, strict=True))


def _make_label(variant: _Variant, agent: Any) -> str:
    method_label = get_method_label(variant.method, agent)
    if variant.name is not None and variant.has_prefix:
        return f"{method_label}-{variant.name}"
    return method_label if variant.name in (None, variant.method) else str(variant.name)


def _validate_size(config_count: int, seed_count: int) -> None:
    if config_count > MAX_CONFIGS:
        raise UserError(
            f"The suite exceeds the limit of {MAX_CONFIGS:,} combinations of method, variant, grid point and "
            "task. Split it."
        )
    if config_count * seed_count > MAX_RUNS:
        raise UserError(f"The suite exceeds the limit of {MAX_RUNS:,} runs. Split it, or use fewer seeds.")


def _validate_unique_names(run_configs: list[Settings]) -> None:
    """Reject duplicate run names. Reports and some file systems compare them case-insensitively."""
    counts = Counter(
        ((config["variant"] or config["method"]).lower(), config["task"]) for config in run_configs
    )
    for (name, task), count in counts.items():
        if count > 1:
            raise UserError(f"{count} variants or grid points on {task} have the same name, '{name}'.")
