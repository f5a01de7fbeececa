"""Replaces the files of the previous report with those of the new one."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from datamodules.runtime.files import add_path_to_os_errors

PAGE, SUMMARY, MANIFEST = "report.html", "summary.csv", ".report-files"
FORMAT1_FILE = (
    r"tables/.+-(scores|aggregates|pairs)_*\.(md|tex|csv)"
    r"|figures/.+-(intervals|profiles|sweep-.+|curves|curves-by-time|model-errors)_*\.(pdf|svg)"
)
"""The files of a report that release 0.1.0 wrote, which has no manifest."""


def replace_report(contents: Mapping[str, bytes], output_directory: Path) -> None:
    """Write ``contents``, keyed by relative path, and delete the previous report's other files.

    Every file is written under a temporary name before the first is renamed, so a failed write leaves the
    previous report unchanged. Files that no report wrote are kept.
    """
    stale_names = _list_previous_files(output_directory) - contents.keys()
    temporary_paths: dict[Path, Path] = {}
    try:
        for name, content in {MANIFEST: "\n".join(contents).encode(), **contents}.items():
            path = output_directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[path] = path.with_name(f".{len(temporary_paths)}.{os.getpid()}.partial")
            with add_path_to_os_errors(path), temporary_paths[path].open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for name in stale_names:
            (output_directory / name).unlink(missing_ok=True)
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
    finally:
        for temporary_path in temporary_paths.values():
            temporary_path.unlink(missing_ok=True)


def _list_previous_files(output_directory: Path) -> set[str]:
    names = {
        f"{directory}/{path.name}"
        for directory in ("tables", "figures")
        for path in (output_directory / directory).glob("*")
    }
    if (manifest := output_directory / MANIFEST).exists():
        return names & set(manifest.read_text(encoding="utf-8", errors="replace").splitlines())
    if not (output_directory / PAGE).exists():
        return set()
    # A report writes every table as LaTeX and Markdown, and every figure as PDF and SVG.
    return {
        name
        for name in names
        if re.fullmatch(FORMAT1_FILE, name)
        and any(
            {f"{name.rpartition('.')[0]}.{suffix}" for suffix in suffixes} <= names
            for suffixes in (("md", "tex"), ("pdf", "svg"))
        )
    }
