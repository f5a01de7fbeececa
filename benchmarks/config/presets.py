"""Presets: the default settings and smoke sizes of each family, method and task."""

import re
from collections.abc import Collection
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.config.agents import list_model_options
from benchmarks.config.custom_methods import (
    PRESET_KEYS,
    CustomMethod,
    is_preset_path,
    load_custom_method,
    normalize_method_name,
    restore_custom_method,
    select_model_options,
    select_task_sections,
)
from benchmarks.config.settings import Settings, iterate_leaves, merge_settings, pop_smoke_option
from benchmarks.config.suggestions import make_checked_name_error
from benchmarks.config.yaml_io import load_yaml
from datamodules.envs.registry import find_task
from datamodules.runtime.errors import UserError, make_unknown_name_error

# Located by path, because importing `configs` could resolve to a user's package.
CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def apply_presets(settings: Settings) -> Settings:
    """Merge the presets of the family, the method and the task, and then ``settings``, in that order.

    A user's preset files precede ``settings``, and the result holds a copy of them under ``preset``.
    """
    if "task" not in settings:
        raise UserError("The option task is required, as in --task cartpole-swingup.")
    settings = _load_selected_method(settings)
    task = find_task(str(settings["task"]))[1]
    if "method" in settings:
        validate_method_name(settings["method"], list_methods(), {task: settings})
    family = get_task_family(task, settings)
    default_method = get_default_method(family, settings.get("agent"))
    method = find_method(settings.get("method", default_method), family)
    family_preset, method_preset = _load_base_presets(family, method)
    return merge_settings(
        family_preset["defaults"],
        get_task_defaults(task, family),
        {key: value for key, value in method_preset.items() if key not in PRESET_KEYS},
        (family_preset["tasks"] | family_preset.get("other_tasks", {})).get(task) or {},
        *(_select_env_options(section, task) for section in select_task_sections(method_preset, task)),
        *_get_custom_sections(method, task),
        settings,
        {"method": str(method), "task": task, "variant": _resolve_variant(settings, method)},
        {"preset": method.layers} if isinstance(method, CustomMethod) else {},
    )


def get_smoke_sizes(family: str, method: str) -> Settings:
    """Return the ``smoke`` section of the preset of ``family``, overridden by that of ``method``."""
    presets = (
        *_load_base_presets(family, method),
        *(method.layers if isinstance(method, CustomMethod) else ()),
    )
    return merge_settings(*(preset.get("smoke", {}) for preset in presets))


def apply_smoke_sizes(settings: Settings) -> Settings:
    """Return one run's ``settings``, overridden by the smoke sizes of its family and method."""
    return merge_settings(settings, _get_run_smoke_sizes(settings))


def merge_run_layers(*layers: Settings) -> Settings:
    """Merge the ``layers`` of one run. The smoke sizes precede each layer that sets ``smoke: true``."""
    copies = [dict(layer) for layer in layers]
    smoke_flags = [pop_smoke_option(layer) for layer in copies]
    if any(smoke_flags):
        sizes = _get_run_smoke_sizes(apply_presets(merge_settings(*copies)))
        copies = [
            merge_settings(sizes, layer) if is_smoke else layer
            for layer, is_smoke in zip(copies, smoke_flags, strict=True)
        ]
    return merge_settings(*copies)


def get_task_family(task: str, settings: Settings) -> str:
    """Return the family of ``task``. A Gymnasium task is created from ``settings`` to inspect its spaces."""
    settings = _load_selected_method(settings)
    env = merge_settings(*_get_custom_sections(settings.get("method"), task), settings).get("env")
    env = env if isinstance(env, dict) else {}
    if not isinstance(env.get("options"), dict | None):
        raise UserError(f"env.options must be a mapping of keyword arguments, not {env['options']!r:.80}.")
    if not re.fullmatch(r"(\w[\w.-]*:)?[^:]+", task):
        raise UserError(f"The task '{task}' must be a name, or a module and an id, as in package:Env-v0.")
    families, method = find_task(task)[0].list_families(task, env), settings.get("method")
    if isinstance(method, CustomMethod):
        if method.get_value("family") in families:
            return method.get_value("family")
        method = method.base_method
    name = normalize_method_name(str(method))
    return next((family for family in families if name in list_methods(family)), families[0])


