"""The format-independent representation of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MINUS_SIGN = "−"
PUBLISHED_SUFFIX = " (published)"


class Number(NamedTuple):
    """A numeric table entry, with an optional interval or standard deviation. ``is_best`` makes it bold."""

    value: float
    low: float | None = None
    high: float | None = None
    std: float | None = None
    digits: int = 1
    is_best: bool = False

    def __str__(self) -> str:
        return self.format_value() + self.format_uncertainty()

    def format_value(self) -> str:
        return self._format_number(self.value)

    def format_uncertainty(self) -> str:
        """Return the standard deviation or the interval with a leading space, or an empty string."""
        if self.low is not None and self.high is not None:
            return f" [{self._format_number(self.low)}, {self._format_number(self.high)}]"
        return "" if self.std is None else f" ± {self._format_number(self.std)}"

    def _format_number(self, number: float) -> str:
        return f"{number:z.{self.digits}f}".replace("-", MINUS_SIGN)


class SettingValue(NamedTuple):
    """A value from a run's config, displayed as in YAML."""

    value: Any

    def __str__(self) -> str:
        match self.value:
            case None:
                return "null"
            case bool():
                return str(self.value).lower()
            case int() | float():
                return str(self.value).replace("-", MINUS_SIGN)
            case list() | tuple():
                return f"[{', '.join(str(SettingValue(item)) for item in self.value)}]"
        return str(self.value)


Entry = str | Number | SettingValue | None


@dataclass
class Table:
    """A table whose first column holds the row labels.

    Attributes:
        name: The stem of its file names and LaTeX label.
        separator_indices: The indices of the ``rows`` that have a horizontal rule above them.
        published_column_count: The number of columns, after the first, that hold published scores.
        is_collapsed: Whether the HTML page initially hides the table.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[Entry]]
    separator_indices: list[int] = field(default_factory=list)
    published_column_count: int = 0
    is_collapsed: bool = False

    @property
    def rows_with_header(self) -> list[Sequence[Entry]]:
        return [self.header, *self.rows]


def mark_best(entries: Sequence[Number | None], is_lower_better: bool = False) -> list[Number | None]:
    """Set ``is_best`` on the best of ``entries`` and on those that equal it at the displayed precision.

    Nothing is marked if there are fewer than two numbers.
    """
    numbers = [entry for entry in entries if entry is not None]
    if len(numbers) < 2:
        return list(entries)
    best = (min if is_lower_better else max)(numbers, key=lambda number: number.value).value
    digits = max(number.digits for number in numbers)
    return [
        entry and entry._replace(is_best=f"{entry.value:z.{digits}f}" == f"{best:z.{digits}f}")
        for entry in entries
    ]
