"""Tables from xlsx workbooks."""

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

from interp_icl.tasks.files.cells import Row, Unclear, tidy
from interp_icl.tasks.files.columns import Columns
from interp_icl.tasks.files.tables import NO_TABLE, Table, from_rows, locate, opening

_DAMAGE = BadZipFile, zlib.error, EOFError, OSError, SyntaxError, LookupError, TypeError  # SyntaxError: XML


@contextmanager
def opened_workbook(
    path: Path, columns: Columns, header: bool, sheet: str | None, max_unpacked: int
) -> Iterator[Table]:
    """Read the named sheet, or the only one that can hold the table."""
    import openpyxl  # slow to import, and only workbooks need it

    with path.open("rb") as file, _damage(), ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > max_unpacked:
            raise ValueError(f"it unpacks to more than the limit of {max_unpacked >> 20} MB. Save it as CSV.")
        uncalculated = _asks_for_calculation(archive)

    with ExitStack() as stack:

        @cache
        def book(results: bool) -> Any:
            """openpyxl gives either formulas or their results. Most workbooks need only one reading."""
            with _damage():
                loaded = openpyxl.load_workbook(path, read_only=True, data_only=results)
            return stack.enter_context(closing(loaded))

        visible = {page.title: page.sheet_state == "visible" for page in book(False).worksheets}
        if sheet is not None and sheet not in visible:
            raise ValueError(f"it has no sheet {sheet!r} with cells, only {list(visible)}.")
        rows = {title: _rows(book, title, uncalculated) for title in visible if sheet in (None, title)}
        tops = {title: opening(rest) for title, rest in rows.items()}
        title = _choose(tops, visible, columns)
        yield from_rows(chain(tops[title], rows[title]), columns, header)


def _asks_for_calculation(archive: ZipFile) -> bool:
    """Programs that cannot calculate save 0 for every formula, and ask for a calculation."""
    settings = (archive.read(name) for name in archive.namelist() if name.startswith("xl/workbook"))
    return any(re.search(rb'fullCalcOnLoad="(1|true)"', part) for part in settings)


@contextmanager
def _damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE:
        raise ValueError("it is not an xlsx workbook, or it is damaged or has a password.") from None


def _choose(tops: dict[str, list[Row]], visible: dict[str, bool], columns: Columns) -> str:
    """Named columns count for more than any table, and a hidden sheet never wins over a visible one."""
    tables = [title for title, top in tops.items() if any(len(row.cells) > 1 for row in top)]
    named = [title for title in tables if locate(tops[title], columns)]
    named_and_visible = [title for title in named if visible[title]]
    named_or_visible = [title for title in tables if visible[title] or title in named]
    titles = named_and_visible or named_or_visible or tables
    if len(titles) > 1:
        raise ValueError(f"the sheets {titles} could all hold the table. Choose with sheet=, or --sheet.")
    if not titles:
        raise ValueError(NO_TABLE)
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
            saved = next(values for saved_number, values in results if saved_number == number)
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
        return tidy(re.sub("_x000D_\n?", "\n", value))  # how xlsx spells a carriage return
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and (shown := _number_as_shown(value, cell.number_format)):
        return shown
    return Unclear(f"{value} shown in the format {cell.number_format!r}. Store it as text.")


def _number_as_shown(value: int | float, number_format: str) -> str | None:
    """None for a format other than the general one and those of zeros, such as 000 and 0.00."""
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    if number_format in ("General", "@"):
        needs_exponent = isinstance(value, float) and not 1e-9 <= abs(value) < 1e15
        return f"{value:.15g}" if needs_exponent else f"{number:f}"
    if not re.fullmatch(r"0+(\.0+)?", number_format):
        return None
    sign = "-" if value < 0 else ""
    width = len(sign) + len(number_format)
    decimals = len(number_format.partition(".")[2])
    with localcontext(rounding=ROUND_HALF_UP):  # as spreadsheets round
        return f"{number:0{width}.{decimals}f}"
