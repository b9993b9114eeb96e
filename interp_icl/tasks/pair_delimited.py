"""Pairs from CSV and other text with a separator."""

import csv
import re
from collections.abc import Iterator, Sequence

from interp_icl.tasks.pair_tables import CHOOSE, Found, Row, Unclear, clean, from_table, locate, opening

_SEPARATORS = "\t;,|"  # where several fit, the one that is rarer inside a cell comes first
_SAMPLE = 100_000  # characters, fewer than csv's limit for one cell
_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"}


def from_delimited(text: str, columns: Sequence[str] | None, header: bool) -> Found:
    """Read a table whose separator Excel's ``sep=;`` line declares, or else its first rows show."""
    if declared := re.match(r'(?i)("?)sep=([^\n"])\1[,;\t ]*\n', text):
        separator, text = declared[2], text[declared.end() - 1 :]
    else:
        separator = _separator(text[:_SAMPLE], columns, header)
    return from_table(_rows(text, separator, strict=True), columns, header)


def _separator(text: str, columns: Sequence[str] | None, header: bool) -> str:
    samples = {separator: list(_rows(text, separator, strict=False)) for separator in _SEPARATORS}
    for separator, sample in samples.items():
        if locate(opening(iter(sample)), columns):
            return separator
    split = {s: sum(len(row.cells) > 1 and not row.doubt for row in rows) for s, rows in samples.items()}
    most = max(split.values())  # a title or two may hold another separator
    separator = next(s for s in split if split[s] >= max(most - 2, most * 0.6))
    for other, sample in samples.items():
        fits = all(len(row.cells) <= 2 for row in sample)
        if separator != "\t" and split[other] > split[separator] and fits:
            raise ValueError(
                f"its separator could be {other!r} or {separator!r}. "
                f"Name the columns input and output, or add a first line such as sep={other}"
            )
    lines = [line for line in text.splitlines() if separator in line.strip(separator)]
    if header and lines:
        first, *rest = lines
        prose = f"{separator} "
        if prose in first and '"' not in first and sum(prose in line for line in rest) < len(rest) / 2:
            raise ValueError(f"the line {first!r} could be a title or the header. {CHOOSE}")
    return separator


def _rows(text: str, separator: str, strict: bool) -> Iterator[Row]:
    lines: list[str] = []  # those of the current row

    def feed() -> Iterator[str]:
        for line in re.finditer(r".*\n|.+", text):
            lines.append(line[0])
            yield line[0]

    # Where most lines start with "# ", that is how the inputs are written.
    comments = text.count("\n# ", 0, _SAMPLE) <= text.count("\n", 0, _SAMPLE) / 2
    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        for fields in reader:
            if strict and separator == "\t" and any("\n" in field and "\t" in field for field in fields):
                raise csv.Error("it joins several rows")
            place, comment = f"line {reader.line_num}", comments and lines[0].startswith("# ")
            lines.clear()
            cells = {column: cell for column, field in enumerate(fields) if (cell := _cell(field))}
            if separator == "|" and all(re.fullmatch(r":?-{3,}:?", cell) for cell in cells.values()):
                continue  # the rule under a Markdown table's header
            if comment and len(cells) > 1:
                doubt = f"{place} could be a comment or a row. Remove it, or put its first cell in quotes."
                yield Row(place, cells, doubt)
            elif cells and not comment:
                yield Row(place, cells)
    except csv.Error as error:
        first = reader.line_num - len(lines) + 1
        if "field limit" in str(error):
            raise ValueError(
                f"line {first} has a cell of more than {csv.field_size_limit():,} characters, or a "
                "quotation mark that is never closed. JSON can hold longer cells."
            ) from None
        raise ValueError(f"a quotation mark in line {first} does not enclose a cell ({error}).") from None


def _cell(field: str) -> str:
    cell = clean(field)
    if cell in _ERRORS:
        return Unclear(f'the spreadsheet error {cell}. Correct it, or write ="{cell}" for that text.')
    if cell.startswith('="') and (literal := re.fullmatch(r'="([^"]*)"', cell)):  # keeps Excel off 007
        return literal[1].strip()
    return cell
