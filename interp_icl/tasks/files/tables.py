"""Find the header, and the wanted columns, among the rows of a table of any format."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from interp_icl.tasks.files.cells import Row, Unclear
from interp_icl.tasks.files.columns import NAMES_SHOWN, Columns, contrast_names

_HEADER_SEARCH = 50  # the header is among this many rows
NO_TABLE = "it has no row with two columns."


class Table(NamedTuple):
    """The wanted columns of a table.

    Attributes:
        names: As the header spells them.
        rows: Each row's place and its cells in those columns, read as they are asked for.
        keyed: The rows are records with keys, and not lines that somebody laid out.
    """

    names: list[str]
    rows: Iterator[tuple[str, list[str]]]
    keyed: bool


class Header(NamedTuple):
    """The number of the header among the rows, and the numbers of the columns to read."""

    row: int
    columns: list[int]


def opening(rows: Iterator[Row]) -> list[Row]:
    """Take the rows that may hold the header."""
    return list(islice(rows, _HEADER_SEARCH))


def locate(rows: Iterable[Row], columns: Columns) -> Header | None:
    """The first row that names the columns."""
    for number, row in enumerate(rows):
        if wanted := columns.among(row.cells.values()):
            names = [cell.casefold() for cell in row.cells.values()]
            if repeated := [name for name in wanted if names.count(name) > 1]:
                raise ValueError(f"more than one column is named {repeated[0]!r}.")
            column_of = dict(zip(names, row.cells, strict=True))
            return Header(number, [column_of[name] for name in wanted])
    return None


def from_rows(rows: Iterator[Row], columns: Columns, header: bool, keyed: bool = False) -> Table:
    """``keyed`` says that the first row lists keys, so it is surely the header and has no repeats."""
    top = [next(rows)] if keyed else opening(rows)
    if not header:
        used = _only_two(top)
        body = _no_wider_than(max(used), "first row", chain(top, rows))
        return Table(["first", "second"], _cells_in(used, body), keyed)
    start, used = _header(top, columns, keyed)
    heading = top[start].cells
    body = chain(top[start + 1 :], rows)
    if not keyed:
        body = _no_wider_than(max(heading), "header", (row for row in body if row.cells != heading))
    return Table([heading[column] for column in used], _cells_in(used, body), keyed)


def _cells_in(used: list[int], rows: Iterable[Row]) -> Iterator[tuple[str, list[str]]]:
    for place, cells in rows:
        yield place, [cells.get(column, "") for column in used]


def _no_wider_than(last_column: int, widest: str, rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        if max(row.cells) > last_column:
            raise ValueError(
                f"{row.place} has more cells than the {widest}. "
                "Remove the extra cells or, in CSV, quote cells that hold the separator."
            )
        yield row


def _header(top: list[Row], columns: Columns, keyed: bool) -> Header:
    located = locate(top, columns)
    if located and (columns.are_given or not _could_be_a_pair(located, top)):
        return located
    wide = [row for row in top if len(row.cells) > 1 and _is_legible(row)]
    if not wide:
        raise ValueError(NO_TABLE)
    likely_header = top[located.row] if located else wide[0]
    raise ValueError(columns.why_missing(wide[0], likely_header, keyed))


def _could_be_a_pair(located: Header, top: list[Row]) -> bool:
    """Two known names could be a pair, if a row above them looks like part of the table."""
    if contrast_names(top[located.row].cells.values()):
        return False
    return any(_is_legible(row) and row.cells.keys() >= set(located.columns) for row in top[: located.row])


def _is_legible(row: Row) -> bool:
    return not all(isinstance(cell, Unclear) for cell in row.cells.values())


def _only_two(top: list[Row]) -> list[int]:
    if not top:
        raise ValueError(NO_TABLE)
    place, cells = top[0]
    if len(cells) != 2:
        shown = list(cells.values())[:NAMES_SHOWN]
        raise ValueError(f"without a header it must have two columns, and {place} is {shown}.")
    return list(cells)
