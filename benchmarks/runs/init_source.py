"""The option ``init_from``, which resolves to the ``path`` and ``sha256`` of a file of weights."""

from functools import cache
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.runs.model_file import (
    MODEL_FILE_NAME,
    POLICY_FILE_NAME,
    compute_file_sha256,
    load_tensor_file,
)
from datamodules.runtime.errors import UserError

type InitSource = dict[str, Any]


def resolve_init_source(value: Any) -> InitSource:
    """Return the source that ``value`` names. ``sha256`` is None if it is missing, as it may be on resume."""
    source = value if isinstance(value, dict) else {"path": value}
    if not (isinstance(source.get("path"), str) and source.keys() <= {"path", "sha256"}):
        raise UserError(f"init_from must be a run directory, a model.ckpt or a policy.pt, not {value!r:.80}.")
    path = Path(source["path"]).expanduser().resolve()
    return {"path": str(path), "sha256": source.get("sha256") or _get_current_sha256(path)}


def is_source_available(source: InitSource) -> bool:
    """Return whether the file of ``source`` exists and has the recorded hash."""
    return source["sha256"] is not None and source["sha256"] == _get_current_sha256(Path(source["path"]))


def require_source(source: InitSource) -> None:
    """Raise ``UserError`` unless ``source`` is available."""
    if not _find_weights_file(Path(source["path"])).is_file():
        raise UserError(
            f"init_from={source['path']} is not a finished run, a {MODEL_FILE_NAME} or a {POLICY_FILE_NAME}."
        )
    if not is_source_available(source):
        raise UserError(
            f"The weights in {source['path']} differ from init_from.sha256. Set --init_from again."
        )


def read_source_weights(source: InitSource) -> dict[str, Tensor]:
    """Return the tensors of ``source`` by name. Nothing that the file names is imported."""
    require_source(source)
    path = _find_weights_file(Path(source["path"]))
    match load_tensor_file(path, mmap=True):
        case {"state_dict": dict(weights)} | {"weights": dict(weights)}:
            return {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    raise UserError(f"init_from={path} is neither a checkpoint nor a policy.")


def _find_weights_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    return path / (MODEL_FILE_NAME if (path / MODEL_FILE_NAME).exists() else POLICY_FILE_NAME)


def _get_current_sha256(path: Path) -> str | None:
    if not (file_path := _find_weights_file(path)).is_file():
        return None
    status = file_path.stat()
    return _compute_cached_sha256(file_path, (status.st_ino, status.st_size, status.st_ctime_ns))


@cache
def _compute_cached_sha256(path: Path, file_version: tuple[int, ...]) -> str:
    """Hash each ``file_version`` of ``path`` once, since every run of a suite may name it."""
    return compute_file_sha256(path)
