"""Rows of a result's table as plain sentences. Every verdict here rests on a paired difference."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

_MOST_NAMED = 5


def number(value: float) -> str:
    """Three digits, and no exponent for a large one."""
    return f"{value:z.3g}" if abs(value) < 1000 else f"{value:z.0f}"


def ranged(mean: float, low: float, high: float) -> str:
    """As ``0.5 [0.41, 0.62]``. An unknown interval is left out."""
    if math.isnan(low) or low == high:
        return number(mean)
    return f"{number(mean)} [{number(low)}, {number(high)}]"


def with_interval(row: Mapping[str, Any], name: str = "mean") -> str:
    """A column, with ``name_low`` and ``name_high`` or else with ``low`` and ``high``."""
    prefix = f"{name}_" if f"{name}_low" in row else ""
    return ranged(row[name], row[f"{prefix}low"], row[f"{prefix}high"])


def direction(low: float, high: float) -> str:
    """Of a paired difference."""
    if math.isnan(low):
        return "untested, for lack of an interval,"
    if low > 0:
        return "clearly higher"
    return "clearly lower" if high < 0 else "not clearly different"


def series_text(items: Sequence[str], separator: str = ",") -> str:
    """As ``a, b and c``."""
    *earlier, last = items
    if not earlier:
        return last
    return f"{f'{separator} '.join(earlier)}{separator if separator != ',' else ''} and {last}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def levels(subject: str, rows: pd.DataFrame, mean: str = "mean") -> str:
    """The mean of each row, which the index names."""
    known = rows.dropna(subset=mean)
    items = [
        f"{with_interval(row, mean)} for {name!r}" for name, row in known.head(_MOST_NAMED + 1).iterrows()
    ]
    return f"{subject} is {series_text(items) if items else 'undefined'}.{_left_out(len(known) - len(items))}"


def _left_out(count: int) -> str:
    return f" The table has {count:,} more." if count else ""


def against_base(subject: str, rows: pd.DataFrame, base: str | None, mean: str = "mean") -> str:
    """The ``base`` row, and how the first few other rows differ from it. The index names the rows."""
    if base not in rows.index or "difference" not in rows:
        return levels(subject, rows, mean)
    others = rows.dropna(subset="difference")
    if others.empty:
        return levels(subject, rows, mean)
    first = levels(subject, rows.loc[[base]], mean)
    clauses = [
        f"{direction(row['difference_low'], row['difference_high'])} for {name!r}, at {number(row[mean])} "
        f"(difference {with_interval(row, 'difference')})"
        for name, row in others.head(_MOST_NAMED).iterrows()
    ]
    return f"{first} It is {series_text(clauses, ';')}.{_left_out(len(others) - len(clauses))}"
