"""Temporary changes to PyTorch's flags and to the thread-local settings of this package."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def override_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set the attribute ``name`` of ``owner`` to ``value`` within the block, and restore it afterwards.

    An attribute that already equals ``value`` is never assigned. So blocks that overlap in two threads leave
    a process-wide flag at its original value, in whichever order they exit.
    """
    previous_value = getattr(owner, name)
    if previous_value == value:
        yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)
