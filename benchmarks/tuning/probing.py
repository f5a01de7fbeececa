"""Validates a search space against the options of its runs, before any trial starts."""

from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.config.settings import Settings
from benchmarks.runs.failures import format_cause
from benchmarks.tuning.search import Search
from benchmarks.tuning.space import Parameters, Range, find_value, format_value
from datamodules.runtime.errors import UserError


class ProbeResult(NamedTuple):
    """What the validation of a space has established.

    Attributes:
        reference_parameters: Valid values for some of the space's keys.
        float_keys: The keys whose bounds are written as integers, but whose option is a float.
    """

    reference_parameters: Parameters
    float_keys: list[str]


def probe_space(search: Search) -> ProbeResult:
    """Validate every bound and choice of ``search``. Raise ``UserError`` for one that is never valid.

    A value is tried with the suite's settings, and then with the bounds and choices of the other keys,
    because options can depend on each other.
    """
    # Tasks with the same agent class have the same model options, so one of them is sufficient.
    configs = list({str(config["agent"]): config for config in search.suite.run_configs}.values())
    search = replace(search, suite=replace(search.suite, run_configs=configs))
    values_by_key = {
        key: [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension
        for key, dimension in search.space.items()
    }
    contexts = [
        {key: values[min(index, len(values) - 1)] for key, values in values_by_key.items()}
        for index in range(max(map(len, values_by_key.values())))
    ]
    valid_points, float_keys = [], []
    for key, dimension in search.space.items():
        for value in values_by_key[key]:
            parameters, settings = _find_valid_point(search, key, value, [{}, *contexts])
            valid_points.append(parameters)
        if isinstance(dimension, Range) and dimension.is_integer and dimension.step == 1:
            float_keys += [key] if isinstance(find_value(settings, key), float) else []
    return ProbeResult(valid_points[0], float_keys)


def convert_to_float_ranges(search: Search, keys: list[str]) -> Search:
    """Return ``search`` with float bounds in the ranges of ``keys``."""
    float_ranges = {
        key: Range(float(dimension.low), float(dimension.high), dimension.log)
        for key, dimension in search.space.items()
        if key in keys and isinstance(dimension, Range)
    }
    return replace(search, space=search.space | float_ranges)


def _find_valid_point(
    search: Search, key: str, value: Any, contexts: list[Parameters]
) -> tuple[Parameters, Settings]:
    """Return the first of ``contexts`` that is valid with ``value`` at ``key``, and its resolved settings."""
    causes = []
    for context in contexts:
        parameters = context | {key: value}
        try:
            return parameters, search.validate_parameters(parameters, None)[0].settings
        except Exception as error:  # a user's constructor may raise any type
            causes.append(format_cause(error))
    try:
        search.validate_parameters({}, None)
    except Exception as error:
        if format_cause(error) in causes:  # the suite is invalid regardless of the space
            raise
    raise UserError(f"search.space.{key} is invalid at {format_value(value)}: {causes[0]}")
