"""The records of a report as a DataFrame, for analysis in Python."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from benchmarks.reporting.grouping import group_by_section
from benchmarks.reporting.records import read_records

COLUMNS = ["method", "variant", "task", "seed", "steps", "score", "status", "path"]


def load_results(paths: Sequence[Path]) -> pd.DataFrame:
    """Return one row for each run below ``paths`` and each row of a score file in ``paths``.

    Columns:
        method: The preset that the run used, or the method column of a score file.
        variant: The name in the report. Runs whose settings differ have different variants.
        task: The canonical task name.
        seed: An integer, unless a score file uses run ids, in which case all seeds are strings.
        steps: The budget in environment steps, or NA if it is unknown.
        score: The raw final score, or NaN if there is none.
        status: ``finished``, or the reason why there is no score.
        path: The absolute path of the run directory or score file.
    """
    records = read_records(paths)
    # A run that has not started has no config, so it takes the preset of another run of its variant.
    presets = {record.method: record.settings["method"] for record in records if record.settings}
    method_by_location = {
        record.location: record.method
        if record.line_number
        else record.settings.get("method", presets.get(record.method, record.method))
        for record in records
    }
    has_integer_seeds = all(record.seed.isdecimal() for record in records)
    rows = [
        (
            method_by_location[record.location],
            record.method,
            record.task,
            int(record.seed) if has_integer_seeds else record.seed,
            record.steps,
            record.score,
            record.status,
            str(record.source),
        )
        for group in group_by_section(records).values()
        for record in group
    ]
    results = pd.DataFrame(rows, columns=COLUMNS).astype({"steps": "Int64", "score": float})
    return results.sort_values(["method", "variant", "task", "steps", "seed"], ignore_index=True)
