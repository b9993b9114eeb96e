"""Pairs from xlsx workbooks."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from interp_icl.tasks.files.tables import Columns, Found, Row, Unclear, clean, from_rows, locate, opening


def from_workbook(path: Path, columns: Columns, header: bool, sheet: str | None, max_unpacked: int) -> Found:
    """Read the named sheet, or the only one that can hold the pairs."""
    import openpyxl  # slow to import, and only workbooks need it

    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        with _damage(), ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > max_unpacked:
                raise ValueError(
                    f"it unpacks to more than the limit of {max_unpacked >> 20} MB. Save it as CSV."
                )
            # Programs that cannot calculate save 0 for every formula, and ask for a calculation.
            settings = (archive.read(name) for name in archive.namelist() if name.startswith("xl/workbook"))
            uncalculated = any(re.search(rb'fullCalcOnLoad="(1|true)"', part) for part in settings)

        @cache
        def book(results: bool) -> Any:
            """openpyxl gives either formulas or their results. Most workbooks need only one reading."""
            with _damage():
                loaded = openpyxl.load_workbook(path, read_only=True, data_only=results)
            return stack.enter_context(closing(loaded))

        shown = {page.title: page.sheet_state == "visible" for page in book(False).worksheets}
        if sheet is not None and sheet not in shown:
            raise ValueError(f"it has no sheet {sheet!r} with cells, only {list(shown)}.")
        rows = {title: _rows(book, title, uncalculated) for title in shown if sheet in (None, title)}
        tops = {title: opening(rest) for title, rest in rows.items()}
        title = _choose(tops, shown, columns)
        return from_rows(chain(tops[title], rows[title]), columns, header)


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except (
        BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        SyntaxError,
        LookupError,
        TypeError,
    ):  # SyntaxError: XML
        raise ValueError("it is not an xlsx workbook, or it is damaged or has a password.") from None


def _choose(tops: dict[str, list[Row]], shown: dict[str, bool], columns: Columns) -> str:
    """Named columns count for more than any table, and a hidden sheet never wins over a visible one."""
    tables = [title for title, top in tops.items() if any(len(row.cells) > 1 for row in top)]
    named = [title for title in tables if locate(tops[title], columns)]
    titles = [title for title in named if shown[title]]
    titles = titles or [title for title in tables if shown[title] or title in named] or tables
    if len(titles) > 1:
        raise ValueError(f"the sheets {titles} could all hold the pairs. Choose with sheet=, or --sheet.")
    if not titles:
        raise ValueError("it has no row with two columns.")
    return titles[0]


def _rows(book: Callable[[bool], Any], title: str, uncalculated: bool) -> Iterator[Row]:
    def stored(results: bool) -> Iterator[tuple[int, Any]]:
        page = book(results)[title]
        page.reset_dimensions()  # the stored size is often wrong
        with _damage():
            yield from enumerate(page.iter_rows(), 1)

    results = stored(True)
    for number, row in stored(False):
        filled = [cell for cell in row if cell.value is not None]
        cells = {cell.column - 1: _cell(cell) for cell in filled}
        if formulas := [cell.column - 1 for cell in filled if cell.data_type == "f"]:
            saved = next(values for n, values in results if n == number)
            cells |= {column: _result(saved[column], uncalculated) for column in formulas}
        if cells := {column: text for column, text in cells.items() if text}:
            yield Row(f"row {number}", cells)


def _result(cell: Any, uncalculated: bool) -> str:
    if cell.value is None and cell.data_type == "str":  # the result is the empty text
        return ""
    if cell.value is None or (uncalculated and cell.value == 0 and cell.data_type == "n"):
        return Unclear("a formula with no saved result. Recalculate and save it in a spreadsheet program.")
    return _cell(cell)


def _cell(cell: Any) -> str:
    value = cell.value
    if cell.data_type == "e":
        return Unclear(f"the spreadsheet error {value}. Correct it, or store it as text.")
    if isinstance(value, str):
        return clean(re.sub("_x000D_\n?", "\n", value))  # how xlsx spells a carriage return
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
        if cell.number_format in ("General", "@"):
            return f"{number:f}" if isinstance(value, int) or 1e-9 <= abs(value) < 1e15 else f"{value:.15g}"
        if (digits := re.fullmatch(r"0+(?:\.(0+))?", cell.number_format)) is not None:
            with localcontext(rounding=ROUND_HALF_UP):  # as spreadsheets round
                return f"{number:0{len(cell.number_format) + (value < 0)}.{len(digits[1] or '')}f}"
    return Unclear(f"{value} shown in the format {cell.number_format!r}. Store it as text.")
