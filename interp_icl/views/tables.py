"""Tables as text, as JSON data and as CSV."""

import math
import numbers
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd


def visible(text: str) -> str:
    """Spell out line breaks and other control characters."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def label_text(label: Any) -> str:
    """A label, with no quotes around the text in a tuple."""
    if isinstance(label, tuple):
        return f"({', '.join(map(label_text, label))})"
    return str(label)


def cell_name(labels: Mapping[str, Any]) -> str:
    """One label from each axis, as in ``gpt2, layer 3``. A number would say nothing without its axis."""
    names = [
        f"{axis} {label}" if isinstance(label, numbers.Number) else label_text(label)
        for axis, label in labels.items()
    ]
    return ", ".join(names)


def cell_text(value: Any) -> str:
    """A cell for people to read."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return visible(label_text(value))


def as_text(frame: pd.DataFrame) -> str:
    """A table for a terminal."""
    text: str = frame.astype(object).map(cell_text).to_string(index=False)
    return text


def as_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """The rows as JSON data, with every digit. JSON has no NaN and no infinity, so those are None."""

    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return [{str(name): plain(value) for name, value in row.items()} for row in frame.to_dict("records")]


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write a table in which no text cell can be run as a spreadsheet formula."""

    def defuse(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    frame.map(defuse).rename(columns=defuse).to_csv(path, index=False, encoding="utf-8")
