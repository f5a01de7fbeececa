"""Parses a command line into the command's own options, ``--config`` files and run options."""

from argparse import SUPPRESS
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from jsonargparse import ArgumentParser, Namespace

from benchmarks.config.loading import find_config_file
from benchmarks.config.option_validation import (
    get_actions,
    get_option_types,
    parse_settings,
    register_parser_mode,
    reject_invalid_constant,
)
from benchmarks.config.settings import Settings, convert_to_list, expand_keys, merge_settings
from benchmarks.config.yaml_io import MAX_DEPTH, parse_yaml
from datamodules.runtime.errors import UserError, make_unknown_name_error

# An option's key and value, a flag's key and None, or None and a positional argument.
type _Token = tuple[str | None, str | None]


class CommandLine(NamedTuple):
    """The ``--config`` files in order, the merged ``--dotted.key value`` options, and the flags."""

    files: list[Path]
    options: Settings
    flags: set[str]


def parse_command_line(arguments: list[str], known_flags: Collection[str] = ()) -> CommandLine:
    """Parse ``arguments`` into config files and run options. Only ``known_flags`` take no value."""
    return _build_command_line(_tokenize_arguments(arguments, known_flags), allow_suites=False)


def parse_command_options(parser: ArgumentParser, arguments: list[str]) -> Namespace:
    """Parse ``arguments`` for a command that has only the options of ``parser``."""
    return _parse_own_options(parser, arguments, allow_other_options=False)[0]


def parse_suite_command(parser: ArgumentParser, arguments: list[str]) -> tuple[Namespace, CommandLine]:
    """Parse the options of ``parser``, and return the other ``arguments`` as the layers of a suite.

    An option whose default is ``SUPPRESS`` belongs to the suite: ``parser`` only lists it in ``--help``.
    """
    options, other_tokens = _parse_own_options(parser, arguments, allow_other_options=True)
    return options, _build_command_line(other_tokens, allow_suites=True)


def _parse_own_options(
    parser: ArgumentParser, arguments: list[str], allow_other_options: bool
) -> tuple[Namespace, list[_Token]]:
    """Return the values of the options of ``parser``, and the remaining tokens.

    jsonargparse has no ``parse_known_args``, so ``arguments`` are tokenized here.
    """
    actions = {action.dest: action for action in get_actions(parser) if action.default is not SUPPRESS}
    flags = [key for key, action in actions.items() if action.nargs == 0]
    positional_key = next((key for key, action in actions.items() if not action.option_strings), None)
    option_types = get_option_types(parser)
    # A list option also has the name KEY+, which appends to it.
    names = {name[2:]: key for key, action in actions.items() for name in action.option_strings}
    values: Settings = {}
    other_tokens: list[_Token] = []
    for key, text in _tokenize_arguments(arguments, flags, allow_positionals=positional_key is not None):
        if key is None:
            values.setdefault(str(positional_key), []).append(text)
        elif key in names:
            if key in flags and text is not None:
                raise UserError(f"--{key} is a flag and takes no value.")
            value = True if text is None else _parse_value(key, text, option_types[names[key]])
            if key.endswith("+"):
                previous_items = convert_to_list(values.get(names[key], parser.get_default(names[key]) or []))
                value = previous_items + convert_to_list(value)
            values[names[key]] = value
        elif allow_other_options:
            other_tokens.append((key, text))
        else:
            raise make_unknown_name_error("option", key, names)
    if positional_key:
        action, count = actions[positional_key], len(values.get(positional_key, []))
        if count == 0 or (action.nargs == 1 and count > 1):
            expected_count = "one" if action.nargs == 1 else "at least one"
            raise UserError(f"Expected {expected_count} {action.metavar}, but got {count}. {action.help}")
    parser.parser_mode = register_parser_mode()
    return parse_settings(parser, values), other_tokens


def _parse_value(key: str, text: str, hint: Any) -> Any:
    value = text if hint is str else parse_yaml(text, f"--{key}")
    reject_invalid_constant(key, value, hint)
    return value


def _tokenize_arguments(
    arguments: list[str], known_flags: Collection[str], allow_positionals: bool = False
) -> Iterator[_Token]:
    remaining = deque(arguments)
    while remaining:
        argument = remaining.popleft()
        key, equals_sign, text = argument[2:].partition("=")
        if not argument.startswith("--"):
            if not allow_positionals:
                raise UserError(f"'{argument}' follows no option. Write a list as one argument: '[a,b]'.")
            yield None, argument
        elif equals_sign:
            yield key, text
        elif key in known_flags:
            yield key, None
        elif remaining and not remaining[0].startswith("--"):
            yield key, remaining.popleft()
        else:
            may_be_flag = "." not in key and get_close_matches(key, known_flags)
            hint = f" {make_unknown_name_error('flag', key, known_flags)}" if may_be_flag else ""
            raise UserError(f"--{key} has no value.{hint}")


def _build_command_line(tokens: Iterable[_Token], allow_suites: bool) -> CommandLine:
    files, flags = [], set()
    overrides: list[Settings] = []
    for key, text in tokens:
        assert key is not None
        if text is None:
            flags.add(key)
        elif key == "config":
            files.append(find_config_file(Path(text), allow_suites))
        elif key.count(".") >= MAX_DEPTH:
            raise UserError(f"--{key:.40}... exceeds the limit of {MAX_DEPTH} levels of nesting.")
        elif key == "out":  # a path, which is not parsed as YAML
            overrides.append({key: text})
        else:
            overrides.append(expand_keys([(key, parse_yaml(text, f"--{key}"))], f"--{key}"))
    return CommandLine(files, _merge_overrides(overrides), flags)


def _merge_overrides(overrides: list[Settings]) -> Settings:
    """Merge ``overrides`` in order. Reject a value and a subkey of one option, since one would be lost."""
    merged: Settings = {}
    for override in overrides:
        for key, value in override.items():
            pair = merged.get(key), value
            if isinstance(pair[0], dict) and value is True:  # `--slurm true` is implied by `--slurm.time 5`
                continue
            if len({isinstance(item, dict) for item in pair if not isinstance(item, bool | None)}) == 2:
                raise UserError(f"--{key} cannot be set both with a value and with a subkey, as --{key}.KEY.")
            merged = merge_settings(merged, {key: value})
    return merged
