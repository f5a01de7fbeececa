"""The search space: the range or the choices of each searched option."""

import json
import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from benchmarks.config.settings import AXES, SUITE_OPTIONS, Settings, merge_settings
from datamodules.runtime.errors import UserError, make_unknown_name_error

RANGE_KEYS = ("low", "high", "log", "step")
FIXED_OPTIONS = (*AXES, *SUITE_OPTIONS, "steps", "search")


@dataclass(frozen=True)
class Range:
    """The numbers from ``low`` to ``high`` inclusive: every ``step``-th integer if both are integers."""

    low: float
    high: float
    log: bool = False
    step: int = 1

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


type Dimension = Range | list[Any]
type Space = dict[str, Dimension]
type Parameters = dict[str, Any]
"""A value for each dotted key of a space."""


def parse_space(section: Any) -> Space:
    """Return the dimensions of the nested ``search.space`` by sorted dotted key, or raise ``UserError``."""
    if not (isinstance(section, dict) and section):
        raise UserError("search.space must map options to ranges or choices, as in model.tau: [0.005, 0.01].")
    space = dict(sorted(_iterate_dimensions(section, ""), key=lambda entry: entry[0]))
    for key in space:
        if key.partition(".")[0] in FIXED_OPTIONS:
            raise UserError(f"search.space cannot vary '{key}', which all trials share. Set it in the suite.")
    return space


def count_points(space: Space) -> float:
    """Return the number of distinct points of ``space``, which is infinite if it has a range of floats."""
    return math.prod(map(_count_values, space.values()))


def is_in_space(parameters: Parameters, space: Space) -> bool:
    """Return whether each of ``parameters`` is a choice, or within the bounds, of its key in ``space``."""
    return all(key in space and _contains_value(space[key], value) for key, value in parameters.items())


def serialize_value(value: Any) -> str:
    """Return a string that is equal for equal plain ``value``s, and distinguishes ``true`` from 1."""
    return json.dumps(value, sort_keys=True, default=vars)


def format_value(value: Any) -> str:
    """Return a parameter's ``value`` for display."""
    return (
        f"{value:.6g}" if isinstance(value, float) else value if isinstance(value, str) else json.dumps(value)
    )


def format_parameters(parameters: Parameters) -> str:
    """Return ``parameters`` on one line."""
    return ", ".join(f"{key}={format_value(value)}" for key, value in parameters.items())


def apply_parameters(settings: Settings, parameters: Parameters) -> Settings:
    """Return ``settings`` overridden by ``parameters``. A number in a dotted key indexes a list."""
    for key, value in parameters.items():
        settings = _replace_value(settings, key.split("."), deepcopy(value), key)
    return settings


def find_value(settings: Any, key: str) -> Any:
    """Return the value at the dotted ``key`` of ``settings``, or None if there is none."""
    for name in key.split("."):
        entries = (
            {str(index): item for index, item in enumerate(settings)}
            if isinstance(settings, list)
            else settings
        )
        settings = entries.get(name) if isinstance(entries, dict) else None
    return settings


def _replace_value(node: Any, path: list[str], value: Any, key: str) -> Any:
    if not path:
        return merge_settings({"value": node}, {"value": value})["value"]
    name, *subpath = path
    if isinstance(node, list) or name.isdecimal():
        items = list(node) if isinstance(node, list) else []
        if not (name.isdecimal() and int(name) < len(items)):
            raise UserError(
                f"'{name}' in {key} must index a list that the suite sets, here of {len(items)} item(s)."
            )
        items[int(name)] = _replace_value(items[int(name)], subpath, value, key)
        return items
    entries = merge_settings(node) if isinstance(node, dict) else {}
    return entries | {name: _replace_value(entries.get(name), subpath, value, key)}


def _contains_value(dimension: Dimension, value: Any) -> bool:
    if isinstance(dimension, list):
        return value in dimension
    return isinstance(value, int | float) and dimension.low <= value <= dimension.high


def _count_values(dimension: Dimension) -> float:
    if isinstance(dimension, list):
        return len(dimension)
    return (dimension.high - dimension.low) // dimension.step + 1 if dimension.is_integer else math.inf


def _iterate_dimensions(section: Settings, prefix: str) -> Iterator[tuple[str, Dimension]]:
    for name, node in section.items():
        key = prefix + name
        if isinstance(node, list) and node:
            yield key, list({serialize_value(choice): choice for choice in node}.values())
        elif not (isinstance(node, dict) and node):
            raise UserError(
                f"search.space.{key} must be a non-empty list of choices, or a range such as "
                f"{{low: 0.1, high: 1.0}}, not {node!r:.80}."
            )
        elif any(field in RANGE_KEYS and not isinstance(value, dict | list) for field, value in node.items()):
            yield key, _parse_range(node, f"search.space.{key}")
        else:
            yield from _iterate_dimensions(node, f"{key}.")


def _parse_range(node: Settings, option: str) -> Range:
    if unknown_keys := node.keys() - RANGE_KEYS:
        raise make_unknown_name_error(f"key of {option}:", min(unknown_keys), RANGE_KEYS)
    for name in ("low", "high"):
        bound = node.get(name)
        if isinstance(bound, bool) or not (isinstance(bound, int | float) and math.isfinite(bound)):
            raise UserError(f"{option}.{name} must be a finite number, not {json.dumps(bound):.80}.")
    bounds = Range(**node)
    if bounds.low >= bounds.high:
        raise UserError(f"{option} must have low < high, not low={bounds.low} and high={bounds.high}.")
    if not isinstance(bounds.log, bool):
        raise UserError(f"{option}.log must be true or false, not {bounds.log!r:.80}.")
    if bounds.log and bounds.low <= 0:
        raise UserError(f"{option} has log: true, so low must be positive, not {bounds.low}.")
    if "step" in node:
        if bounds.log or not (bounds.is_integer and type(bounds.step) is int and bounds.step >= 1):
            raise UserError(f"{option}.step must be a positive integer, in an integer range without log.")
        if (bounds.high - bounds.low) % bounds.step:
            raise UserError(
                f"{option}.step={bounds.step} must divide high - low = {bounds.high - bounds.low}."
            )
    return bounds
