"""Pairs from JSON and JSON Lines."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from interp_icl.tasks.pair_tables import Found, Row, Unclear, clean, from_table, has_columns

_SURROGATE = re.compile("[\ud800-\udfff]")


def from_json(text: str, lines: bool, columns: Sequence[str] | None, header: bool) -> Found:
    """``lines`` says that the file is named as JSON Lines, so that a lone object is one record."""
    values = _values(text)
    data = values[0] if len(values) == 1 else values
    if lines and not (isinstance(data, list) and all(isinstance(item, list | dict) for item in data)):
        data = values
    if isinstance(data, dict):
        header = header and clean(next(iter(data), "")).casefold() != "output"  # a key is never an output
        data = _records(data, columns)
    if not isinstance(data, list) or {type(record) for record in data} not in ({dict}, {list}):
        raise ValueError("it must hold a list of objects or of [input, output] lists, and at least one.")
    if isinstance(data[0], list):
        rows = list(_rows(enumerate(record) for record in data))
        named = bool(rows) and has_columns(rows[0].cells.values(), columns)
        return from_table(iter(rows), columns, header and (named or columns is not None))
    names = {key: clean(key).casefold() for record in data for key in record}
    index = {name: column for column, name in enumerate(dict.fromkeys(names.values()))}
    keys = Row("the keys", {column: name for name, column in index.items() if name})
    records = _rows(((index[names[key]], value) for key, value in record.items()) for record in data)
    return from_table(chain([keys], records), columns, True, keyed=True)


def _unique(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(entries)) < len(entries):
        raise ValueError("an object repeats a key, which would lose a value. Use a list of pairs.")
    return record


def _values(text: str) -> list[Any]:
    """The file's one value, or the value on each of its lines."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_unique)
    above = 0
    try:
        try:
            return [decoder.decode(text)] if text.strip() else []
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" or "\n" in text[: error.pos].strip():
                raise
        values = []
        for line in text.split("\n"):
            if line := line.strip().removeprefix("\ufeff"):  # joined files keep their byte-order marks
                values.append(decoder.decode(line))
            above += 1
        return values
    except json.JSONDecodeError as error:
        line = error.doc.split("\n", error.lineno)[error.lineno - 1]
        near = line[max(0, error.colno - 30) : error.colno + 30].strip()
        raise ValueError(
            f"line {above + error.lineno} is not valid JSON: {error.msg}, near {near!r}."
        ) from None
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply.") from None


def _records(data: dict[str, Any], columns: Sequence[str] | None) -> list[Any]:
    """The records that one object holds."""
    values = list(data.values())
    named = has_columns(data, columns)
    if len(values) > 1 and all(isinstance(v, dict) and v.keys() == values[0].keys() for v in values):
        numbered = all(map(str.isdigit, values[0])) and not all(map(str.isdigit, data))
        if named or (numbered and not has_columns(values[0], columns)):  # pandas: {"input": {"0": ...}, ...}
            return [{name: column[key] for name, column in data.items()} for key in values[0]]
        return values
    lists = {name: value for name, value in data.items() if isinstance(value, list)}
    if _all(lists.get("columns"), str) and _all(lists.get("data"), list):  # pandas: orient="split"
        if any(len(row) != len(lists["columns"]) for row in lists["data"]):
            raise ValueError("a row of 'data' does not have one value for each of the 'columns'.")
        return [_unique(list(zip(lists["columns"], row, strict=True))) for row in lists["data"]]
    if len(lists) == 1 and _all(records := next(iter(lists.values())), list | dict):  # {"data": [...]}
        return records
    sizes = {len(column) for column in lists.values()}
    if has_columns(lists, columns) and len(sizes) > 1:
        raise ValueError(f"its columns differ in length, from {min(sizes)} to {max(sizes)} values.")
    if len(lists) > 1 and len(sizes) == 1 and (min(sizes) > len(lists) or has_columns(lists, columns)):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if named and len(data) == 2 and not has_columns(map(str, values), columns):  # a single record
        return [data]
    return [list(entry) for entry in data.items()]  # {"hot": "cold", ...}


def _all(values: list[Any] | None, kind: Any) -> bool:
    return values is not None and all(isinstance(value, kind) for value in values)


def _rows(records: Iterable[Iterable[tuple[int, Any]]]) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        cells: dict[int, str] = {}
        for column, value in record:
            if cell := _cell(value):
                differs = cells.get(column, cell) != cell
                cells[column] = (
                    Unclear("given twice, under keys that are spelled alike.") if differs else cell
                )
        if cells:
            yield Row(f"record {number}", cells)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return Unclear("cut off in the middle of a character.") if _SURROGATE.search(value) else clean(value)
    if isinstance(value, bool):
        return json.dumps(value)
    return "" if value is None else Unclear("a list or an object. Store it as text.")
