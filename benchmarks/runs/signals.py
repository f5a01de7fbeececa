"""Signal handling during start-up. This module imports no library, so its handler is installed early."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

RANK_ZERO_PID_VARIABLE = "ROUNDTRIP_FIRST_RANK"
"""The variable with the process id of a node's first rank, which starts the others with its command."""


def is_worker_rank() -> bool:
    """Return whether Lightning has started this process from its node's first rank, which is alive."""
    started_by_rank_zero = os.environ.get(RANK_ZERO_PID_VARIABLE) == str(os.getppid())
    return started_by_rank_zero and os.environ.get("LOCAL_RANK", "0") != "0"


@contextmanager
def exit_on_stop_signal() -> Iterator[None]:
    """Exit with 128 + the signal number. Code with state to save installs its own handler inside this one."""
    with ExitStack() as cleanup:
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
            cleanup.callback(signal.signal, signal_number, signal.signal(signal_number, _exit_process))
        yield


def _exit_process(signal_number: int, frame: Any) -> None:
    # Rank 0 needs all ranks in order to save. SystemExit could be caught by a library that is being imported.
    if not is_worker_rank():
        os._exit(128 + signal_number)