def get_task_defaults(task: str, family: str) -> Settings:
    """Return the ``env`` options whose defaults depend on ``task`` and its ``family``."""
    options = find_task(task)[0].get_default_options(task, family)
    return {f"env.{key}": value for key, value in options.items()}


def get_default_method(family: str, agent: Any = None) -> str:
    """Return the method whose preset sets only ``agent``, or else the default method of ``family``."""
    for method in list_methods(family) if agent else []:
        preset = load_method_preset(family, method)
        if preset.keys() <= {"agent", "smoke"} and preset["agent"] == agent:
            return method
    return load_family_preset(family)["defaults"]["method"]


def get_method_label(method: str, agent: Any) -> str:
    """Return the name of the runs of ``method``'s preset with the class ``agent``, without importing it.

    It is ``method`` for the preset's own class. Otherwise it is the import path, followed by ``method``
    unless that is the default of all its families.
    """
    base_method = method.base_method if isinstance(method, CustomMethod) else method
    families = [family for family in list_benchmark_tasks() if base_method in list_methods(family)]
    own_agents = [load_method_preset(family, str(base_method))["agent"] for family in families]
    if isinstance(method, CustomMethod) and method.get_value("agent"):
        own_agents = [method.get_value("agent")]
    if agent is None or agent in own_agents:
        return str(method)
    import_path = str(agent).replace(":", ".")
    return import_path if set(map(get_default_method, families)) == {method} else f"{import_path}-{method}"


def find_method(spelling: Any, family: str) -> str:
    """Return the canonical name of the method ``spelling``, which must have a preset in ``family``.

    For the path of a preset file, it is a :class:`CustomMethod`.
    """
    if is_preset_path(spelling) and not isinstance(spelling, CustomMethod):
        spelling = load_custom_method(spelling, list_methods(), list_benchmark_tasks())
    if isinstance(spelling, CustomMethod):
        if family != "*":
            _validate_custom_family(spelling, family)
        return spelling
    name = normalize_method_name(str(spelling))
    if name in list_methods(family):
        return name
    if name in list_methods():
        raise UserError(
            f"{name} does not run on {family} tasks, which have {load_family_preset(family)['spaces']}. "
            f"Supported methods: {', '.join(list_methods(family))}."
        )
    raise make_unknown_name_error("method", str(spelling), list_methods(family))


def validate_method_name(spelling: Any, methods: Collection[str], settings_by_task: Settings) -> None:
    """Reject a ``spelling`` that is not in ``methods``, and suggest a method that runs on every task."""
    if isinstance(spelling, CustomMethod) or normalize_method_name(str(spelling)) in methods:
        return
    if any(path.stem == spelling for path in Path().glob("*.yaml")):
        raise UserError(f"Unknown method '{spelling}'. Select a preset file by its path: {spelling}.yaml.")

    def validate_candidate(method: str) -> None:
        for task, settings in settings_by_task.items():
            find_method(method, get_task_family(task, settings | {"method": method}))

    raise make_checked_name_error("method", str(spelling), methods, validate_candidate)


@cache
def list_methods(family: str = "*") -> list[str]:
    """Return the methods that have a preset in ``family``, which is a glob pattern."""
    return sorted({path.stem for path in CONFIG_DIRECTORY.glob(f"methods/{family}/*.yaml")})


@cache
def list_benchmark_tasks() -> dict[str, list[str]]:
    """Return the papers' tasks by family."""
    return {
        path.stem: list(load_family_preset(path.stem)["tasks"])
        for path in sorted(CONFIG_DIRECTORY.glob("families/*.yaml"))
    }


