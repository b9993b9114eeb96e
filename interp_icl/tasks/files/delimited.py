"""Pairs from CSV and other text with a separator."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from interp_icl.tasks.files.tables import Columns, Found, Row, Unclear, clean, from_rows, locate, opening

_SEPARATORS = "\t;,| "  # where several fit, the one that is rarer inside a cell comes first
_SAMPLE = 100_000  # characters, fewer than csv's limit for one cell
_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"}


def from_delimited(text: str, columns: Columns, header: bool) -> Found:
    """Read a table whose separator Excel's ``sep=;`` line declares, or else its first rows show."""
    if declared := re.match(r'(?i)("?)sep=([^\n"])\1[,;\t ]*\n', text):
        separator, text = declared[2], text[declared.end() - 1 :]
    else:
        separator = _separator(text[:_SAMPLE], columns, header)
    return from_rows(_rows(text, separator, _quoting(text, separator), strict=True), columns, header)


def _separator(text: str, columns: Columns, header: bool) -> str:
    """The one that shows the header or, failing that, splits the most rows."""
    samples = {own: opening(_rows(text, own, _quoting(text, own), strict=False)) for own in _SEPARATORS}
    marks = _SEPARATORS.strip(" ")  # any sentence can be split at its spaces
    if header and (named := [own for own in marks if locate(samples[own], columns)]):
        return named[0]
    split = {own: sum(len(row.cells) > 1 for row in samples[own]) for own in marks}
    best = max(split, key=split.__getitem__)
    if split[best] <= len(samples[" "]) / 2 and all(len(row.cells) == 2 for row in samples[" "]):
        return " "
    fitting = [own for own in marks if samples[own] and all(len(row.cells) == 2 for row in samples[own])]
    if len(fitting) > 1 and "\t" not in fitting:
        raise ValueError(
            f"its separator could be any of {fitting}. Add a first line such as sep={fitting[0]}"
        )
    return fitting[0] if fitting else best


def _quoting(text: str, separator: str) -> int:
    """Between tabs or spaces, quotation marks are text unless all of them enclose cells as CSV has it."""
    if separator not in "\t ":
        return csv.QUOTE_MINIMAL
    with suppress(csv.Error):
        rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        enclosing = (field for fields in rows for field in fields if separator in field)
        if not any("\n" in field or field.isspace() for field in enclosing):
            return csv.QUOTE_MINIMAL
    return csv.QUOTE_NONE


def _rows(text: str, separator: str, quoting: Any, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    # Where most lines start with "# ", that is how the inputs are written.
    comments = text.count("\n# ", 0, _SAMPLE) <= text.count("\n", 0, _SAMPLE) / 2
    ended = 0
    try:
        for fields in reader:
            cells = {column: cell for column, field in enumerate(fields) if (cell := _cell(field))}
            ended = reader.line_num
            if separator == "|" and all(re.fullmatch(r":?-{3,}:?", cell) for cell in cells.values()):
                continue  # the rule under a Markdown table's header
            if comments and cells and fields[0].startswith("# "):
                doubt = Unclear('part of a line that could be a comment. Remove it, or write ="# ...".')
                cells = dict.fromkeys(cells, doubt) if len(cells) > 1 else {}
            if cells:
                yield Row(f"line {ended}", cells)
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"line {ended + 1} has a quotation mark that does not enclose a cell, or a cell of more than "
                f"{csv.field_size_limit():,} characters ({error})."
            ) from None


def _cell(field: str) -> str:
    cell = clean(field)
    if cell in _ERRORS:
        return Unclear(f'the spreadsheet error {cell}. Correct it, or write ="{cell}" for that text.')
    if cell.startswith('="') and (literal := re.fullmatch(r'="([^"]*)"', cell)):  # keeps Excel off 007
        return literal[1].strip()
    return cell
