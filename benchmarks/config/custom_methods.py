"""Users' preset files, and the copy of them that a run stores under ``preset``."""

import re
from collections.abc import Collection, Container, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from benchmarks.config.settings import (
    AXES,
    SUITE_OPTIONS,
    Entry,
    Settings,
    convert_to_list,
    expand_keys,
    group_sections,
    iterate_leaves,
    require_mapping,
)
from benchmarks.config.yaml_io import load_entries
from datamodules.envs.registry import find_benchmark_task, find_task
from datamodules.runtime.errors import UserError, make_unknown_name_error

PRESET_KEYS = ("extends", "family", "tasks", "smoke", "protocol")
"""The keys of a preset that are not run options."""

ALL_TASKS = "*"
"""The name of the section under a preset's ``tasks`` that applies to every task."""

MAX_EXTENDS_DEPTH = 32

_FORBIDDEN_KEYS = {*AXES, *SUITE_OPTIONS, "preset"}
_EXTENDS_SYNONYMS = ("base", "_base_", "parent", "inherit", "inherits", "include", "defaults", "method")
_RESERVED_NAMES = ("all", "human", "random")  # selects every method; the reference columns of a report
_METHOD_KEY_PATTERN = re.compile(r"methods?|variants?\..+\.method")


class CustomMethod(str):
    """The name of a user's method, with its preset.

    Attributes:
        layers: The content of each file in its ``extends`` chain, base first, with the file's stem under
            ``method``. Only the first has ``extends``, which names a built-in method.
    """

    layers: list[Settings]

    @property
    def base_method(self) -> str | None:
        return self.layers[0].get("extends")

    def get_value(self, key: str) -> Any:
        """Return the value of the top-level ``key`` in the last layer that sets it, or None."""
        return next((layer[key] for layer in reversed(self.layers) if key in layer), None)

    def select_sections(self, task: str) -> Iterator[Settings]:
        """Yield the run options for ``task``, in increasing precedence."""
        for layer in self.layers:
            yield {key: value for key, value in layer.items() if key not in PRESET_KEYS}
            yield from select_task_sections(layer, task)


def select_task_sections(preset: Settings, task: str) -> list[Settings]:
    """Return the sections under ``tasks`` in ``preset`` that apply to ``task``, in increasing precedence."""
    return [preset.get("tasks", {}).get(name) or {} for name in (ALL_TASKS, task)]


def is_preset_path(spelling: Any) -> bool:
    return isinstance(spelling, str) and spelling.lower().endswith((".yaml", ".yml"))


def normalize_method_name(name: str) -> str:
    """Return ``name`` in lower case, with underscores for hyphens."""
    return name.lower().replace("-", "_")


def load_custom_method(spelling: str, methods: Collection[str], families: Collection[str]) -> CustomMethod:
    """Read a preset file, and those that it extends.

    Args:
        spelling: The path of the file, whose stem names the method.
        methods: The built-in methods.
        families: The benchmark families.
    """
    path = _join_path(Path(), spelling)
    name = normalize_method_name(path.stem)
    if name in methods:
        raise UserError(
            f"{path} has the name of the built-in method {name}. Rename the file, and set 'extends: {name}'."
        )
    if name in _RESERVED_NAMES or name in families or find_benchmark_task(name):
        raise UserError(f"{path} cannot name a method, since '{path.stem}' is reserved. Rename the file.")
    if not re.fullmatch(r"\w[\w.+-]*", path.stem):
        raise UserError(
            f"'{path.stem}' is not a valid method name. Use letters, digits and - _ . + in {path}."
        )

    paths, layers = [path], [_read_layer(path, families)]
    while is_preset_path(layers[0].get("extends")):
        paths.append(_join_path(paths[-1].parent, layers[0].pop("extends")))
        layers.insert(0, _read_layer(paths[-1], families))
        if any(map(paths[-1].samefile, paths[:-1])):
            raise UserError(f"extends forms a cycle: {' → '.join(map(str, paths))}.")
        if len(paths) > MAX_EXTENDS_DEPTH:
            raise UserError(f"{path} exceeds the limit of {MAX_EXTENDS_DEPTH} files in a chain of extends.")
    if "extends" in layers[0]:
        layers[0]["extends"] = normalize_method_name(layers[0]["extends"])
    method = _make_method(layers)
    if method.base_method is None and method.get_value("agent") is None:
        raise UserError(f"{path} must set agent to a class's import path, or extends to a method or a file.")
    return method


def restore_custom_method(layers: Any) -> CustomMethod:
    """Return the method whose ``layers`` a run has stored under ``preset``. No file is read."""

    def is_layer(layer: Any) -> bool:
        return (
            isinstance(layer, dict)
            and isinstance(layer.get("method"), str)
            and all(isinstance(layer.get(key, ""), str) for key in ("extends", "family", "agent"))
            and all(isinstance(layer.get(key, {}), dict) for key in ("tasks", "smoke"))
            and all(isinstance(section, dict) for section in layer.get("tasks", {}).values())
            and _is_protocol(layer.get("protocol", {}))
        )

    if not (isinstance(layers, list) and layers and all(map(is_layer, layers))):
        raise UserError(
            "preset is a run's copy of its preset file. To select a file, use --method FILE.yaml."
        )
    return _make_method(layers)


