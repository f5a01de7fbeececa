"""Protocols: the settings with which a method's score is comparable with published ones."""

from dataclasses import fields
from typing import Any

from benchmarks.config.custom_methods import CustomMethod, select_task_sections
from benchmarks.config.presets import (
    get_task_defaults,
    list_methods,
    load_family_preset,
    load_method_preset,
)
from benchmarks.config.settings import Settings, flatten_settings, merge_settings
from datamodules.envs.registry import find_task

BenchmarkProtocol = dict[str, list[Any]]
"""The allowed values of each setting, by dotted key."""


def get_benchmark_protocol(family: str, task: str, method: str | None = None) -> BenchmarkProtocol:
    """Return the protocol of ``method`` on ``task``, or that of ``family`` if the method has no preset.

    A packaged preset's protocol is its ``protocol`` section, overridden by the ``env`` options under its
    ``tasks``. A user's preset changes the protocol only through its ``protocol`` section. An ``env`` option
    that no protocol names must have its default.
    """
    family_preset = load_family_preset(family)
    options = [field for field in fields(find_task(task)[0]) if field.name != "name"]
    protocol = {f"env.{option.name}": [option.default] for option in options}
    protocol |= family_preset.get("protocol", {}) | _make_env_protocol(
        get_task_defaults(task, family), *select_task_sections(family_preset, task)
    )
    base_method = method.base_method if isinstance(method, CustomMethod) else method
    if base_method in list_methods(family):
        preset = load_method_preset(family, str(base_method))
        protocol |= flatten_settings(preset.get("protocol", {}))
        protocol |= _make_env_protocol(*select_task_sections(preset, task))
    for layer in method.layers if isinstance(method, CustomMethod) else ():
        protocol |= flatten_settings(layer.get("protocol", {}))
    return protocol


def _make_env_protocol(*sections: Settings) -> BenchmarkProtocol:
    """Return the protocol that allows only the values of the ``env`` options in the merged ``sections``."""
    settings = flatten_settings(merge_settings(*sections))
    return {key: [value] for key, value in settings.items() if key.startswith("env.")}
