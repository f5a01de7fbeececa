"""Parses settings with jsonargparse, and rejects those that it would ignore, overwrite or misread."""

import json
import re
from argparse import Action
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, Namespace, set_dumper, set_loader

from benchmarks.config.allowed_values import is_allowed_value
from benchmarks.config.settings import Settings, flatten_settings, iterate_leaves
from benchmarks.config.yaml_io import dump_yaml, parse_yaml
from datamodules.runtime.errors import UserError, make_unknown_name_error

# The source of each option that the parser derives, at parsing and at instantiation.
PARSE_LINKS = {"env.name": "task", "data.steps": "steps", "data.seed": "seed"}
INSTANTIATION_LINKS = {"data.task": "env"}

CLASS_ERROR_PATTERN = re.compile(
    r"Problem with given class_path.*\n(.*Parser key.*\n)?.*|Expected a dot import path.*"
)


def register_parser_mode() -> str:
    """Register a YAML 1.2 loader and dumper with jsonargparse, and return their ``parser_mode``.

    jsonargparse parses string values again, and its default loader follows YAML 1.1, in which ``off`` is
    false. Parsers with another mode are not affected.
    """
    mode = "roundtrip"
    set_loader(mode, lambda text: parse_yaml(text, "an option"), exceptions=(UserError,))
    set_dumper(mode, dump_yaml)
    return mode


def get_actions(parser: ArgumentParser) -> list[Action]:
    """Return the actions of ``parser``, for which argparse has no public accessor."""
    return parser._actions


def get_option_types(parser: ArgumentParser) -> dict[str, Any]:
    """Return the type hint of each option of ``parser`` by its dotted key. An untyped option has ``Any``."""
    return {action.dest: getattr(action, "_typehint", Any) for action in get_actions(parser)}


def parse_settings(parser: ArgumentParser, settings: Settings) -> Namespace:
    """Return ``settings`` with the types and defaults of ``parser``, or raise a one-line ``UserError``."""
    try:
        # The parser would insert its own objects into the settings, which are saved as plain data.
        config = parser.parse_object(deepcopy(settings))
    except ArgumentError as error:
        raise UserError(_format_parser_error(str(error), settings)) from None
    _reject_base60_numbers(settings, config.as_dict())
    return config


def validate_keys(
    settings: Settings, hints: dict[str, Any], other_options: Collection[str], fixed_options: Collection[str]
) -> None:
    """Reject each key of ``settings`` that is not a settable option, or has an invalid null.

    Args:
        settings: The settings of one run.
        hints: The type of each option, by its dotted key.
        other_options: The calling command's own options, which are suggested for a mistyped key.
        fixed_options: The options that accept only their defaults, and are therefore never suggested.
    """
    names = {name for name in hints if not name.endswith("help")}
    groups = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    options = sorted(names - {"config", "print_config", *groups, *PARSE_LINKS, *INSTANTIATION_LINKS})
    prefixes = tuple(f"{name}." for name in options)
    options.remove("preset")  # valid in a stored run, but never suggested
    for key, value in iterate_leaves(settings):
        if key in PARSE_LINKS:
            raise UserError(f"{key} is derived from {PARSE_LINKS[key]}. Set {PARSE_LINKS[key]}.")
        if key in groups:
            if value != {}:
                raise UserError(f"{key} must be a mapping of options, not {value!r:.80}.")
        elif key in other_options and key not in options:
            raise UserError(f"{key} is an option of the command, not of a run. Pass it as --{key}.")
        elif not f"{key}.".startswith(prefixes):
            candidates = [name for name in options if name not in fixed_options]
            suffix_matches = [name for name in candidates if name.endswith("." + key.rpartition(".")[2])]
            context = f"option of {settings['method']} on {settings['task']}:"
            raise make_unknown_name_error(context, key, suffix_matches or [*candidates, *other_options])
        else:
            reject_invalid_constant(key, value, hints.get(key, Any))


def reject_invalid_constant(key: str, value: Any, hint: Any) -> None:
    """Reject a null or boolean ``value`` of the option ``key`` if its type ``hint`` does not allow it.

    jsonargparse accepts null for every type, and true where the default is 1.
    """
    if isinstance(value, bool | None) and not is_allowed_value(value, hint):
        raise UserError(f"{key} cannot be {json.dumps(value)}.")


def _reject_base60_numbers(settings: Settings, parsed: Settings) -> None:
    """Reject a string such as ``1:30`` in ``settings`` that is a number in ``parsed``.

    jsonargparse converts a string for a numeric option as YAML 1.1, regardless of the parser's loader.
    """

    def is_base60(value: Any, parsed_value: Any) -> bool:
        if isinstance(value, list) and isinstance(parsed_value, list | tuple):
            return any(map(is_base60, value, parsed_value))
        return isinstance(value, str) and ":" in value and isinstance(parsed_value, int | float)

    parsed_leaves = flatten_settings(parsed)
    for key, value in flatten_settings(settings).items():
        if is_base60(value, parsed_leaves.get(key)):
            raise UserError(f"{key} must be numeric, not {json.dumps(value)}.")


def reject_duplicate_runs(configs: list[Settings]) -> None:
    """Reject two run names whose resolved ``configs`` are equal on every task."""
    configs_by_name: dict[str, list[Settings]] = {}
    for config in configs:
        unnamed = config | {"method": None, "preset": None, "variant": None}
        configs_by_name.setdefault(config["variant"] or config["method"], []).append(unnamed)
    first_names: dict[str, str] = {}
    for name, unnamed_configs in configs_by_name.items():
        fingerprint = json.dumps(json.loads(json.dumps(unnamed_configs), parse_int=float), sort_keys=True)
        if (first_name := first_names.setdefault(fingerprint, name)) != name:
            raise UserError(
                f"'{first_name}' and '{name}' have identical settings. Remove one of them, or the option "
                "that overrides their difference."
            )


def _format_parser_error(message: str, settings: Settings) -> str:
    """Return jsonargparse's ``message`` on one line, reduced to key, type and value for a type error."""
    if (key_match := re.match(r'Parser key "(trainer\.\w+)"', message)) and (
        cause := CLASS_ERROR_PATTERN.search(message)
    ):  # the other lines describe the members of the option's union that do not apply
        return f"{key_match[1]}: {' '.join(cause[0].split())}"
    message, values = " ".join(message.split()), flatten_settings(settings)
    class_error = r'Parser key "([\w.]+)": .*Errors: - (.*(?:class_path|subclass|abstract).*?) - Expected a <'
    if match := re.match(class_error, message):
        return f"{match[1]}: {match[2]}."
    match = re.match(
        r'Parser key "([\w.]+)": '
        r"(?:Expected a (.+?)\. Got value|Does not validate .*? Subtypes: \[(.+?)\] Errors)",
        message,
    )
    if not (match and match[1] in values):
        return message
    expected = re.sub(r"<class '([\w.]+)'>", r"\1", match[2] or match[3]).replace("NoneType", "null")
    expected = re.sub(r", (?![^\[]*\])", " or ", expected).replace("typing.Literal", "one of ")
    return f"{match[1]} must be {expected}, not {json.dumps(values[match[1]], default=str)}."
