"""Tables from CSV and other text with a separator."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from interp_icl.tasks.files.cells import Row, Unclear, tidy
from interp_icl.tasks.files.columns import Columns, ContrastColumns
from interp_icl.tasks.files.tables import Table, from_rows, locate, opening

_MARKS = "\t;,|"  # where several fit, the one that is rarer inside a cell comes first
_SEPARATORS = _MARKS + " "  # a last resort, as any sentence can be split at its spaces
_SAMPLE = 100_000  # characters, fewer than csv's limit for one cell
_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"}


def from_delimited(text: str, columns: Columns, header: bool) -> Table:
    """Read a table whose separator Excel's ``sep=;`` line declares, or else its first rows show."""
    if declared := re.match(r'(?i)("?)sep=([^\n"])\1[,;\t ]*\n', text):
        separator = declared[2]
        text = text[declared.end() - 1 :]  # the line break stays, so that lines keep their numbers
    else:
        separator = _separator(text[:_SAMPLE], columns, header)
    rows = _rows(text, separator, strict=True, note_spaces=isinstance(columns, ContrastColumns))
    return from_rows(rows, columns, header)


def _separator(text: str, columns: Columns, header: bool) -> str:
    """The one that shows the header or, failing that, splits the most rows."""
    samples = {separator: opening(_rows(text, separator, strict=False)) for separator in _SEPARATORS}
    if header and (showing_header := [mark for mark in _MARKS if locate(samples[mark], columns)]):
        return showing_header[0]
    rows_split = {mark: sum(len(row.cells) > 1 for row in samples[mark]) for mark in _MARKS}
    best = max(rows_split, key=rows_split.__getitem__)
    if rows_split[best] <= len(samples[" "]) / 2 and _are_pairs(samples[" "]):
        return " "
    fitting = [mark for mark in _MARKS if samples[mark] and _are_pairs(samples[mark])]
    if len(fitting) > 1 and "\t" not in fitting:
        raise ValueError(
            f"its separator could be any of {fitting}. Add a first line such as sep={fitting[0]}"
        )
    return fitting[0] if fitting else best


def _are_pairs(rows: list[Row]) -> bool:
    return all(len(row.cells) == 2 for row in rows)


def _quoting(text: str, separator: str) -> Any:
    """Between tabs or spaces, quotation marks are text unless all of them enclose cells as CSV has it."""
    if separator not in "\t ":
        return csv.QUOTE_MINIMAL
    with suppress(csv.Error):
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        enclosing = (field for fields in rows for field in fields if separator in field)
        if not any("\n" in field or field.isspace() for field in enclosing):
            return csv.QUOTE_MINIMAL
    return csv.QUOTE_NONE


def _rows(text: str, separator: str, strict: bool, note_spaces: bool = False) -> Iterator[Row]:
    """``note_spaces`` lets each cell tell whether it began with a space, at the cost of a second reading."""
    quoting = _quoting(text, separator)
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    # Where most lines start with "# ", that is how the inputs are written.
    may_have_comments = text.count("\n# ", 0, _SAMPLE) <= text.count("\n", 0, _SAMPLE) / 2
    spaced = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting) if note_spaces else None
    last_line = 0
    try:
        for fields in reader:
            if spaced:
                fields = _with_spaces(fields, next(spaced, []))
            cells = {column: cell for column, field in enumerate(fields) if (cell := _cell(field))}
            last_line = reader.line_num
            if separator == "|" and all(re.fullmatch(r":?-{3,}:?", cell) for cell in cells.values()):
                continue  # the rule under a Markdown table's header
            if may_have_comments and cells and fields[0].startswith("# "):
                doubt = Unclear('part of a line that could be a comment. Remove it, or write ="# ...".')
                cells = dict.fromkeys(cells, doubt) if len(cells) > 1 else {}
            if cells:
                yield Row(f"line {last_line}", cells)
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"line {last_line + 1} has a quotation mark that does not enclose a cell, or a cell of "
                f"more than {csv.field_size_limit():,} characters ({error})."
            ) from None


def _with_spaces(fields: list[str], spaced: list[str]) -> list[str]:
    """The second reading counts only if it differs in nothing else, as a space undoes a quotation mark."""
    return spaced if list(map(str.lstrip, spaced)) == list(map(str.lstrip, fields)) else fields


def _cell(field: str) -> str:
    cell = tidy(field)
    if cell in _ERRORS:
        return Unclear(f'the spreadsheet error {cell}. Correct it, or write ="{cell}" for that text.')
    if cell.startswith('="') and (literal := re.fullmatch(r'="([^"]*)"', cell)):  # keeps Excel off 007
        return literal[1].strip()
    return cell
