"""Applies the options that select, order and name methods, and checks them against the records."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from benchmarks.config.suggestions import make_checked_name_error
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.published import load_published_scores
from benchmarks.reporting.records import Record
from datamodules.runtime.errors import UserError, make_unknown_name_error


def find_pattern_index(name: str, patterns: Sequence[str]) -> int | None:
    """Return the index of the entry of ``patterns`` that selects ``name``, or None if none does.

    An exact name takes precedence over a glob, so ``['*', 'ours']`` puts ``ours`` last. ``spr`` also selects
    ``spr (model.horizon=3)``, the name that pooling gives to some of its runs.
    """
    candidates = [name, _split_suffix(name)[0]]
    for candidate in candidates:
        if candidate in patterns:
            return patterns.index(candidate)
    for index, pattern in enumerate(patterns):
        if any(fnmatchcase(candidate, pattern) for candidate in candidates):
            return index
    return None


def is_method_selected(method: str, options: ReportOptions) -> bool:
    is_included = not options.methods or find_pattern_index(method, options.methods) is not None
    return is_included and find_pattern_index(method, options.exclude) is None


def sort_names(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """Sort ``names`` by the entry of ``patterns`` that selects them, then in natural order."""
    return sorted(
        names, key=lambda name: (find_pattern_index(name, patterns) or 0, _get_natural_sort_key(name))
    )


def get_display_name(name: str, options: ReportOptions) -> str:
    """Return the display name of the method or task ``name``. A suffix added by pooling is kept."""
    patterns = list(options.names)
    if (index := find_pattern_index(name, patterns)) is None:
        return name
    return options.names[patterns[index]] + ("" if patterns[index] == name else _split_suffix(name)[1])


def validate_options(options: ReportOptions, records: Collection[Record]) -> None:
    """Raise ``UserError`` if ``options`` names something that is not in ``records``, or selects nothing."""
    methods, tasks = {record.method for record in records}, {record.task for record in records}
    published_methods = set(load_published_scores()["method"])
    for option, known_names in ("methods", methods), ("exclude", methods), ("published", published_methods):
        for pattern in getattr(options, option):
            if all(find_pattern_index(name, [pattern]) is None for name in known_names):
                raise make_checked_name_error(
                    f"entry of {option}",
                    pattern,
                    known_names,
                    partial(_validate_replacement, options, methods, option, pattern),
                )
    known_names = methods | tasks | {_split_suffix(method)[0] for method in methods}
    known_names |= {re.sub(r"-[\w.]+=.*", "", method) for method in methods}  # the series of a sweep
    for name in options.names:
        if all(find_pattern_index(known_name, [name]) is None for known_name in known_names):
            raise make_unknown_name_error("key of names", name, sorted(known_names))
    if options.score_ranges:
        mujoco_tasks = {record.task for record in records if record.family == "mujoco"}
        for task in options.score_ranges:
            if task not in mujoco_tasks:
                raise make_unknown_name_error("MuJoCo task in score_ranges", task, sorted(mujoco_tasks))

    for names in _select_methods(options, methods), tasks:
        names_by_label: dict[str, str] = {}
        for name in sorted(names):
            label = get_display_name(name, options)
            if (other_name := names_by_label.setdefault(label, name)) != name:
                raise UserError(
                    f"names gives '{other_name}' and '{name}' the same display name, '{label}'. Rename one."
                )


def _select_methods(options: ReportOptions, methods: set[str]) -> set[str]:
    selected_methods = {method for method in methods if is_method_selected(method, options)}
    if not selected_methods:
        raise UserError(f"exclude={options.exclude} removes every method. Remove one of its entries.")
    return selected_methods


def _validate_replacement(
    options: ReportOptions, methods: set[str], option: str, pattern: str, replacement: str
) -> None:
    """Raise ``UserError`` if no method is left once ``replacement`` replaces ``pattern`` in ``option``."""
    patterns: Any = [replacement if entry == pattern else entry for entry in getattr(options, option)]
    _select_methods(replace(options, **{option: patterns}), methods)


def _split_suffix(name: str) -> tuple[str, str]:
    """Split ``spr (model.horizon=3)`` into ``spr`` and the rest, including the space."""
    base_name, separator, rest = name.partition(" (")
    return base_name, separator + rest


def _get_natural_sort_key(name: str) -> list[tuple[str, float]]:
    """Return a key for ``name`` that sorts ``horizon=3`` before ``horizon=12``."""
    return [
        (text.lower(), float(number or 0)) for text, number in re.findall(r"(\D*)(\d+(?:\.\d+)?)?", name)
    ] + [(name, 0)]
