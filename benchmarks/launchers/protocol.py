"""The interface through which ``benchmarks.run`` trains the runs of a suite."""

from collections.abc import Sequence
from typing import Protocol

from benchmarks.config.lightning_cli import ValidatedRun
from benchmarks.launchers.jobs import Run


class Launcher(Protocol):
    """Starts training processes and waits for them. The methods are called once each, in this order.

    Attributes:
        is_local: Whether the runs train on this machine, so that its hardware limits apply to them.
        interrupt_message: The message to print after a stop signal.
        failed_runs: The runs that have failed.
        failure_causes: The cause of each of their failures, by run name.
        received_signal: The signal that interrupted :meth:`launch_runs`, or None.
    """

    is_local: bool
    interrupt_message: str
    failed_runs: list[Run]
    failure_causes: dict[str, str]
    received_signal: int | None

    def count_local_workers(self, run_count: int) -> int | None:
        """Return how many of ``run_count`` runs must fit on this machine at once. None if they are remote."""

    def resolve_concurrency(self, validated_runs: Sequence[ValidatedRun], run_count: int) -> int:
        """Set and return the limit on concurrent runs, for ``run_count`` runs of ``validated_runs``."""

    def validate_runs(self, runs: Sequence[Run]) -> None:
        """Raise ``UserError`` if ``runs`` cannot be launched. No file is written and no run is started."""

    def launch_runs(self, runs: Sequence[Run]) -> None:
        """Train ``runs`` and print each outcome. Return when all have ended, or after a stop signal."""
