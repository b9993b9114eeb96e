"""Find the pairs among the rows of a table of any format.

One rule decides: a table is read unasked only if its columns have names that are known here.
"""

import math
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from interp_icl.prompts.cells import Answers, Fields, Pair

INPUTS = "input", "text", "sentence", "question", "prompt", "source", "subject", "x"
OUTPUTS = "output", "label", "answer", "completion", "target", "response", "object", "y"
_HEADER_SEARCH = 50  # the header is among this many rows
_INVISIBLE = "\ufeff\u200b"  # byte-order mark, zero-width space
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")


class Unclear(str):
    """Stands for a cell whose text cannot be known, and says why. It is an error only in a used column."""


class Row(NamedTuple):
    """A non-empty row."""

    place: str
    cells: dict[int, str]  # only the filled ones, so that a ragged table costs no more than it holds


Columns = Sequence[Any] | None
"""The name of the input's column, or several, and that of the output's."""
Found = tuple[list[Pair], Sequence[str]]
"""Pairs, and the names of the columns that they came from."""


def clean(text: str) -> str:
    """Text without the space around it, and with accents joined to their letters."""
    if text.isascii():
        return text.strip()
    text = text.strip().strip(_INVISIBLE).strip()
    joined = unicodedata.normalize("NFC", text)
    return joined if len(joined) < len(text) else text  # NFC alone would also swap lookalike signs


def opening(rows: Iterator[Row]) -> list[Row]:
    """Take the rows that may hold the header."""
    return list(islice(rows, _HEADER_SEARCH))


def chosen_names(present: Iterable[str], columns: Columns) -> list[str] | None:
    """Those of a header's names to read, in lower case and with the output's last; or None."""
    names = [clean(name).casefold() for name in present]
    if columns is None:
        inputs, outputs = ({name for name in names if name in known} for known in (INPUTS, OUTPUTS))
        inputs, outputs = inputs & {"input"} or inputs, outputs & {"output"} or outputs
        return [*inputs, *outputs] if len(inputs) == len(outputs) == 1 else None
    if isinstance(columns, str) or len(columns) != 2:
        raise ValueError("columns must be two names from the header: the input's and the output's.")
    fields, output = columns
    if not isinstance(fields, list | tuple):
        fields = [fields] if clean(str(fields)).casefold() in names else str(fields).split(",")
    wanted = [clean(str(name)).casefold() for name in (*fields, output)]
    return wanted if set(wanted) <= set(names) else None


def locate(rows: Iterable[Row], columns: Columns) -> tuple[int, list[int]] | None:
    """The header row, and the columns to read."""
    for index, row in enumerate(rows):
        if wanted := chosen_names(row.cells.values(), columns):
            names = [cell.casefold() for cell in row.cells.values()]
            if repeated := [name for name in wanted if names.count(name) > 1]:
                raise ValueError(f"more than one column is named {repeated[0]!r}.")
            return index, [list(row.cells)[names.index(name)] for name in wanted]
    return None


def from_rows(rows: Iterator[Row], columns: Columns, header: bool, keyed: bool = False) -> Found:
    """``keyed`` says that the first row lists keys, so it is surely the header and has no repeats."""
    top = [next(rows)] if keyed else opening(rows)
    start, used = _header(top, columns, keyed) if header else (0, _only_two(top))
    heading = top[start].cells
    names, pairs = [heading[column] for column in used] if header else ["first", "second"], []
    width = max(heading)
    for place, cells in chain(top[start + header :], rows):
        if header and not keyed and cells == heading:
            continue
        if not keyed and max(cells) > width:
            raise ValueError(
                f"{place} has more cells than the {'header' if header else 'first row'}. "
                "Remove the extra cells or, in CSV, quote cells that hold the separator."
            )
        *inputs, output = (
            _text(cells.get(column, ""), name, place) for column, name in zip(used, names, strict=True)
        )
        if any(isinstance(text, Answers) for text in inputs):
            raise ValueError(f"in {place}, the input is a list. Store it as text.")
        pairs.append(
            (inputs[0] if len(inputs) == 1 else Fields(dict(zip(names, inputs, strict=False))), output)
        )
    if not pairs:
        raise ValueError("it has a header but no pairs.")
    if not keyed and _ends_in_total(pairs):
        raise ValueError(f"the last pair, {pairs[-1]}, could be a total. Remove it, or move it up.")
    return pairs, names


def _text(cell: str, name: str, place: str) -> str:
    if isinstance(cell, Unclear):
        raise ValueError(f"in {place}, the {name!r} cell is {cell}")
    if not cell:
        raise ValueError(f"in {place}, the {name!r} cell is empty. Fill it, or remove the row.")
    return cell


def _header(top: list[Row], columns: Columns, keyed: bool) -> tuple[int, list[int]]:
    """Known names count only if no row above looks like part of the table: they could be a pair."""
    located = locate(top, columns)
    plain = [row for row in top if not all(isinstance(cell, Unclear) for cell in row.cells.values())]
    wide = [row for row in plain if len(row.cells) > 1]
    if located is not None:
        above = [row for row in top[: located[0]] if row in plain and row.cells.keys() >= set(located[1])]
        if columns is not None or not above:
            return located
    if not wide:
        raise ValueError("it has no row with two columns.")
    place, cells = wide[0]
    shown = list(cells.values())
    if columns is not None:
        raise ValueError(
            f"it has no columns named {columns[0]!r} and {columns[1]!r}. {place} is {shown[:12]}."
        )
    names = list(top[located[0]].cells.values()) if located else shown
    first, second = names if len(names) == 2 else ("INPUT", "OUTPUT")
    advice = f"pass columns=({first!r}, {second!r}), or --columns {shlex.join([first, second])}"
    unnamed = " If it is a pair, pass header=False, or --no-header." * (len(shown) == 2 and not keyed)
    raise ValueError(
        f"it does not say which column is the input and which the output. The first row ({place}) is "
        f"{shown[:12]}.{unnamed} To name the columns, the input first, {advice}."
    )


def _only_two(top: list[Row]) -> list[int]:
    if not top:
        raise ValueError("it has no row with two columns.")
    place, cells = top[0]
    if len(cells) != 2:
        raise ValueError(
            f"without a header it must have two columns, and {place} is {list(cells.values())[:12]}."
        )
    return list(cells)


def _ends_in_total(pairs: list[Pair]) -> bool:
    label, value = pairs[-1]
    if not (re.fullmatch(r"(?i)(grand )?(total|sum|count):?", label) and _NUMBER.fullmatch(value)):
        return False
    *numbers, last = [float(y.replace(",", ".")) for _, y in pairs if _NUMBER.fullmatch(y)]
    return last == len(pairs) - 1 or (len(numbers) > 1 and math.isclose(last, sum(numbers)))
