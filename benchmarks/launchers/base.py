"""The state and the reporting that all launchers share."""

from typing import Any

from benchmarks.launchers.jobs import Run
from benchmarks.launchers.protocol import Launcher
from callbacks.progress import ProgressDisplay


class BaseLauncher(Launcher):
    """Records failures and stop signals, and prints the status of each run."""

    def __init__(self) -> None:
        self.failed_runs: list[Run] = []
        self.failure_causes: dict[str, str] = {}
        self.received_signal: int | None = None

    def _handle_stop_signal(self, signal_number: int, frame: Any) -> None:
        self.received_signal = signal_number

    def _poll_new_runs(self) -> list[Run]:
        """Return the runs to add to the current ``launch_runs`` call. A hyperparameter search has some."""
        return []

    def _report_failure(self, run: Run, cause: str) -> None:
        self.failed_runs.append(run)
        self.failure_causes[run.run_directory.name] = cause
        self._print_message(run, f"failed: {cause}")

    @staticmethod
    def _print_message(run: Run, message: str) -> None:
        print(f"{run.run_directory.name}: {message}", flush=True)

    @staticmethod
    def _show_status(run: Run, display: ProgressDisplay) -> None:
        if status := run.run_directory.read_status():
            display.show_status(run.run_directory.name, status)
