"""Operations on settings, which are nested dicts whose keys may be dotted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.config.trainer_merging import merge_trainer_settings
from datamodules.runtime.errors import UserError

Settings = dict[str, Any]
Entry = tuple[str, Any]

AXES = {"method": "methods", "task": "tasks", "seed": "seeds", "variant": "variants"}
SUITE_OPTIONS = (*AXES.values(), "grid", "only", "out", "workers", "slurm", "paper_scale", "smoke")


def expand_keys(entries: Iterable[Entry], source: str) -> Settings:
    """Nest the dotted keys of ``entries``. Raise ``UserError``, naming ``source``, for a duplicate key."""
    expanded: Settings = {}
    for entry in entries:
        for key, value in iterate_leaves(dict([entry])):
            *parent_names, name = key.split(".")
            parent: Any = expanded
            for parent_name in parent_names:
                parent = parent.setdefault(parent_name, {}) if isinstance(parent, dict) else None
            if not isinstance(parent, dict) or (
                name in parent and not (value == {} and isinstance(parent[name], dict))
            ):
                raise UserError(f"'{key}' is set twice in {source}, in different notations.")
            parent.setdefault(name, {} if value == {} else value)
    return expanded


def iterate_leaves(settings: Settings, prefix: str = "") -> Iterator[Entry]:
    """Yield each leaf of ``settings`` as ``prefix`` + dotted key, and value. An empty mapping is a leaf."""
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def merge_settings(*layers: Settings) -> Settings:
    """Merge ``layers`` recursively; later layers take precedence. ``a.b: 1`` means ``a: {b: 1}``."""
    merged: Settings = {}
    for layer in layers:
        for dotted_key, value in layer.items():
            key, dot, subkey = str(dotted_key).partition(".")
            if dot:
                value = {subkey: value}
            if key == "trainer" and isinstance(value, dict):
                value = merge_trainer_settings(merged.get(key), value)
            elif isinstance(value, dict):
                if "init_args" in (inner := merge_settings(value)) and isinstance(merged.get(key), str):
                    value = {"class_path": merged[key]} | inner  # a string is short for the class_path
                value = merge_settings(merged[key] if isinstance(merged.get(key), dict) else {}, value)
            merged[key] = value
    return merged


def flatten_settings(settings: Settings, prefix: str = "") -> Settings:
    """Return the leaves of ``settings`` by ``prefix`` + dotted key, without empty mappings."""
    return {key: value for key, value in iterate_leaves(settings, prefix) if value != {}}


def group_sections(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """Group ``entries`` of the form ``OPTION.NAME.KEY`` by section name. A nested name may contain dots."""
    sections: dict[str, list[Entry]] = defaultdict(list)
    for key, value in entries:
        option, *path = key.split(".", 2)
        if len(path) == 2:
            sections[path[0]].append((path[1], value))
            continue
        for name, section in ({path[0]: value} if path else require_mapping(value, option)).items():
            sections[name] += require_mapping(section, f"{option}.{name}").items()
    return sections


def require_mapping(value: Any, key: str) -> Settings:
    """Return the ``value`` of ``key``, which must be a mapping. None is an empty one."""
    if not isinstance(value, dict | None):
        raise UserError(f"{key} must be a mapping of 'name: value' entries, not {value!r:.80}.")
    return value or {}


def pop_smoke_option(layer: Settings) -> bool:
    """Remove the key ``smoke`` from ``layer``, and return whether it was present."""
    is_present = "smoke" in layer
    if (value := layer.pop("smoke", True)) is not True:
        raise UserError(f"smoke must be true or absent, not {value!r:.80}.")
    return is_present


def convert_to_list(value: Any) -> list[Any]:
    """Return ``value`` if it is a list, and otherwise a list that contains it."""
    return value if isinstance(value, list) else [value]