def list_preset_agents() -> set[str]:
    """Return the import paths of the agent classes that the packaged presets name."""
    return {
        load_method_preset(family, method)["agent"]
        for family in list_benchmark_tasks()
        for method in list_methods(family)
    }


def is_other_method_name(variant: Any, method: str) -> bool:
    """Return whether ``variant`` is the name of a method other than ``method``."""
    name = normalize_method_name(str(variant))
    return name != method and name in list_methods()


def load_method_preset(family: str, method: str) -> Settings:
    """Return the packaged preset of ``method`` in ``family``, merged over the preset that it extends."""
    preset = _load_packaged_file(f"methods/{family}/{method}.yaml")
    if "extends" not in preset:
        return preset
    return merge_settings(load_method_preset(family, preset["extends"]), preset)


def load_family_preset(family: str) -> Settings:
    """Return the packaged preset of ``family``."""
    return _load_packaged_file(f"families/{family}.yaml")


def _resolve_variant(settings: Settings, method: str) -> str | None:
    """Return the name that replaces ``method`` in the run's directory and in reports, if there is one."""
    variant = settings.get("variant")
    if isinstance(variant, list | dict) or variant == "":
        raise UserError(f"variant must be a name, not {variant!r:.80}.")
    if is_other_method_name(variant, method):
        raise UserError(f"The variant '{variant}' runs {method}, but has another method's name. Rename it.")
    if variant is None or normalize_method_name(str(variant)) == normalize_method_name(method):
        label = get_method_label(method, settings.get("agent"))
        if label != method:
            return label
    return None if variant is None else str(variant)


def _load_selected_method(settings: Settings) -> Settings:
    """Return ``settings`` without ``preset``, and with a user's method as a :class:`CustomMethod`."""
    settings = dict(settings)
    if "preset" in settings:
        stored_method = restore_custom_method(settings.pop("preset"))
        if settings.get("method", stored_method) == stored_method:
            settings["method"] = stored_method
    if is_preset_path(settings.get("method")):
        settings["method"] = find_method(settings["method"], "*")
    return settings


def _select_env_options(section: Settings, task: str) -> Settings:
    """Return ``section`` without the ``env`` options that the class of ``task`` lacks."""
    option_names = {field.name for field in fields(find_task(task)[0])}
    return {
        key: value
        for key, value in iterate_leaves(section)
        if not key.startswith("env.") or key.split(".")[1] in option_names
    }


def _get_custom_sections(method: Any, task: str) -> list[Settings]:
    return list(method.select_sections(task)) if isinstance(method, CustomMethod) else []


def _get_run_smoke_sizes(settings: Settings) -> Settings:
    settings = _load_selected_method(settings)
    return get_smoke_sizes(get_task_family(settings["task"], settings), settings["method"])


def _validate_custom_family(method: CustomMethod, family: str) -> None:
    """Raise ``UserError`` unless ``method`` and the method that it extends support ``family``."""
    if method.get_value("family") not in (None, family):
        raise UserError(
            f"{method} does not run on {family} tasks: its preset sets family: {method.get_value('family')}."
        )
    if method.base_method is not None:
        try:
            find_method(method.base_method, family)
        except UserError as error:
            raise UserError(f"{method} extends {method.base_method}. {error}") from None


def _load_base_presets(family: str, method: str) -> tuple[Settings, Settings]:
    """Return the packaged presets of ``family``, and of ``method`` or the method that it extends.

    Of the family's ``model`` options, only those that the preset's agent has remain: none without a base.
    """
    family_preset = load_family_preset(family)
    base_method = method.base_method if isinstance(method, CustomMethod) else method
    if base_method is None:
        return select_model_options(family_preset, ()), {}
    method_preset = load_method_preset(family, base_method)
    return select_model_options(family_preset, list_model_options(method_preset["agent"])), method_preset


@cache
def _load_packaged_file(relative_path: str) -> Settings:
    return load_yaml(CONFIG_DIRECTORY / relative_path)
