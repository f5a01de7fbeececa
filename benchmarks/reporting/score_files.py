"""Reads a score file, which is delimited text with one row per run, using the ``csv`` module."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.reporting.score_fields import (
    MISSING_VALUES,
    SUMMARY_LABEL,
    FieldError,
    infer_decimal_mark,
    parse_budget,
    parse_score,
    parse_seeds,
)
from datamodules.runtime.errors import UserError

MAX_SCORE_ROWS = 250_000
MAX_FILE_BYTES = 100_000_000
MAX_HEADER_LINE = 100
DELIMITERS = ",;\t|"

# Column names are matched in lower case, without spaces and punctuation.
REQUIRED_COLUMNS = {
    "method": ["method"],
    "task": ["task", "game"],
    "seed": ["seed", "run"],
    "score": ["score"],
}
COUNT_PREFIX = "(total|num|max|env|environment|time|global|train|training)*"
BUDGET_COLUMNS = ("steps|envsteps", f"{COUNT_PREFIX}(steps?|budget)")
"""In order of precedence."""
OTHER_UNIT_COLUMN = f"{COUNT_PREFIX}(agentsteps?|(game)?frames?|interactions|samples)"
TEXT_COLUMN = r".*(notes?|comments?|remarks?|description|info)"
SPLIT_NUMBERS = {
    "score": r"[-+−]?([0-9]+,[0-9]+|[0-9]{1,3},[0-9]{3}\.[0-9]+)",
    "steps": r"[0-9]{1,3},[0-9]{3}",
}


class ScoreRow(NamedTuple):
    line_number: int
    method: str
    task: str
    seed: str
    score: float | None
    steps: int | None


class Header(NamedTuple):
    """The header row. ``indices`` maps the required columns, and ``steps`` if present, to field indices."""

    line_number: int
    delimiter: str
    names: list[str]
    indices: dict[str, int]

    def is_data_line(self, line: str) -> bool:
        """Return whether the physical ``line`` has every required field and a numeric score."""
        fields = line.split(self.delimiter)
        return len(fields) > max(self.indices[name] for name in REQUIRED_COLUMNS) and bool(
            re.fullmatch(r'[\s"]*[-+−]?[.,]?[0-9][-+0-9.,eE]*[\s"]*', fields[self.indices["score"]])
        )


def read_score_file(path: Path) -> list[ScoreRow]:
    """Return the rows of ``path``. Raise ``UserError`` naming the line if one is malformed or ambiguous."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} exceeds the maximum size of a score file, {MAX_FILE_BYTES:,} bytes.")
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not CSV text in UTF-8. In Excel, save it as 'CSV UTF-8'.") from None
    if not any(map(str.strip, lines)):
        return []
    try:
        header = _find_header(lines)
        rows = dict(_split_rows(lines, header))
        _validate_field_counts(rows, header)
        for column in SPLIT_NUMBERS:
            if header.delimiter == "," and column in header.indices:
                _reject_split_numbers(rows, header, column)
        return _parse_rows(rows, header)
    except FieldError as error:
        raise UserError(f"{path}, {error}") from None


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _find_header(lines: list[str]) -> Header:
    """Return the first line that, with one of ``DELIMITERS``, has the most required column names."""
    candidates = []
    for line_number, line in enumerate(lines[:MAX_HEADER_LINE], 1):
        for delimiter in DELIMITERS:
            fields = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            names = [_normalize_column_name(field) for field in fields]
            match_count = sum(not set(names).isdisjoint(aliases) for aliases in REQUIRED_COLUMNS.values())
            candidates.append(((match_count, any(names)), line_number, delimiter, names))
    _, line_number, delimiter, names = max(candidates, key=lambda candidate: candidate[0])

    def find_columns(pattern: str) -> list[int]:
        return [index for index, name in enumerate(names) if re.fullmatch(pattern, name)]

    def make_column_error(expected: str) -> FieldError:
        return FieldError(
            line_number, f"{expected}, and the header is {lines[line_number - 1].strip()[:200]!r}."
        )

    indices = {}
    for column, aliases in REQUIRED_COLUMNS.items():
        if len(matches := find_columns("|".join(aliases))) != 1:
            raise make_column_error(f"the file needs one column named {' or '.join(aliases)}")
        indices[column] = matches[0]
    if matches := next(filter(None, map(find_columns, BUDGET_COLUMNS)), []):
        if len(matches) > 1:
            raise make_column_error("the file needs at most one column for the budget, named steps")
        indices["steps"] = matches[0]
    elif find_columns(OTHER_UNIT_COLUMN):
        raise make_column_error("the budget must be in environment steps, in a column named steps")

    header = Header(line_number, delimiter, names, indices)
    for title_line_number, line in enumerate(lines[: line_number - 1], 1):
        if header.is_data_line(line):
            raise FieldError(title_line_number, f"this row precedes the header, on line {line_number}.")
    return header


