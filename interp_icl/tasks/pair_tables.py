"""Find the header, the two columns and the pairs among the rows of a file of any format."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from interp_icl.prompts.text import Pair

CHOOSE = "Name the columns with columns=(INPUT, OUTPUT), or --columns INPUT OUTPUT."
_HEADER_SEARCH = 50  # the header is among this many rows after the titles
_INVISIBLE = "\ufeff\u200b"  # byte-order mark, zero-width space
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")


class Unclear(str):
    """Stands for a cell whose text cannot be known, and says why. It is an error only in a used column."""


class Row(NamedTuple):
    """A non-empty row."""

    place: str
    cells: dict[int, str]  # only the filled ones, so that a ragged table costs no more than it holds
    doubt: str = ""  # the error if the row is taken for a pair, or for a header that nobody named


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
    """Take the rows that may hold the header. Rows of one cell above a table are titles."""
    taken = []
    for row in rows:
        taken.append(row)
        if len(row.cells) > 1:
            break
    return [*taken, *islice(rows, _HEADER_SEARCH - 1)]


def locate(rows: Iterable[Row], columns: Sequence[str] | None) -> tuple[int, list[int]] | None:
    """The header row and the two columns, found by name."""
    wanted = _wanted(columns)
    for index, row in enumerate(rows):
        names = [cell.casefold() for cell in row.cells.values()]
        if all(name in names for name in wanted):
            if repeated := [name for name in wanted if names.count(name) > 1]:
                raise ValueError(f"more than one column is named {repeated[0]!r}.")
            return index, [list(row.cells)[names.index(name)] for name in wanted]
    return None


def has_columns(names: Iterable[str], columns: Sequence[str] | None) -> bool:
    """Whether both columns are among these names."""
    return set(_wanted(columns)) <= {clean(name).casefold() for name in names}


def _wanted(columns: Sequence[str] | None) -> list[str]:
    return [clean(name).casefold() for name in columns or ("input", "output")]


def from_table(
    rows: Iterator[Row], columns: Sequence[str] | None, header: bool, keyed: bool = False
) -> Found:
    """``keyed`` says that the first row lists JSON keys, so it is surely the header and has no repeats."""
    top = [next(rows)] if keyed else opening(rows)
    start, used = (_named(top, columns) if header else None) or _unnamed(top, columns, header)
    heading = top[start].cells
    names = [heading[column] for column in used] if header else ["first", "second"]
    width = max(heading)
    pairs = []
    for place, cells, doubt in chain(top[start + header :], rows):
        if header and not keyed and cells == heading:
            continue
        if doubt:
            raise ValueError(doubt)
        if not keyed and max(cells) > width:
            raise ValueError(
                f"{place} has more cells than the {'header' if header else 'first row'}. "
                "Remove the extra cells or, in CSV, quote cells that hold the separator."
            )
        pair = cells.get(used[0], ""), cells.get(used[1], "")
        for name, cell in zip(names, pair, strict=True):
            if isinstance(cell, Unclear):
                raise ValueError(f"in {place}, the {name!r} cell is {cell}")
            if not cell:
                raise ValueError(f"in {place}, the {name!r} cell is empty. Fill it, or remove the row.")
        pairs.append(pair)
    if not pairs:
        raise ValueError("it has a header but no pairs.")
    if _ends_in_total(pairs):
        raise ValueError(f"the last pair, {pairs[-1]}, could be a total. Remove it, or move it up.")
    return pairs, names


def _named(top: list[Row], columns: Sequence[str] | None) -> tuple[int, list[int]] | None:
    located = locate(top, columns)
    if located is not None and columns is None:  # "input" and "output" are also a pair of antonyms
        start, used = located
        above = sum(list(row.cells) == sorted(used) and not row.doubt for row in top[:start])
        if above > 1 or (above and used != sorted(used)):
            raise ValueError(f"{top[start].place} could be the header or a pair. {CHOOSE}")
    return located


def _unnamed(top: list[Row], columns: Sequence[str] | None, header: bool) -> tuple[int, list[int]]:
    """The first row of a table that has only two columns, and those columns."""
    start = next((index for index, row in enumerate(top) if len(row.cells) > 1), None)
    if start is None:
        raise ValueError("it has no row with two columns.")
    if start and not header:
        raise ValueError(f"{top[0].place} has only one cell, and without a header it must be a pair.")
    place, cells, doubt = top[start]
    if doubt and not (header and has_columns((cell.removeprefix("#") for cell in cells.values()), None)):
        raise ValueError(doubt)
    used = list(cells)
    if header and len(used) > 2:  # pandas names its index column so once it has read a file back
        used = [column for column in used if not re.fullmatch(r"(?i)unnamed: [\d.]+", cells[column])]
    if columns is not None or len(used) != 2:
        shown = f"{list(cells.values())[:12]}{' and more' * (len(cells) > 12)}"
        if not header:
            raise ValueError(f"without a header it must have two columns, and {place} is {shown}.")
        wanted = " and ".join(map(repr, columns or ("input", "output")))
        raise ValueError(f"it has no columns named {wanted}. Its first row is {shown}. {CHOOSE}")
    if header:
        _check_header(top, start, used)
        if cells[used[0]].casefold() == "output" or cells[used[1]].casefold() == "input":
            used.reverse()
    return start, used


def _check_header(top: list[Row], start: int, used: list[int]) -> None:
    """Refuse a first row that shows signs of being a pair."""
    place, cells, _ = top[start]
    if start and list(top[start - 1].cells) == used[1:]:
        raise ValueError(
            f"{top[start - 1].place} could be a title, or a header that lacks its first name. "
            "Remove the title, or add the name."
        )
    below = top[start + 1].cells if start + 1 < len(top) else {}
    numbers = any(_NUMBER.fullmatch(cells[c]) and _NUMBER.fullmatch(below.get(c, "")) for c in used)
    if numbers and cells != {1: "0", 2: "1"}:  # pandas' default names, beside its index
        raise ValueError(
            f"{place}, {list(cells.values())}, could be the header or a pair. "
            f"For a pair, pass header=False, or --no-header. {CHOOSE}"
        )


def _ends_in_total(pairs: list[Pair]) -> bool:
    label, value = pairs[-1]
    if not (re.fullmatch(r"(?i)(grand )?(total|sum|count):?", label) and _NUMBER.fullmatch(value)):
        return False
    *numbers, last = [float(y.replace(",", ".")) for _, y in pairs if _NUMBER.fullmatch(y)]
    return last == len(pairs) - 1 or (len(numbers) > 1 and math.isclose(last, sum(numbers)))
