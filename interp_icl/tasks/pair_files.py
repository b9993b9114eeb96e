"""Read pairs from the files that people save. Every cell stays the text that it is."""

import csv
import io
import json
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from interp_icl.prompts.text import Pair

MAX_BYTES = 200 * 2**20
_SEPARATORS = "\t;,|"  # where several fit, the one that is rarer inside a cell comes first
_CHOOSE = "Name the columns with columns=(INPUT, OUTPUT), or --columns INPUT OUTPUT."
_HEADER_SEARCH = 50  # the header is among this many non-empty rows


class _Unclear(str):
    """A cell whose text cannot be known. It is an error only in a column that is used."""


Table = list[tuple[str, list[str]]]
"""Non-empty rows, each with its place in the file."""

Found = tuple[list[Pair], Sequence[str]]
"""Pairs, and the names of the columns that they came from."""


def read_pairs(path: Path, columns: Sequence[str] | None, header: bool, sheet: str | None) -> Found:
    """Read a pair file. Errors name the file and, where there is one, the row."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no pair file at {path}.")
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB.")
        if columns is not None and (isinstance(columns, str) or len(columns) != 2 or not header):
            raise ValueError("columns must be two names from the header: the input's and the output's.")
        if suffix in (".xlsx", ".xlsm"):
            return _from_workbook(path, columns, header, sheet)
        if sheet is not None:
            raise ValueError("only a workbook has sheets.")
        if suffix in (".json", ".jsonl", ".ndjson"):
            return _from_json(_text(path), suffix != ".json", columns)
        if suffix in (".csv", ".tsv", ".tab", ".txt"):
            return _from_delimited(_text(path), columns, header)
        raise ValueError("its name must end in .csv, .tsv, .txt, .json, .jsonl or .xlsx.")
    except (BadZipFile, SyntaxError, zlib.error):  # an XML error is a SyntaxError
        raise ValueError(f"Cannot read {path}: it is not an xlsx workbook, or it is damaged.") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text. Save it as UTF-8 (in Excel: 'CSV UTF-8').") from None


def _locate(table: Table, columns: Sequence[str] | None) -> tuple[int, list[int]] | None:
    """The header row and the two columns, found by name."""
    wanted = [name.strip().casefold() for name in columns or ("input", "output")]
    for index, (_, cells) in enumerate(table[:_HEADER_SEARCH]):
        names = [cell.casefold() for cell in cells]
        if all(name in names for name in wanted):
            if repeated := [name for name in wanted if names.count(name) > 1]:
                raise ValueError(f"more than one column is named {repeated[0]!r}.")
            return index, [names.index(name) for name in wanted]
    return None


def _filled(cells: list[str]) -> list[int]:
    return [index for index, cell in enumerate(cells) if cell]


def _from_table(table: Table, columns: Sequence[str] | None, header: bool, keyed: bool = False) -> Found:
    """``keyed`` says that the header is not a row of the file, so no row can be a repeat of it."""
    located = _locate(table, columns) if header else None
    if located is not None and columns is None:  # "input" and "output" are also a pair of antonyms
        above = sum(_filled(cells) == sorted(located[1]) for _, cells in table[: located[0]])
        if above > 1 or (above and located[1] != sorted(located[1])):
            raise ValueError(f"{table[located[0]][0]} could be the header or a pair. {_CHOOSE}")
    if located is None:
        # Rows of one cell above the table are titles.
        start = next((i for i, (_, cells) in enumerate(table) if len(_filled(cells)) > 1), None)
        if start is None:
            raise ValueError("it has no row with two columns.")
        if start and not header:
            raise ValueError(f"{table[0][0]} has only one cell, and without a header it must be a pair.")
        cells = table[start][1]
        if columns is not None or len(_filled(cells)) != 2:
            wanted = " and ".join(map(repr, columns or ("input", "output")))
            raise ValueError(
                f"it has no columns named {wanted}. Its first row is {[c for c in cells if c]}. " + _CHOOSE
            )
        used = _filled(cells)
        if header and (cells[used[0]].casefold() == "output" or cells[used[1]].casefold() == "input"):
            used.reverse()
        located = start, used
    start, used = located
    heading = table[start][1]
    names = [heading[column] for column in used] if header else ["first", "second"]
    pairs = []
    for place, cells in table[start + header :]:
        if header and not keyed and cells == heading:
            continue
        if _filled(cells)[-1] > _filled(heading)[-1]:
            raise ValueError(f"{place} has more cells than the header. Quote cells that hold the separator.")
        pair = [cells[column] if column < len(cells) else "" for column in used]
        for name, cell in zip(names, pair, strict=True):
            if isinstance(cell, _Unclear):
                raise ValueError(f"in {place}, the {name!r} cell is {cell}. Store it as text.")
            if not cell:
                raise ValueError(f"in {place}, the {name!r} cell is empty.")
        pairs.append((pair[0], pair[1]))
    if not pairs:
        raise ValueError("it has a header but no pairs.")
    return pairs, names


def _from_delimited(text: str, columns: Sequence[str] | None, header: bool) -> Found:
    def rows(separator: str, source: str, strict: bool) -> Table:
        reader = csv.reader(io.StringIO(source), delimiter=separator, skipinitialspace=True, strict=strict)
        table = []
        try:
            for cells in reader:
                if strict and any("\n" in cell and "\t" in cell for cell in cells) and separator == "\t":
                    raise csv.Error("it joins several rows")
                if any(stripped := [cell.strip() for cell in cells]):
                    table.append((f"line {reader.line_num}", stripped))
        except csv.Error as error:
            raise ValueError(f"a quotation mark is unbalanced by line {reader.line_num} ({error}).") from None
        return table

    samples = {separator: rows(separator, text[:100_000], strict=False) for separator in _SEPARATORS}
    named = [separator for separator, sample in samples.items() if _locate(sample, columns)]
    split = {s: sum(len(_filled(cells)) > 1 for _, cells in sample) for s, sample in samples.items()}
    most = max(split.values())  # a title or two may hold another separator
    separator = next(iter(named or [s for s in split if split[s] >= max(most - 2, most * 0.6)]))
    if header and not named:
        first, *rest = [
            line for line in text[:100_000].splitlines() if separator in line.strip(separator)
        ] or [""]
        prose = f"{separator} "
        if prose in first and '"' not in first and sum(prose in line for line in rest) < len(rest) / 2:
            raise ValueError(f"the line {first!r} could be a title or the header. {_CHOOSE}")
    return _from_table(rows(separator, text, strict=True), columns, header)


def _from_json(text: str, lines: bool, columns: Sequence[str] | None) -> Found:
    def unique(entries: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(entries)) < len(entries):
            raise ValueError("an object repeats a key, which would lose a value. Use a list of pairs.")
        return dict(entries)

    def parse(source: str, line: int) -> Any:
        try:
            return json.loads(
                source, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=unique
            )
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line + error.lineno} is not valid JSON: {error.msg}.") from None

    def cell(value: Any) -> str:
        if isinstance(value, list | dict):
            return _Unclear("a list or an object")
        return json.dumps(value) if isinstance(value, bool) else (value or "").strip()

    if lines:
        data = [parse(line, number) for number, line in enumerate(text.split("\n")) if line.strip()]
    else:
        data = parse(text, 0)
    if isinstance(data, dict):
        nested = list(data.values())
        if len(nested) > 1 and all(isinstance(v, dict) and list(v) == list(nested[0]) for v in nested):
            if _locate([("", list(data))], columns):  # pandas: {"input": {"0": ...}, "output": {"0": ...}}
                data = {name: list(column.values()) for name, column in data.items()}
            else:
                data = {"records": nested}
        lists = {name: value for name, value in data.items() if isinstance(value, list)}
        sizes = {len(column) for column in lists.values()}
        if len(lists) == 1:  # {"data": [...]}
            [data] = lists.values()
        elif len(sizes) == 1 and (min(sizes) > len(lists) or _locate([("", list(lists))], columns)):
            data = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        else:  # {"hot": "cold", ...}
            data = [list(entry) for entry in data.items()]
    if not isinstance(data, list) or {type(record) for record in data} not in ({dict}, {list}):
        raise ValueError("it must hold a list of objects or of [input, output] lists, and at least one.")
    names: list[str] = []
    if isinstance(data[0], dict):
        data = [{key.strip().casefold(): value for key, value in record.items()} for record in data]
        names = list(dict.fromkeys(key for record in data for key in record))
        data = [[record.get(name) for name in names] for record in data]
    table = [(f"record {index}", [cell(value) for value in row]) for index, row in enumerate(data, 1)]
    table = [row for row in [("the keys", names), *table] if any(row[1])]
    return _from_table(table, columns, bool(names) or _locate(table[:1], columns) is not None, bool(names))


def _workbook_cell(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").strip()
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}" if isinstance(value, float) else str(value)
        if (digits := re.fullmatch(r"(0+)(?:\.(0+))?", cell.number_format)) is not None:
            decimals = len(digits[2] or "")
            return f"{value:0{len(cell.number_format) + (value < 0)}.{decimals}f}"
    return _Unclear(f"{value} shown in the format {cell.number_format!r}")


def _from_workbook(path: Path, columns: Sequence[str] | None, header: bool, sheet: str | None) -> Found:
    import openpyxl  # slow to import, and only workbooks need it

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except KeyError:
        raise ValueError("it is not an xlsx workbook.") from None
    try:
        if sheet is not None and sheet not in book.sheetnames:
            raise ValueError(f"it has no sheet {sheet!r}, only {book.sheetnames}.")
        tables: dict[str, Table] = {}
        for page in book.worksheets if sheet is None else [book[sheet]]:
            page.reset_dimensions()  # the stored size is often wrong
            rows = ([_workbook_cell(cell) for cell in row] for row in page.iter_rows())
            tables[page.title] = [(f"row {n}", cells) for n, cells in enumerate(rows, 1) if any(cells)]
    finally:
        book.close()
    tests: list[Callable[[Table], Any]] = [
        lambda table: _locate(table, columns),
        lambda table: any(len(_filled(cells)) > 1 for _, cells in table),
    ]
    for test in tests:
        if len(titles := [title for title, table in tables.items() if test(table)]) > 1:
            raise ValueError(f"the sheets {titles} could all hold the pairs. Choose with sheet=, or --sheet.")
        if titles:
            return _from_table(tables[titles[0]], columns, header)
    raise ValueError("it has no row with two columns.")
