"""Suggests for a mistyped name only a replacement that would be accepted."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from datamodules.runtime.errors import UserError, make_unknown_name_error

MAX_CHECKED_CANDIDATES = 50


def make_checked_name_error(
    category: str, name: str, candidates: Iterable[str], validate_candidate: Callable[[str], Any]
) -> UserError:
    """Return the error for an unknown ``name`` of ``category``.

    It suggests the closest of ``candidates`` for which ``validate_candidate`` raises no ``UserError``.
    """
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    for match in get_close_matches(name.lower(), by_lowercase, n=MAX_CHECKED_CANDIDATES, cutoff=0):
        try:
            validate_candidate(by_lowercase[match])
        except UserError:
            continue
        return make_unknown_name_error(category, name, [by_lowercase[match]])
    return make_unknown_name_error(category, name, [])
