"""Reads run directories and score files into one record type."""

import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import pandas as pd

from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.reporting.score_files import MAX_SCORE_ROWS, read_score_file
from benchmarks.reporting.state_task_names import (
    DMC_STATES,
    get_planned_task,
    get_reported_task,
    is_dmc_state_task,
)
from benchmarks.reporting.task_names import resolve_task_name
from benchmarks.runs.directory import RunDirectory, get_identity_config, read_planned_runs
from datamodules.envs.registry import find_benchmark_task
from datamodules.runtime.errors import UserError

MAX_DISTINCT_NAMES = 200
"""The maximum number of methods, and of tasks, in the score files of one report."""

BFLOAT16 = "model.bfloat16"
NUMERIC_SETTINGS = ("trainer.precision", BFLOAT16, "trainer.devices")
"""Settings that affect a score, whether or not they are part of a run's identity."""


@dataclass
class Record:
    """A run, or a row of a score file.

    Attributes:
        method: The method's name in the report. Only records with equal names are pooled.
        steps: The budget in environment steps, or None if it is unknown.
        status: ``finished``, or the reason why ``score`` is None.
        settings: The run's flattened identity config, without the seed. Empty for a row of a score file.
        preset: The run's copy of a user's preset files. None for a built-in method.
        scores: The mean return at each evaluation's environment step.
        line_number: The row's line in the score file ``source``. None if ``source`` is a run directory.
    """

    method: str
    task: str
    seed: str
    steps: int | None
    score: float | None
    status: str
    source: Path
    settings: Settings = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)
    episodes: int | None = None
    source_hash: str | None = None
    line_number: int | None = None
    preset: list[Settings] | None = None

    @property
    def location(self) -> str:
        return f"{self.source}, line {self.line_number}" if self.line_number else str(self.source)

    @property
    def family(self) -> str | None:
        match = find_benchmark_task(self.task)
        return match[0].family if match else DMC_STATES if is_dmc_state_task(self.task) else None

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """The rows of metrics.csv up to ``steps``, indexed by environment step. Empty without that file."""
        path = self.source / "metrics.csv"
        # A running process may have written only part of the last line.
        complete_lines = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
        try:
            return pd.read_csv(
                io.BytesIO(complete_lines or b"env_steps"), index_col="env_steps", dtype=float
            ).loc[: self.steps]
        except ValueError as error:
            raise UserError(f"{path} is malformed: {error}") from None


def group_records[Key: Hashable](
    records: Iterable[Record], get_key: Callable[[Record], Key]
) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record)].append(record)
    return dict(groups)


def read_records(paths: Sequence[Path]) -> list[Record]:
    """Return the rows of the score files in ``paths``, then the started and planned runs below the rest."""
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    runs: dict[Path, Record] = {}
    planned: dict[Path, int] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist.")
        has_runs = False
        for directory_name, _, file_names in os.walk(path):
            directory = Path(directory_name)
            if budgets := read_planned_runs(directory):
                planned, has_runs = planned | budgets, True
            if "config.yaml" in file_names and re.fullmatch(r"seed\d+", directory.name):
                runs[directory], has_runs = _read_run(RunDirectory(directory)), True
        if not (has_runs or path.is_file()):
            raise UserError(f"{path} contains no runs or scores. Pass a score file by its own path.")

    task_by_directory_name = {directory.parent.name: run.task for directory, run in runs.items()}
    started_runs = group_records(runs.values(), lambda run: run.source.parents[1])
    for directory, steps in planned.items():
        if directory not in runs:
            method, task, seed = directory.parts[-3:]
            task, seed = task_by_directory_name.get(task, task), seed.removeprefix("seed")
            started_tasks = {run.task for run in started_runs.get(directory.parents[1], [])}
            task = get_planned_task(task, method, started_tasks)
            runs[directory] = Record(method, task, seed, steps, None, "not started", directory)
    return _read_score_files([path for path in paths if path.is_file()]) + [runs[key] for key in sorted(runs)]


def _read_score_files(paths: list[Path]) -> list[Record]:
    """Read ``paths`` as one table. Names that differ only in letter case take the first one's spelling."""
    spellings: dict[str, dict[str, str]] = defaultdict(dict)

    @cache
    def get_canonical_name(column: str, name: str) -> str:
        if column == "task":
            name = resolve_task_name(unicodedata.normalize("NFKC", name)) or name
        name = spellings[column].setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if len(spellings[column]) > MAX_DISTINCT_NAMES:
            raise UserError(f"The score files exceed the maximum of {MAX_DISTINCT_NAMES} {column}s.")
        return name

    records: list[Record] = []
    for path in paths:
        if not (rows := read_score_file(path)):
            raise UserError(f"{path} contains no runs or scores.")
        if len(records) + len(rows) > MAX_SCORE_ROWS:
            raise UserError(f"With {path}, the score files exceed the maximum of {MAX_SCORE_ROWS:,} rows.")
        records += [
            Record(
                method=get_canonical_name("method", row.method),
                task=get_canonical_name("task", row.task),
                seed=row.seed,
                steps=row.steps,
                score=row.score,
                status="without a score" if row.score is None else "finished",
                source=path,
                line_number=row.line_number,
            )
            for row in rows
        ]
    return records


def _read_run(run_directory: RunDirectory) -> Record:
    settings, result = run_directory.read_config(), run_directory.read_result() or {}
    try:
        status = result.get("status", "unfinished")
        is_finished = status == "finished"
        # Format 1 stored a NaN score if only the evaluation received a NaN reward.
        has_score = is_finished and result["score"] is not None and math.isfinite(result["score"])
        numeric_settings = {
            key: value for key, value in flatten_settings(settings).items() if key in NUMERIC_SETTINGS
        }
        if is_finished and BFLOAT16 in numeric_settings:  # a CPU, or a fallback, trains in float32
            used_in_format_1 = numeric_settings[BFLOAT16] and result.get("device") != "cpu"
            numeric_settings[BFLOAT16] = result.get("acceleration", {}).get("bfloat16", used_in_format_1)
        return Record(
            method=settings["variant"] or settings["method"],
            task=get_reported_task(settings),
            seed=str(settings["seed"]),
            # While a run is being extended, its previous result remains valid.
            steps=result["env_steps"] if is_finished else settings["steps"],
            score=result["score"] if has_score else None,
            status="without a score" if is_finished and not has_score else status,
            source=run_directory.path,
            settings={key: value for key, value in get_identity_config(settings).items() if key != "seed"}
            | numeric_settings,
            scores={
                evaluation["env_steps"]: math.fsum(evaluation["returns"]) / len(evaluation["returns"])
                for evaluation in result.get("evaluations", [])
                if all(value is not None and math.isfinite(value) for value in evaluation["returns"])
            },
            episodes=settings["evaluation"]["episodes"],
            source_hash=result["versions"]["source_sha256"] if is_finished else None,
            preset=settings.get("preset"),
        )
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"{run_directory.path} has an invalid config.yaml or result.json: {error!r}."
        ) from None
