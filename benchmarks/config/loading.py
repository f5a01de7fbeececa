"""Reads settings from users' config files and from stored runs."""

from pathlib import Path

from benchmarks.config.custom_methods import PRESET_KEYS, normalize_method_name, resolve_preset_paths
from benchmarks.config.presets import CONFIG_DIRECTORY, get_method_label, is_other_method_name, list_methods
from benchmarks.config.settings import SUITE_OPTIONS, Entry, Settings, expand_keys
from benchmarks.config.suggestions import make_checked_name_error
from benchmarks.config.yaml_io import load_entries
from datamodules.runtime.errors import UserError


def find_config_file(path: Path, allow_suites: bool = True) -> Path:
    """Return ``path`` if it exists. Otherwise ``configs/...`` resolves to the installed package's file.

    A suite is suggested for a mistyped ``path`` only if ``allow_suites``.
    """
    if path.exists():
        return path
    packaged_paths = {
        str(file.relative_to(CONFIG_DIRECTORY.parent)): file for file in CONFIG_DIRECTORY.rglob("*.yaml")
    }
    if str(path) in packaged_paths:
        return packaged_paths[str(path)]
    candidates = {
        name: file
        for name, file in packaged_paths.items()
        if Path(name).parts[1] not in ("families", "methods")
    } | {str(file): file for file in path.parent.glob("*.y*ml") if file.is_file()}
    raise make_checked_name_error(
        "file", str(path), candidates, lambda name: _validate_file_type(candidates[name], allow_suites)
    )


def read_settings(path: Path) -> Settings:
    """Read the options of one run from the user's file at ``path``."""
    return expand_keys(read_entries(path), str(path))


def read_stored_config(path: Path) -> Settings:
    """Read the ``config.yaml`` at ``path``. Rename a run that is stored under another method's name."""
    settings = expand_keys(load_entries(path, stored=True), str(path))
    method, variant = str(settings.get("method")), settings.get("variant")
    if "preset" in settings:
        if variant is None and normalize_method_name(method) in list_methods():
            settings["variant"] = f"{method}-custom"  # a later release has added a method of this name
    elif method in list_methods():
        label = get_method_label(method, settings.get("agent"))
        if variant in (None, method) and label != method:
            settings["variant"] = label
        elif is_other_method_name(variant, method):
            settings["variant"] = f"{label}-{variant}"
    return settings


def read_entries(path: Path) -> list[Entry]:
    """Read the top-level entries of the user's file at ``path``. Its preset paths are relative to it."""
    return [(key, resolve_preset_paths(value, key, path.parent)) for key, value in load_entries(path)]


def _validate_file_type(path: Path, allow_suites: bool) -> None:
    """Raise ``UserError`` if ``path`` is malformed, a preset, or a suite without ``allow_suites``."""
    for key, value in load_entries(path):
        name = key.partition(".")[0]
        is_preset = name in PRESET_KEYS and (name not in SUITE_OPTIONS or isinstance(value, dict))
        if is_preset or (not allow_suites and name in SUITE_OPTIONS and name not in ("out", "smoke")):
            raise UserError(f"--config cannot select {path}, which sets {name}.")
