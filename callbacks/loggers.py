"""The logger that writes ``metrics.csv``."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from datamodules import ReplayDataModule
from datamodules.runtime.files import add_path_to_os_errors, write_text_atomic

STEP_COLUMN = "env_steps"


class MetricsFile(Logger):
    """A CSV logger with one row per logged environment step. Lightning's loses its rows on a resume."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.pending_rows: dict[int, dict[str, Any]] = {}
        self.columns = [STEP_COLUMN]
        self.last_step = -1
        self.datamodule: ReplayDataModule | None = None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing: the settings are stored in ``config.yaml``."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.datamodule:  # Lightning's callbacks pass their batch index as the step
            step = self.datamodule.env_steps
        assert step is not None
        self.pending_rows.setdefault(step, {STEP_COLUMN: step}).update(metrics)

    def save(self) -> None:
        for step, row in self.pending_rows.items():
            if step > self.last_step and row.keys() <= set(self.columns):
                with add_path_to_os_errors(self.path), self.path.open("a", newline="") as file:
                    csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
            else:
                rows = self.read_rows()
                self._write_rows(rows | {step: rows.get(step, {}) | row})
            self.last_step = step
        self.pending_rows.clear()

    def attach_datamodule(self, datamodule: ReplayDataModule) -> None:
        """Continue the file at the current step of ``datamodule``, whose step each later row gets."""
        self.datamodule = datamodule
        self.truncate_after_step(datamodule.env_steps)

    @rank_zero_only
    def truncate_after_step(self, env_steps: int) -> None:
        """Delete the rows after ``env_steps``, which a resumed run writes again."""
        self._write_rows({step: row for step, row in self.read_rows().items() if step <= env_steps})
        self.last_step = env_steps

    def read_rows(self) -> dict[int, dict[str, Any]]:
        """Return the complete rows of the file by environment step. The values are strings."""
        # A crash may leave the last line incomplete.
        lines = self.path.read_text().split("\n")[:-1] if self.path.exists() else []
        return {int(row[STEP_COLUMN]): row for row in csv.DictReader(lines)}

    def _write_rows(self, rows: dict[int, dict[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([STEP_COLUMN, *(name for row in rows.values() for name in row)]))
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows.values())
        write_text_atomic(self.path, buffer.getvalue())
