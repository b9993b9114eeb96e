"""The input-output pairs that a table holds."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from interp_icl.prompts.cells import Answers, Fields, Pair
from interp_icl.tasks.files.cells import checked_text
from interp_icl.tasks.files.columns import PairColumns, contrast_names
from interp_icl.tasks.files.reading import opened
from interp_icl.tasks.files.records import from_columns
from interp_icl.tasks.files.tables import Table

_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?")
_TOTAL = re.compile(r"(?i)(grand )?(total|sum|count):?")


def read_pairs(
    path: Path, names: Sequence[Any] | None = None, header: bool = True, sheet: str | None = None
) -> tuple[list[Pair], list[str]]:
    """A file's pairs, and the names of the columns that they came from."""
    columns = PairColumns(names)
    with opened(path, columns, header, sheet) as table:
        return _pairs(table, columns), table.names


def table_pairs(data: Any, names: Sequence[Any] | None = None) -> tuple[list[Pair], list[str]]:
    """The same of a data frame or a dataset."""
    columns = PairColumns(names)
    table = from_columns(data, columns)
    return _pairs(table, columns), table.names


def has_usual_columns(path: Path, sheet: str | None = None) -> bool:
    """Whether a file can be read by its columns named input and output."""
    try:
        read_pairs(path, ("input", "output"), sheet=sheet)
    except ValueError:
        return False
    return True


def _pairs(table: Table, columns: PairColumns) -> list[Pair]:
    if not columns.are_given and contrast_names(table.names):
        raise ValueError(
            "it holds clean and corrupted texts, not pairs. Read it with icl.Contrast, or give it to a "
            "command as --task. To take two of its columns as pairs, name them with columns=, or --columns."
        )
    pairs = [_pair(cells, table.names, place) for place, cells in table.rows]
    if not pairs:
        raise ValueError("it has a header but no pairs.")
    if not table.keyed and _ends_in_total(pairs):
        raise ValueError(f"the last pair, {pairs[-1]}, could be a total. Remove it, or move it up.")
    return pairs


def _pair(cells: list[str], names: list[str], place: str) -> Pair:
    *inputs, output = [checked_text(cell, name, place) for cell, name in zip(cells, names, strict=True)]
    for text in inputs:
        if isinstance(text, Answers):
            raise ValueError(f"in {place}, the input is a list. Store it as text.")
    if len(inputs) == 1:
        return inputs[0], output
    return Fields(dict(zip(names[:-1], inputs, strict=True))), output


def _ends_in_total(pairs: list[Pair]) -> bool:
    label, value = pairs[-1]
    if not (_TOTAL.fullmatch(label) and _NUMBER.fullmatch(value)):
        return False
    *numbers, total = [float(output.replace(",", ".")) for _, output in pairs if _NUMBER.fullmatch(output)]
    counts_them = total == len(pairs) - 1
    sums_them = len(numbers) > 1 and math.isclose(total, sum(numbers))
    return counts_them or sums_them
