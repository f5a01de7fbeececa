"""Converts the keyword arguments of ``benchmarks.api`` to a command line."""

import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.config.yaml_io import dump_yaml
from datamodules.runtime.errors import UserError

PATH_OPTIONS = ("config", "out")
"""The command line does not parse these as YAML."""


def format_arguments(options: Mapping[str, Any]) -> list[str]:
    """Return ``options`` as ``--key=value`` arguments. ``config`` may be a list, and None omits a path."""
    arguments = []
    for key, value in options.items():
        plain_value = _convert_to_plain_data(value, key)
        if key not in PATH_OPTIONS:
            arguments.append(f"--{key}={dump_yaml(plain_value)}")
        elif plain_value is not None:
            paths = plain_value if key == "config" and isinstance(plain_value, list) else [plain_value]
            if not all(isinstance(path, str) for path in paths):
                raise UserError(
                    f"{key} must be a path, not {value!r:.80}. Pass options as keyword arguments."
                )
            arguments += [f"--{key}={Path(path).expanduser()}" for path in paths]
    return arguments


def _convert_to_plain_data(value: Any, key: str) -> Any:
    """Convert paths, sequences and NumPy values, and replace a class or function with its import path."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _convert_to_plain_data(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_to_plain_data(item, key) for item in value]
    if inspect.isclass(value) or inspect.isfunction(value):
        value = f"{value.__module__}.{value.__qualname__}"
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and re.match(r"__main__[.:]|[\w.]+\.<(locals|lambda)>", value):
        raise UserError(
            f"{key}={value} is defined in __main__ or in a function, where a training process cannot import "
            "it. Move it to a module in the working directory (in a notebook: %%writefile my_module.py), and "
            "import it from there."
        )
    if value is not None and type(value) not in (bool, int, float, str):
        raise UserError(
            f"{key} must be plain data, a path or a class, not an instance of {type(value).__name__}. Pass "
            "an object as {'class_path': CLASS, 'init_args': {...}}."
        )
    return value
