"""Merges layers of ``trainer`` settings by the rules of Lightning's command line."""

from typing import Any

CLASS_OPTIONS = ("callbacks", "logger", "profiler", "strategy")
_CLASS_KEYS = ("class_path", "dict_kwargs")


def merge_trainer_settings(base: Any, override: dict[str, Any]) -> dict[str, Any]:
    """Return the ``trainer`` group ``base``, overridden by ``override``.

    ``KEY+`` appends to a list, and stays a separate key because an earlier layer may still set ``KEY``.
    ``KEY.NAME`` sets a constructor argument of the last class in ``KEY``.
    """
    merged = dict(base) if isinstance(base, dict) else {}
    for dotted_key, value in override.items():
        key, dot, subkey = str(dotted_key).partition(".")
        value = {subkey: value} if dot else value
        last_key = f"{key}+" if merged.get(f"{key}+") else key
        is_partial = isinstance(value, dict) and "class_path" not in value
        if key.endswith("+"):
            merged[key] = _list_entries(merged.get(key)) + _list_entries(value)
        elif is_partial and key in CLASS_OPTIONS and merged.get(last_key):
            merged[last_key] = add_init_args(merged[last_key], value)
        elif is_partial and isinstance(merged.get(key), dict):
            merged[key] = merged[key] | value
        else:
            merged.pop(f"{key}+", None)
            merged[key] = value
    return merged


def apply_appends(trainer_settings: dict[str, Any]) -> dict[str, Any]:
    """Return ``trainer_settings`` with ``callbacks+`` and ``logger+`` appended to their options."""
    settings = dict(trainer_settings)
    for key in ("callbacks", "logger"):
        if f"{key}+" in settings:
            settings[key] = _list_entries(settings.get(key)) + _list_entries(settings.pop(f"{key}+"))
    return settings


def add_init_args(entry: Any, arguments: dict[str, Any]) -> Any:
    """Add ``arguments`` to ``entry``: a class name, a mapping with ``class_path``, or the last of a list."""
    if isinstance(entry, list):
        return [*entry[:-1], add_init_args(entry[-1], arguments)]
    entry = entry if isinstance(entry, dict) else {"class_path": entry}
    class_keys = {key: value for key, value in (entry | arguments).items() if key in _CLASS_KEYS}
    return class_keys | {"init_args": get_init_args(entry) | get_init_args(arguments)}


def get_init_args(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments in ``entry``, whether or not they are under ``init_args``."""
    arguments = {
        key.removeprefix("init_args."): value for key, value in entry.items() if key not in _CLASS_KEYS
    }
    return arguments.pop("init_args") | arguments if isinstance(entry.get("init_args"), dict) else arguments


def _list_entries(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if isinstance(value, bool | None) else [value]
