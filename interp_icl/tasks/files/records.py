"""Pairs from records with named values: JSON, JSON Lines, Parquet, data frames and datasets."""

import json
import numbers
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from interp_icl.prompts.cells import Answers
from interp_icl.tasks.files.tables import Columns, Found, Row, Unclear, chosen_names, clean, from_rows

_SURROGATE = re.compile("[\ud800-\udfff]")
_SHORT_FLOATS = ["float16", "float32"]
_COLLECTIONS = "examples", "samples", "Instances"  # BIG-bench, relation files, Super-NaturalInstructions


def is_table(data: Any) -> bool:
    return isinstance(data, pd.DataFrame) or hasattr(data, "features")


def from_columns(table: Any, columns: Columns) -> Found:
    """Of a data frame or a dataset."""
    if isinstance(table, pd.DataFrame):
        if not table.columns.is_unique:
            raise ValueError("The table has several columns of one name.")
        short = dict.fromkeys(table.select_dtypes(_SHORT_FLOATS), str)
        cells = table.astype(short).astype(object).where(table.notna(), None)
        return _from_records(cells.to_dict("records"), columns)
    features, records = table.features or {}, table.with_format(None)
    return _from_records(
        [{key: _as_shown(value, features.get(key)) for key, value in own.items()} for own in records], columns
    )


def _as_shown(value: Any, feature: Any) -> Any:
    """A class by its name, and 0.1 in float32 as 0.1."""
    if isinstance(value, list):
        return [_as_shown(own, getattr(feature, "feature", None)) for own in value]
    if value is not None and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    is_short = value is not None and getattr(feature, "dtype", None) in _SHORT_FLOATS
    return np.dtype(feature.dtype).type(value) if is_short else value


def from_parquet(path: Path, columns: Columns, max_unpacked: int) -> Found:
    """As a dataset, since a file from the Hugging Face hub holds its class names."""
    import datasets  # slow to import
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    if sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)) > max_unpacked:
        raise ValueError(f"it unpacks to more than the limit of {max_unpacked >> 20} MB.")
    return from_columns(datasets.Dataset(file.read(), fingerprint="pairs"), columns)


def from_json(text: str, lines: bool, columns: Columns, header: bool) -> Found:
    """``lines`` says that the file is named as JSON Lines, so that a lone object is one record."""
    values = _values(text)
    data = values[0] if len(values) == 1 else values
    if lines and not (isinstance(data, list) and all(isinstance(item, list | dict) for item in data)):
        data = values
    if isinstance(data, dict):
        data, header = _records(data, columns), False
    if not isinstance(data, list) or {type(record) for record in data} not in ({dict}, {list}):
        raise ValueError("it must hold a list of objects or of [input, output] lists, and at least one.")
    if isinstance(data[0], dict):
        return _from_records(data, columns)
    named = header and [str(cell).casefold() for cell in data[0]] == ["input", "output"]
    if header and not named and columns is None and (known := chosen_names(map(str, data[0]), None)):
        raise ValueError(
            f"its first list, {data[0][:12]}, could be a header or a pair. Pass columns={tuple(known)}, or "
            f"header=False (--columns {' '.join(known)}, or --no-header)."
        )
    return from_rows(_rows(enumerate(record) for record in data), columns, named or columns is not None)


def _from_records(records: list[Any], columns: Columns) -> Found:
    for record in records:
        if isinstance(scores := record.get("target_scores"), dict) and "target" not in record:
            scores = {choice: float(score) for choice, score in scores.items() if score is not None}
            record["target"] = [choice for choice, score in scores.items() if score == max(scores.values())]
    names = {key: clean(str(key)).casefold() for record in records for key in record}
    spellings = {name: clean(str(key)) for key, name in names.items()}
    index = {name: column for column, name in enumerate(spellings)}
    keys = Row("the names", {column: spellings[name] for name, column in index.items() if name})
    rows = _rows(((index[names[key]], value) for key, value in record.items()) for record in records)
    return from_rows(chain([keys], rows), columns, True, keyed=True)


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


def _records(data: dict[str, Any], columns: Columns) -> list[Any]:
    """The records that one object holds."""
    lists = {name: value for name, value in data.items() if isinstance(value, list)}
    if set(lists) >= {"columns", "data"}:  # pandas: orient="split"
        return pd.DataFrame(data["data"], columns=data["columns"], dtype=object).to_dict("records")
    nested = [name for name, own in lists.items() if own and isinstance(own[0], list | dict)]
    if names := [name for name in _COLLECTIONS if name in nested] or nested * (len(lists) == 1):
        return lists[names[0]]
    if all(isinstance(value, dict) for value in data.values()):  # pandas: by column, or by index
        by_column = chosen_names(data, columns) or all(key.isdigit() for own in data.values() for key in own)
        return (
            pd.DataFrame(data, dtype=object).fillna("").to_dict("records")
            if by_column
            else list(data.values())
        )
    if chosen_names(lists, columns):
        if len(sizes := {len(column) for column in lists.values()}) > 1:
            raise ValueError(f"its columns differ in length, from {min(sizes)} to {max(sizes)} values.")
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if lists:
        raise ValueError(
            f"its lists {list(lists)[:12]} could be columns or answers. Name the columns with columns=."
        )
    single = len(data) == 2 and chosen_names(data, columns)
    return [data] if single else [list(entry) for entry in data.items()]  # {"hot": "cold", ...}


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
    if isinstance(value, list | tuple | np.ndarray):
        answers = [cell for own in value if (cell := _cell(own))]
        unclear = [cell for cell in answers if isinstance(cell, Unclear)]
        return Answers(answers) if len(answers) > 1 and not unclear else next(iter(unclear or answers), "")
    if isinstance(value, numbers.Real):
        return str(value)
    return "" if value is None else Unclear(f"a {type(value).__name__}. Store it as text.")
