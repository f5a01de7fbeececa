"""Parses the fields of a score file: scores, budgets and seeds. Ambiguous values raise ``FieldError``."""

import re
from collections.abc import Mapping

MAX_MAGNITUDE = 1e100
"""Larger scores would overflow float64 in a variance."""

MISSING_VALUES = {"", "-", "–", "—", "nan", "na", "n/a", "#n/a", "none", "null"}
BUDGET_MULTIPLIERS = {"k": 10**3, "m": 10**6}
SUMMARY_LABEL = re.compile(
    r"(?i)(mean|average|avg|median|iqm|std|stdd?ev|sd|sem?|stderr|var|variance|min|max|best|sum|total|overall"
    r"|all|ci)(?![^\W_])"
)
INTEGER_SEED = re.compile(r"0*([0-9]{1,100})(?:[.,]0*)?")
NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group_mark} '’][0-9]{{3}})+)(?:[{decimal_mark}][0-9]*)?"
        rf"|[{decimal_mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )
    for decimal_mark, group_mark in (".,", ",.")
}
TO_FLOAT_SYNTAX = {".": str.maketrans("", "", ", '’"), ",": str.maketrans(",", ".", ". '’")}


class FieldError(ValueError):
    """An invalid value on ``line_number``. The reader adds the path to the message."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(f"line {line_number}: {message}")


def parse_number(text: str, decimal_mark: str) -> float | None:
    """Return the value of ``text``, or None if it is not a number with this ``decimal_mark``."""
    text = text.replace("−", "-")
    if not NUMBER_PATTERNS[decimal_mark].fullmatch(text):
        return None
    return float(text.translate(TO_FLOAT_SYNTAX[decimal_mark]))


def infer_decimal_mark(scores_by_line: Mapping[int, str], delimiter: str) -> str | None:
    """Return the decimal mark of a file's scores, or None if no score has one.

    A score such as ``12,5`` or ``1,200.5`` is valid with one mark only, and so determines how ``1,200`` is
    read. Without such a score, only the conventional ``1.200`` of a comma- or tab-separated file is accepted.
    """
    ambiguous: dict[int, str] = {}
    for line_number, text in scores_by_line.items():
        if "." in text or "," in text:
            valid_marks = [mark for mark in ".," if parse_number(text, mark) is not None]
            if len(valid_marks) == 1:
                return valid_marks[0]
            if valid_marks:
                ambiguous[line_number] = text
    has_integers = any(text.lstrip("-").isdecimal() for text in scores_by_line.values())
    point_is_conventional = delimiter == "," or (delimiter == "\t" and not has_integers)
    for line_number, text in ambiguous.items():
        if "," in text or not point_is_conventional:
            digits = re.sub("[.,]", "", text)
            raise FieldError(
                line_number,
                f"the score {text!r} may have a decimal mark or a thousands separator. "
                f"Write {text}0 or {digits}.",
            )
    return "." if ambiguous else None


def parse_score(text: str, decimal_mark: str | None, line_number: int) -> float | None:
    """Return the score, or None if the field marks it as missing."""
    if text.lower() in MISSING_VALUES:
        return None
    score = parse_number(text, decimal_mark or ".")
    if score is None:
        example = f"1234{decimal_mark or '.'}5"
        raise FieldError(line_number, f"the score {text!r} is not a number in this file's format, {example}.")
    if abs(score) > MAX_MAGNITUDE:
        raise FieldError(line_number, f"the score {text!r} exceeds the maximum magnitude, {MAX_MAGNITUDE}.")
    return score


def parse_budget(text: str, decimal_mark: str | None, line_number: int) -> int:
    """Return a positive number of environment steps, written as ``100000``, ``1e5`` or ``100k``."""
    multiplier = BUDGET_MULTIPLIERS.get(text[-1:].lower(), 1)
    digits = text if multiplier == 1 else text[:-1].rstrip()
    values = [parse_number(digits, mark) for mark in decimal_mark or ".,"]
    # A budget is an integer, so the separator in 100,000 groups digits unless it is the decimal mark.
    choose = max if multiplier == 1 else min
    budget = round(multiplier * choose((value for value in values if value is not None), default=0.0), 6)
    if not (1 <= budget < 2**53 and budget.is_integer()):
        raise FieldError(line_number, f"the budget {text!r} is not a positive integer such as 100000.")
    return int(budget)


def parse_seeds(seeds_by_line: Mapping[int, str]) -> dict[int, str]:
    """Return each line's seed in canonical form. A seed is an integer or a run id, never a summary label."""
    canonical = {
        text: match[1] if (match := INTEGER_SEED.fullmatch(text)) else text.lower()
        for text in set(seeds_by_line.values())
    }
    has_integers = any(seed.isdecimal() for seed in canonical.values())
    invalid = {
        text
        for text, seed in canonical.items()
        if not seed.isdecimal()
        and (
            SUMMARY_LABEL.match(seed)
            or re.fullmatch(r"[0-9]*[.,][0-9]+", seed)
            or (has_integers and not re.search("[0-9]", seed))
        )
    }
    for line_number, text in seeds_by_line.items():
        if text in invalid:
            raise FieldError(line_number, f"{text!r} is not a seed. Each row must be one run, not a summary.")
    return {line_number: canonical[text] for line_number, text in seeds_by_line.items()}
