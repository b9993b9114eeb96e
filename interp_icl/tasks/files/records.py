"""Tables from records with named values: dicts, data frames, datasets and Parquet."""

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
from interp_icl.tasks.files.cells import Row, Unclear, column_key, tidy
from interp_icl.tasks.files.columns import Columns
from interp_icl.tasks.files.tables import Table, from_rows

_SURROGATE = re.compile("[\ud800-\udfff]")
_SHORT_FLOATS = ["float16", "float32"]


def is_table(data: Any) -> bool:
    return isinstance(data, pd.DataFrame) or hasattr(data, "features")


def from_columns(data: Any, columns: Columns) -> Table:
    """Of a data frame or a dataset."""
    if not is_table(data):
        raise ValueError(f"Expected a DataFrame or one split of a Dataset, not a {type(data).__name__}.")
    records = _frame_records(data) if isinstance(data, pd.DataFrame) else _dataset_records(data)
    return from_records(records, columns)


def _frame_records(frame: pd.DataFrame) -> list[Any]:
    if not frame.columns.is_unique:
        raise ValueError("The table has several columns of one name.")
    as_text = dict.fromkeys(frame.select_dtypes(_SHORT_FLOATS), str)
    cells = frame.astype(as_text).astype(object)
    return cells.where(frame.notna(), None).to_dict("records")


def _dataset_records(dataset: Any) -> list[Any]:
    features = dataset.features or {}
    return [
        {key: _as_shown(value, features.get(key)) for key, value in record.items()}
        for record in dataset.with_format(None)
    ]


def _as_shown(value: Any, feature: Any) -> Any:
    """A class by its name, and 0.1 in float32 as 0.1."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_as_shown(entry, getattr(feature, "feature", None)) for entry in value]
    if hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    if getattr(feature, "dtype", None) in _SHORT_FLOATS:
        return np.dtype(feature.dtype).type(value)
    return value


def from_parquet(path: Path, columns: Columns, max_unpacked: int) -> Table:
    """As a dataset, since a file from the Hugging Face hub holds its class names."""
    import datasets  # slow to import
    from pyarrow import parquet

    file = parquet.ParquetFile(path)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if sum(group.total_byte_size for group in groups) > max_unpacked:
        raise ValueError(f"it unpacks to more than the limit of {max_unpacked >> 20} MB.")
    return from_columns(datasets.Dataset(file.read(), fingerprint="pairs"), columns)


def from_records(records: list[Any], columns: Columns) -> Table:
    """Of dicts. Keys that are spelled alike are one column."""
    records = [_with_best_choices(record) for record in records]
    keys = dict.fromkeys(chain.from_iterable(records))
    spellings = {column_key(key): tidy(str(key)) for key in keys}
    numbered = {name: column for column, name in enumerate(spellings)}
    column_of = {key: numbered[column_key(key)] for key in keys}
    header = Row("the names", {column: spellings[name] for name, column in numbered.items() if name})
    rows = numbered_rows(((column_of[key], value) for key, value in record.items()) for record in records)
    return from_rows(chain([header], rows), columns, header=True, keyed=True)


def _with_best_choices(record: dict[Any, Any]) -> dict[Any, Any]:
    """BIG-bench scores each choice, in place of giving the target."""
    if not isinstance(record.get("target_scores"), dict) or "target" in record:
        return record
    scores = {choice: float(score) for choice, score in record["target_scores"].items() if score is not None}
    best = max(scores.values(), default=None)
    return record | {"target": [choice for choice, score in scores.items() if score == best]}


def numbered_rows(records: Iterable[Iterable[tuple[int, Any]]]) -> Iterator[Row]:
    """Each record gives its values with the numbers of their columns."""
    for number, record in enumerate(records, 1):
        cells: dict[int, str] = {}
        for column, value in record:
            cell = _cell(value)
            if cell and cells.setdefault(column, cell) != cell:
                cells[column] = Unclear("given twice, under keys that are spelled alike.")
        if cells:
            yield Row(f"record {number}", cells)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return Unclear("cut off in the middle of a character.") if _SURROGATE.search(value) else tidy(value)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, list | tuple | np.ndarray):
        return _list_cell(value)
    if isinstance(value, numbers.Real):
        return str(value)
    return "" if value is None else Unclear(f"a {type(value).__name__}. Store it as text.")


def _list_cell(values: Iterable[Any]) -> str:
    answers = [cell for cell in map(_cell, values) if cell]
    if unclear := [cell for cell in answers if isinstance(cell, Unclear)]:
        return unclear[0]
    if len(answers) > 1:
        return Answers(answers)
    return answers[0] if answers else ""
