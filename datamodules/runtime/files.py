"""Atomic file writes: a crash leaves the old content or the new content, never a partial file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


@contextmanager
def add_path_to_os_errors(path: Path) -> Iterator[None]:
    """Set ``path`` as the filename of a storage error that has none, as after a failed ``write``."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # After a failed write, torch.save raises a RuntimeError while it closes its archive.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in STORAGE_ERRNOS:
            raise OSError(cause.errno, cause.strerror, cause.filename or str(path)) from error
        raise


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces ``path`` after it has been written and synced."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.partial")
    try:
        with add_path_to_os_errors(path), temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomic(path: Path, text: str) -> None:
    """Atomically replace the content of ``path`` with ``text``, encoded as UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode())
