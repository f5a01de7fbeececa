"""The one-line cause of a failed run, and its transport from the training process to the launcher."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress

from datamodules.runtime.errors import UserError

CAUSE_DESCRIPTOR_VARIABLE = "ROUNDTRIP_CAUSE_DESCRIPTOR"
"""Holds the file descriptor of a pipe to the launcher. Unlike ``train.log``, it works on a full disk."""

STOP_MESSAGE_PREFIX = "Stopped at "
"""Begins the line by which a launcher distinguishes a stop at a limit from an unexpected exit."""

MAX_CAUSE_LENGTH = 1000
OUT_OF_MEMORY_PATTERN = re.compile(r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED")
EXCEPTION_LINE_PATTERN = re.compile(r"[\w.]*(Error|Exception)(: |$)")


class RunError(RuntimeError):
    """A run ended without a valid result. The message is the complete cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether ``error`` is a failed allocation. PyTorch's CPU allocator raises a ``RuntimeError``."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(OUT_OF_MEMORY_PATTERN.search(str(error)))
    )


def format_cause(error: BaseException) -> str:
    """Return one non-empty line that describes ``error``."""
    first_line = str(error).strip().partition("\n")[0][:MAX_CAUSE_LENGTH]
    if is_out_of_memory(error) and not isinstance(error, RunError):
        return (
            f"Out of memory; reduce model.batch_size, data.capacity or workers. "
            f"{type(error).__name__}: {first_line}"
        )
    if first_line and isinstance(error, RunError | UserError | OSError | FloatingPointError):
        return first_line
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def find_cause(log_lines: list[str]) -> str | None:
    """Return the last error or exception line in ``log_lines``. CUDA's errors end in advisory lines."""
    for line in reversed(log_lines):
        if line.startswith("error: ") or EXCEPTION_LINE_PATTERN.match(line):
            return line.removeprefix("error: ")
    return None


def find_stop_message(log_lines: list[str]) -> str | None:
    """Return the line in ``log_lines`` that reports a stop before the budget, if there is one."""
    return next((line for line in log_lines if line.startswith(STOP_MESSAGE_PREFIX)), None)


def call_and_report_failure(function: Callable[[], int]) -> int:
    """Return the exit code of ``function``, and send the cause of any exception to the launcher.

    A :class:`RunError` or a failed allocation is printed as one line and gives exit code 1. Other exceptions
    propagate.
    """
    descriptor = os.environ.pop(CAUSE_DESCRIPTOR_VARIABLE, None)  # child processes do not inherit the pipe
    try:
        return function()
    except Exception as error:
        if descriptor:
            with suppress(BrokenPipeError):  # the launcher was killed
                os.write(int(descriptor), format_cause(error).encode(errors="replace"))
        if not (isinstance(error, RunError) or is_out_of_memory(error)):
            raise
        print(f"error: {format_cause(error)}", file=sys.stderr)
        return 1
