"""The options of a report. Importing this module loads only the standard library."""

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

BoldScope = Literal["all", "own", "none"]
Scale = Literal["fraction", "paper"]


@dataclass(frozen=True)
class ReportOptions:
    """Selects, names and formats the contents of a report.

    Args:
        methods: The methods to report, in this order, as names or glob patterns such as ``spr-*``. If empty,
            all methods are reported in alphabetical order.
        exclude: The methods to omit, as names or glob patterns. It takes precedence over ``methods``.
        names: Display names of methods and tasks, by name or glob pattern, such as ``{playvirtual: Ours}``.
        published: The published methods to show in the score tables, in this order, as names or glob
            patterns. An empty list shows none.
        bold: The scores among which the best is bold: ``all`` includes published methods, ``own`` excludes
            them, and ``none`` disables bold. Human and Random are never bold.
        scale: The scale of all normalized scores in tables and figures. With ``fraction``, 1 is the human
            score on Atari and a return of 1,000 on DMC. With ``paper``, Atari and MuJoCo are in percent, and
            DMC is the raw return. summary.csv always uses ``fraction``.
        score_ranges: The returns that normalize to 0 and 1 in the MuJoCo aggregate, by task, such as
            ``{hopper: [0, 3500]}``. The range of any other task is computed from the runs in the report.
    """

    methods: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    published: list[str] = field(default_factory=lambda: ["*"])
    bold: BoldScope = "all"
    scale: Scale = "fraction"
    score_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if message := self._find_error():
            from datamodules.runtime.errors import UserError  # its package imports PyTorch

            raise UserError(message)

    def _find_error(self) -> str | None:
        """Return the error message for the first invalid option, or None if all are valid."""
        for option, choices in ("bold", get_args(BoldScope)), ("scale", get_args(Scale)):
            if (value := getattr(self, option)) not in choices:
                return f"{option} must be one of {', '.join(choices)}, not {value!r}."
        for option in ("methods", "exclude", "published"):
            value = getattr(self, option)
            if not isinstance(value, list | tuple) or not all(map(_is_name, value)):
                return f"{option} must be a list of names such as [spr, 'bmpo*'], not {value!r}."
        if not isinstance(self.names, dict) or not all(map(_is_name, [*self.names, *self.names.values()])):
            return f"names must map names to non-empty strings, as in {{spr: SPR}}, not {self.names!r}."
        if not isinstance(self.score_ranges, dict) or not all(map(_is_range, self.score_ranges.values())):
            return (
                "score_ranges must map tasks to finite [low, high] with low < high, as in "
                f"{{hopper: [0, 3500]}}, not {self.score_ranges!r}."
            )
        return None


def _is_name(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_range(value: object) -> bool:
    match value:
        case [int() | float() as low, int() | float() as high]:
            return -math.inf < low < high < math.inf
    return False
