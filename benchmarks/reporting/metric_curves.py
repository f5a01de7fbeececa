"""The logged metrics of runs as a DataFrame, for analysis in Python."""

from pathlib import Path

import pandas as pd

from benchmarks.reporting.records import Record

KEY_COLUMNS = ["method", "variant", "task", "seed"]


def read_metric_curves(results: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the ``metrics.csv`` of each run in ``results``, labeled with ``KEY_COLUMNS``."""
    frames = []
    for row in results.to_dict("records"):
        steps = None if pd.isna(row["steps"]) else row["steps"]
        record = Record(
            row["variant"], row["task"], str(row["seed"]), steps, None, row["status"], Path(row["path"])
        )
        if not record.metrics.empty:
            labels = {column: row[column] for column in KEY_COLUMNS}
            metrics = record.metrics.reset_index().astype({"env_steps": int})
            frames.append(metrics.assign(**labels)[[*KEY_COLUMNS, *metrics.columns]])
    if not frames:
        return pd.DataFrame(columns=[*KEY_COLUMNS, "env_steps", "eval/return"])
    return pd.concat(frames, ignore_index=True)
