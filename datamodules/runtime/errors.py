"""Errors that the user can fix. The commands print them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """An invalid setting or file, or an unmet system requirement. The message names the cause."""


class InvalidEnvOutputError(FloatingPointError):
    """An environment returned a non-finite or malformed value. It fails the run, like a non-finite loss."""


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> UserError:
    """Return the error for an unknown ``name`` of ``category``, suggesting the closest of ``valid_names``."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    matches = get_close_matches(name.lower(), names_by_lowercase, n=1, cutoff=0)
    hint = f" Did you mean '{names_by_lowercase[matches[0]]}'?" if matches else ""
    return UserError(f"Unknown {category} '{name}'.{hint}")


def validate_range(low: float, high: float = float("inf"), /, **settings: float | None) -> None:
    """Raise ``UserError`` if a value in ``settings`` is outside [``low``, ``high``]. None is accepted."""
    for name, value in settings.items():
        if value is not None and not low <= value <= high:
            expected_range = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
            raise UserError(f"{name} must be {expected_range}, not {value}.")