def _split_rows(lines: list[str], header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the fields of each row below the header, except empty rows."""
    reader = csv.reader(
        lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    line_number, row_count = header.line_number + 1, 0
    try:
        for fields in reader:
            last_line_number = header.line_number + reader.line_num
            if (
                last_line_number > line_number
                and sum(map(header.is_data_line, lines[line_number - 1 : last_line_number])) > 1
            ):
                raise FieldError(
                    line_number, f"a quoted field encloses the rows up to line {last_line_number}."
                )
            fields = [" ".join(field.split()) for field in fields]
            # Concatenated files repeat the header.
            is_header = "score" in "".join(fields).lower() and header.names == [
                *map(_normalize_column_name, fields)
            ]
            if any(fields) and not is_header:
                if (row_count := row_count + 1) > MAX_SCORE_ROWS:
                    raise FieldError(line_number, f"the file exceeds the maximum of {MAX_SCORE_ROWS:,} rows.")
                yield line_number, fields
            line_number = last_line_number + 1
    except csv.Error as error:
        raise FieldError(line_number, f"malformed CSV ({error}). Check the quotes in this row.") from None


def _validate_field_counts(rows: dict[int, list[str]], header: Header) -> None:
    """Reject rows whose fields are shifted, usually by an unquoted comma inside a number."""
    column_count = 1 + max(index for index, name in enumerate(header.names) if name)
    for line_number, fields in rows.items():
        if any(fields[column_count:]):
            raise FieldError(
                line_number, "the row has more fields than the header. Is there a comma in a number?"
            )
    if rows and "" in header.names[:column_count] and max(map(len, rows.values())) < column_count:
        raise FieldError(
            header.line_number, "the header has an unnamed column, and more fields than any row."
        )


def _reject_split_numbers(rows: dict[int, list[str]], header: Header, column: str) -> None:
    """Reject a number in ``column`` whose digits after an unquoted comma fill the next, optional column.

    The field count of such a row is valid, so the evidence is that the next field does not fit its column.
    """
    index = header.indices[column]
    if index + 1 == len(header.names) or any(header.indices[name] == index + 1 for name in REQUIRED_COLUMNS):
        return
    filled_rows = {number: fields for number, fields in rows.items() if len(fields) > index and fields[index]}
    next_fields = {
        number: fields[index + 1] for number, fields in filled_rows.items() if len(fields) > index + 1
    }
    is_column_irregular = len(next_fields) < len(filled_rows) or (
        index + 1 != header.indices.get("steps")
        and any(
            text.lower() not in MISSING_VALUES and not re.match(r"[-+.]?[0-9]", text)
            for text in next_fields.values()
        )
    )
    max_field_count = max(len(header.names), min(map(len, filled_rows.values()), default=0))
    text_indices = {
        later_index
        for later_index, name in enumerate(header.names)
        if later_index > index and re.fullmatch(TEXT_COLUMN, name)
    }
    for line_number, next_field in next_fields.items():
        fields = rows[line_number]
        if re.fullmatch(SPLIT_NUMBERS[column], joined := f"{fields[index]},{next_field}") and (
            is_column_irregular
            or len(fields) > max_field_count
            or re.match("0[0-9]", next_field)
            or any(
                re.fullmatch("[0-9.]+", fields[later_index])
                for later_index in text_indices
                if later_index < len(fields)
            )
        ):
            raise FieldError(
                line_number,
                f"{joined!r} may be one number that a comma splits into two fields. Write it without a comma "
                f"or, if the {column} value is {fields[index]}, write {fields[index]}.0.",
            )


def _parse_rows(rows: dict[int, list[str]], header: Header) -> list[ScoreRow]:
    columns = {
        name: {number: fields[index] if index < len(fields) else "" for number, fields in rows.items()}
        for name, index in header.indices.items()
    }
    for name in ("method", "task", "seed"):
        for line_number, text in columns[name].items():
            if not text:
                raise FieldError(line_number, f"the row has no {name}.")
    for line_number, text in columns["task"].items():
        if SUMMARY_LABEL.fullmatch(text):
            raise FieldError(line_number, f"{text!r} is not a task. Each row must be one run, not a summary.")

    seeds = parse_seeds(columns["seed"])
    decimal_mark = infer_decimal_mark(columns["score"], header.delimiter)
    budget_fields = columns.get("steps", {})
    has_budgets = any(budget_fields.values())
    budgets: dict[str, int] = {}
    parsed_rows = []
    for line_number in rows:
        score = parse_score(columns["score"][line_number], decimal_mark, line_number)
        budget_field = budget_fields.get(line_number, "")
        if has_budgets and budget_field not in budgets and (budget_field or score is not None):
            budgets[budget_field] = parse_budget(budget_field, decimal_mark, line_number)
        method, task = columns["method"][line_number], columns["task"][line_number]
        parsed_rows.append(
            ScoreRow(line_number, method, task, seeds[line_number], score, budgets.get(budget_field))
        )
    return parsed_rows