def select_model_options(preset: Settings, option_names: Container[str]) -> Settings:
    """Return ``preset`` with only those ``model`` options, in any section, that are in ``option_names``."""
    selected: Settings = {}
    for key, value in preset.items():
        if key.partition(".")[0] == "model":
            leaves = iterate_leaves({key: value})
            selected |= {name: leaf for name, leaf in leaves if name.split(".")[1] in option_names}
        else:
            selected[key] = select_model_options(value, option_names) if isinstance(value, dict) else value
    return selected


def resolve_preset_paths(value: Any, key: str, directory: Path) -> Any:
    """Return the ``value`` of the dotted ``key``, with the paths of its presets joined to ``directory``."""
    if isinstance(value, dict):
        return {name: resolve_preset_paths(item, f"{key}.{name}", directory) for name, item in value.items()}
    if not _METHOD_KEY_PATTERN.fullmatch(key):
        return value
    if isinstance(value, list):
        return [resolve_preset_paths(item, key, directory) for item in value]
    return str(_join_path(directory, value)) if is_preset_path(value) else value


def iterate_method_spellings(entries: Iterable[Entry]) -> Iterator[str]:
    """Yield each method name or preset path that the top-level ``entries`` of a suite select."""
    for entry in entries:
        for key, value in iterate_leaves(dict([entry])):
            if _METHOD_KEY_PATTERN.fullmatch(key):
                yield from (item for item in convert_to_list(value) if isinstance(item, str))


def _make_method(layers: list[Settings]) -> CustomMethod:
    method = CustomMethod(layers[-1]["method"])
    method.layers = layers
    return method


def _join_path(directory: Path, spelling: str) -> Path:
    return Path.home() / spelling[2:] if spelling.startswith("~/") else directory / spelling


def _read_layer(path: Path, families: Collection[str]) -> Settings:
    entries = load_entries(path)
    task_entries = [entry for entry in entries if entry[0].partition(".")[0] == "tasks"]
    layer = expand_keys([entry for entry in entries if entry not in task_entries], str(path))
    for key in layer:
        if key not in PRESET_KEYS and (intended_key := _find_intended_key(key, layer)):
            raise UserError(f"Unknown key '{key}' in {path}. Did you mean '{intended_key}'?")
    _reject_keys(layer, _FORBIDDEN_KEYS - {"smoke"}, str(path))
    for key in "extends", "family", "agent":
        if not isinstance(layer.get(key, ""), str):
            raise UserError(f"{key} in {path} must be one name, not {layer[key]!r:.80}.")
    if "family" in layer and layer["family"] not in families:
        raise make_unknown_name_error(f"family in {path}:", layer["family"], families)
    if not _is_protocol(layer.get("protocol", {})):
        raise UserError(
            f"protocol in {path} must map options to lists of values, as in env.image_size: [64]."
        )

    sections = {"smoke": require_mapping(layer.pop("smoke", None), f"smoke in {path}")}
    tasks: dict[str, Settings] = {}
    if any(key == "tasks" and not isinstance(value, dict | None) for key, value in task_entries):
        raise UserError(f"tasks in {path} must map each task to its options. A suite lists the tasks to run.")
    for spelling, section_entries in group_sections(task_entries).items():
        task = spelling if spelling == ALL_TASKS else find_task(spelling)[1]
        if task in tasks:
            raise UserError(f"'tasks.{task}' is set twice in {path}, in different notations.")
        tasks[task] = sections[f"tasks.{spelling}"] = expand_keys(section_entries, str(path))
    for name, section in sections.items():
        _reject_keys(section, {*_FORBIDDEN_KEYS, *PRESET_KEYS, "agent"}, f"{name} of {path}")
    nonempty_sections = {
        key: value for key, value in (("tasks", tasks), ("smoke", sections["smoke"])) if value
    }
    return {"method": path.stem} | layer | nonempty_sections


def _is_protocol(section: Any) -> bool:
    """Return whether ``section`` maps each of its keys to a nonempty list."""
    return isinstance(section, dict) and all(
        isinstance(values, list) and values for _, values in iterate_leaves(section)
    )


def _find_intended_key(key: str, layer: Settings) -> str | None:
    """Return the preset key that ``key`` misspells, if it is absent from ``layer`` and fits the value."""
    is_section = isinstance(layer[key], dict)
    candidates = ["tasks", "smoke", "protocol"] if is_section else ["extends", "family", "agent"]
    candidates = [candidate for candidate in candidates if candidate not in layer]
    if key in _EXTENDS_SYNONYMS and "extends" in candidates:
        return "extends"
    return next(iter(get_close_matches(key, candidates, n=1, cutoff=0.7)), None)


def _reject_keys(section: Settings, forbidden_keys: set[str], source: str) -> None:
    if keys := section.keys() & forbidden_keys:
        raise UserError(f"{source} cannot set '{min(keys)}'. Set it in a suite or on the command line.")
