"""Which columns of a table to read.

One rule decides: a table is read unasked only if its columns have names that are known here.
"""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from interp_icl.tasks.files.cells import Row, column_key

INPUTS = "input", "text", "sentence", "question", "prompt", "source", "subject", "x"
OUTPUTS = "output", "label", "answer", "completion", "target", "response", "object", "y"
CONTRAST = {
    "clean": ("clean",),
    "corrupted": ("corrupted", "corrupt"),
    "answer": ("answer", "label", "target", "correct"),
    "foil": ("foil", "incorrect"),
}
"""The names that each column of a contrast may have."""
CONTRAST_NEEDS = (
    "A table of clean and corrupted texts needs the columns clean, answer, and corrupted or foil."
)
NAMES_SHOWN = 12


def _known_name(keys: Sequence[str], known: Sequence[str]) -> str | None:
    """The first of the known names if it is there, or else the only one that is."""
    found = [name for name in known if name in keys]
    return found[0] if len(found) == 1 or known[0] in found else None


def contrast_names(header: Iterable[str]) -> dict[str, str] | None:
    """What a header calls each column of a contrast that it has, in lower case; None if it has too few."""
    keys = [column_key(name) for name in header]
    names = {column: name for column, known in CONTRAST.items() if (name := _known_name(keys, known))}
    is_complete = "clean" in names and "answer" in names and ("corrupted" in names or "foil" in names)
    return names if is_complete else None


class ContrastColumns:
    """The clean text, its answer, and the corrupted text or the foil or both."""

    are_given = True
    advice = CONTRAST_NEEDS

    def among(self, header: Iterable[str]) -> list[str] | None:
        """Those of a header's names to read, in lower case; or None."""
        names = contrast_names(header)
        return list(names.values()) if names else None

    def why_missing(self, first_row: Row, likely_header: Row, keyed: bool) -> str:
        shown = list(first_row.cells.values())[:NAMES_SHOWN]
        return f"its first row ({first_row.place}) is {shown}. {CONTRAST_NEEDS}"


@dataclass(frozen=True)
class PairColumns:
    """The input and the output.

    Attributes:
        given: The name of the input's column, or several, and that of the output's. None takes known names.
    """

    given: Sequence[Any] | None = None
    advice = "Name the columns with columns=."

    def __post_init__(self) -> None:
        if self.given is not None and (isinstance(self.given, str) or len(self.given) != 2):
            raise ValueError("columns must be two names from the header: the input's and the output's.")

    @property
    def are_given(self) -> bool:
        return self.given is not None

    def among(self, header: Iterable[str]) -> list[str] | None:
        """Those of a header's names to read, in lower case and with the output's last; or None.

        The header of a contrast is found too, so that nobody takes two of its columns for pairs unasked.
        """
        keys = [column_key(name) for name in header]
        if self.given is None:
            return ContrastColumns().among(keys) or _usual_pair(keys)
        fields, output = self.given
        if not isinstance(fields, list | tuple):
            fields = [fields] if column_key(fields) in keys else str(fields).split(",")
        wanted = [column_key(name) for name in (*fields, output)]
        return wanted if set(wanted) <= set(keys) else None

    def why_missing(self, first_row: Row, likely_header: Row, keyed: bool) -> str:
        shown = list(first_row.cells.values())[:NAMES_SHOWN]
        if self.given is not None:
            fields, output = self.given
            return f"it has no columns named {fields!r} and {output!r}. {first_row.place} is {shown}."
        names = list(likely_header.cells.values())
        example = tuple(names) if len(names) == 2 else ("INPUT", "OUTPUT")
        sentences = [
            "it does not say which column is the input and which the output.",
            f"The first row ({first_row.place}) is {shown}.",
        ]
        if len(shown) == 2 and not keyed:
            sentences.append("If it is a pair, pass header=False, or --no-header.")
        flag = f"--columns {shlex.join(example)}"
        sentences.append(f"To name the columns, the input first, pass columns={example}, or {flag}.")
        if {"clean", "corrupted", "foil"} & set(map(column_key, names)):
            sentences.append(CONTRAST_NEEDS)
        return " ".join(sentences)


def _usual_pair(keys: Sequence[str]) -> list[str] | None:
    input_name = _known_name(keys, INPUTS)
    output_name = _known_name(keys, OUTPUTS)
    return [input_name, output_name] if input_name and output_name else None


Columns = PairColumns | ContrastColumns


def listed(names: Sequence[str]) -> str:
    """How a task's source names the columns that it was read from."""
    return f"columns {', '.join(map(repr, names[:-1]))} and {names[-1]!r}"
