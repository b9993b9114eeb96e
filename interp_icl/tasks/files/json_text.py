"""Tables from JSON and JSON Lines, in the shapes that programs and public data sets write."""

import json
from typing import Any

import pandas as pd

from interp_icl.tasks.files.columns import NAMES_SHOWN, Columns, contrast_names
from interp_icl.tasks.files.records import from_records, numbered_rows
from interp_icl.tasks.files.tables import Table, from_rows

_COLLECTIONS = "examples", "samples", "Instances"  # BIG-bench, relation files, Super-NaturalInstructions
_CONTEXT = 30  # characters shown on each side of a syntax error


def from_json(text: str, columns: Columns, header: bool, lines: bool) -> Table:
    """``lines`` says that the file is named as JSON Lines, so that a lone object is one record."""
    values = _values(text)
    data = values[0] if len(values) == 1 else values
    if lines and not (isinstance(data, list) and all(isinstance(item, list | dict) for item in data)):
        data = values
    if isinstance(data, dict):
        data = _records(data, columns)
        header = False
    if not isinstance(data, list) or {type(record) for record in data} not in ({dict}, {list}):
        raise ValueError("it must hold a list of objects or of [input, output] lists, and at least one.")
    if isinstance(data[0], dict):
        return from_records(data, columns)
    has_header = columns.are_given or (header and _is_header(data[0], columns))
    return from_rows(numbered_rows(map(enumerate, data)), columns, has_header)


def _is_header(first_list: list[Any], columns: Columns) -> bool:
    """Lists are usually pairs, so only names that leave no doubt make a header."""
    names = [str(cell).casefold() for cell in first_list]
    if names == ["input", "output"] or contrast_names(names):
        return True
    if known := columns.among(names):
        raise ValueError(
            f"its first list, {first_list[:NAMES_SHOWN]}, could be a header or a pair. Pass "
            f"columns={tuple(known)}, or header=False (--columns {' '.join(known)}, or --no-header)."
        )
    return False


def _without_repeats(entries: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(entries)
    if len(record) < len(entries):
        raise ValueError("an object repeats a key, which would lose a value. Use a list of pairs.")
    return record


def _values(text: str) -> list[Any]:
    """The file's one value, or the value on each of its lines."""
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_without_repeats
    )
    lines_above = 0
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
            lines_above += 1
        return values
    except json.JSONDecodeError as error:
        line = error.doc.split("\n", error.lineno)[error.lineno - 1]
        near = line[max(0, error.colno - _CONTEXT) : error.colno + _CONTEXT].strip()
        raise ValueError(
            f"line {lines_above + error.lineno} is not valid JSON: {error.msg}, near {near!r}."
        ) from None
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply.") from None


def _records(data: dict[str, Any], columns: Columns) -> list[Any]:
    """The records that one object holds."""
    lists = {name: value for name, value in data.items() if isinstance(value, list)}
    if set(lists) >= {"columns", "data"}:  # pandas: orient="split"
        return pd.DataFrame(data["data"], columns=data["columns"], dtype=object).to_dict("records")
    if collection := _collection(lists):
        return collection
    if all(isinstance(value, dict) for value in data.values()):  # pandas: by column, or by index
        if columns.among(data) or all(key.isdigit() for column in data.values() for key in column):
            return pd.DataFrame(data, dtype=object).fillna("").to_dict("records")
        return list(data.values())
    if columns.among(lists):
        return _transposed(lists)
    if lists:
        shown = list(lists)[:NAMES_SHOWN]
        raise ValueError(f"its lists {shown} could be columns or answers. {columns.advice}")
    if len(columns.among(data) or ()) == len(data):
        return [data]
    return [list(entry) for entry in data.items()]  # {"hot": "cold", ...}


def _collection(lists: dict[str, list[Any]]) -> list[Any] | None:
    """The list of records that has a well-known name, or else is the only list."""
    for name in list(lists) if len(lists) == 1 else _COLLECTIONS:
        entries = lists.get(name)
        if entries and isinstance(entries[0], list | dict):
            return entries
    return None


def _transposed(lists: dict[str, list[Any]]) -> list[dict[str, Any]]:
    sizes = {len(column) for column in lists.values()}
    if len(sizes) > 1:
        raise ValueError(f"its columns differ in length, from {min(sizes)} to {max(sizes)} values.")
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
