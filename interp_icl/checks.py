"""Argument checks shared by every layer, so that their messages read alike."""

import numbers
import operator
from collections.abc import Collection
from typing import Any

MAX_RESULT = 2_000_000_000
MAX_SEED = 2**62


def one_of(name: str, value: Any, allowed: Collection[str]) -> None:
    """Refuse a value that is not among the allowed names."""
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"Unknown {name} {value!r}. Choose from: {', '.join(allowed)}.")


def whole_number(name: str, value: Any, low: int, high: int | None = None) -> int:
    """Return ``value`` as an int, refusing anything else and anything outside ``low..high``."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(f"{name} must be a whole number, not {value!r}.") from None
    if number < low or (high is not None and number > high):
        bounds = f"at least {low}" if high is None else f"between {low} and {high:,}"
        raise ValueError(f"{name} must be {bounds}, not {number:,}.")
    return number


def positive(name: str, value: Any) -> float:
    """Return ``value`` as a float, refusing anything but a finite number above zero."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < float("inf"):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def not_negative(name: str, value: Any) -> float:
    """Return ``value`` as a float, refusing anything but a finite number from zero up."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < float("inf"):
        raise ValueError(f"{name} must be zero or a positive number, not {value!r}.")
    return float(value)


def check_result_size(numbers: int) -> None:
    """Refuse a result that would not fit in memory, before the work."""
    if numbers > MAX_RESULT:
        raise ValueError(
            f"That result would hold {numbers:,} numbers, and the limit is {MAX_RESULT:,}. "
            "Use fewer prompts, heads or layers."
        )


def check_limit(what: str, count: int, limit: int, advice: str) -> None:
    """Refuse a job that is far too large, before any of it is done."""
    if count > limit:
        raise ValueError(f"That would take {count:,} {what}, and the limit is {limit:,}. {advice}")
