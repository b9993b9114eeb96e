"""The clean and corrupted texts that a table holds."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from interp_icl.prompts.cells import Answers
from interp_icl.tasks.files.cells import as_written, checked_text
from interp_icl.tasks.files.columns import CONTRAST_NEEDS, ContrastColumns, PairColumns, contrast_names
from interp_icl.tasks.files.reading import opened
from interp_icl.tasks.files.records import from_columns, from_records, is_table
from interp_icl.tasks.files.tables import Table

_OPENING_MARKS = "([{<\"'`“‘«-–—/\\_=+*^$€£@#"
_CLOSING_MARKS = ")]}>\"'`”’».,;:!?%"
_OPEN_NUMBER = re.compile(r"\d[.,:]?\Z")
_ASK_FOR_SEPARATOR = (
    "Say what stands before every answer: separator='' for nothing, ' ' for a space or '\\n' for a line "
    "break (--separator '', and so on)."
)
_SHOWN = 30  # characters of a text's end


class ContrastRow(NamedTuple):
    """A text, the same with something changed, the right answer to the first, and a wrong one."""

    clean: str
    corrupted: str | None
    answer: str
    foil: str | None = None


def holds_contrast(path: Path, sheet: str | None = None) -> bool:
    """Whether a file that could hold pairs or a contrast holds a contrast."""
    try:
        with opened(path, PairColumns(), sheet=sheet) as table:
            return contrast_names(table.names) is not None
    except (ValueError, OSError):
        return False


def from_python(rows: Any) -> Table:
    """The table of some tuples or dicts, or of a data frame or a dataset."""
    if is_table(rows):
        return from_columns(rows, ContrastColumns())
    if isinstance(rows, str | Path | Mapping) or not isinstance(rows, Iterable):
        raise ValueError("Contrast takes a list of rows. To read a file, use Contrast.from_file(path).")
    records = [_record(row, number) for number, row in enumerate(rows, 1)]
    if not records:
        raise ValueError("A contrast needs at least one row.")
    return from_records(records, ContrastColumns())


def _record(row: Any, number: int) -> dict[Any, Any]:
    if isinstance(row, Mapping):
        return dict(row)
    if not isinstance(row, list | tuple) or len(row) not in (3, 4):
        raise ValueError(
            f"Row {number} must be (clean, corrupted, answer), the same with a foil, or a dict; not {row!r}."
        )
    return dict(zip(ContrastRow._fields, row, strict=False))


def contrast_rows(table: Table, separator: str | None) -> list[ContrastRow]:
    """Check each row. A column with nothing in it counts as left out."""
    entries = list(table.rows)
    if not entries:
        raise ValueError("it has a header but no rows.")
    used = {}
    for column, field in enumerate(contrast_names(table.names) or ()):
        if field in ("clean", "answer") or any(cells[column] for _, cells in entries):
            used[field] = column
    if "corrupted" not in used and "foil" not in used:
        raise ValueError(f"it has neither corrupted texts nor foils. {CONTRAST_NEEDS}")
    is_padded = any(name != as_written(name) for name in table.names)  # then spaces are only its layout
    rows = []
    for place, cells in entries:
        texts = {
            field: _one_text(cells[column], table.names[column], place) for field, column in used.items()
        }
        row = ContrastRow(texts["clean"], texts.get("corrupted"), texts["answer"], texts.get("foil"))
        if row.answer == row.foil:
            raise ValueError(f"in {place}, the answer and the foil are both {row.answer!r}.")
        for text, answer in product(
            filter(None, (row.clean, row.corrupted)), filter(None, (row.answer, row.foil))
        ):
            gap = _written_gap(text, answer)
            _check_gap(text, gap.strip(" ") if is_padded else gap, answer, separator, place)
        rows.append(row)
    return rows


def _one_text(cell: str, column: str, place: str) -> str:
    if isinstance(cell, Answers):
        raise ValueError(f"in {place}, the {column!r} cell is a list. Store one text in it.")
    return checked_text(cell, column, place)


def _check_gap(text: str, gap: str, answer: str, separator: str | None, place: str) -> None:
    """The wrong gap before an answer would score other tokens, and nothing in a result would show it."""
    if separator is None and _may_need_no_space(text, answer):
        problem = f"may or may not take a space between them. {_ASK_FOR_SEPARATOR}"
    elif separator is None and gap.strip(" \xa0"):
        problem = f"have a line break or a tab between them, which would be dropped. {_ASK_FOR_SEPARATOR}"
    elif separator == "" and gap:
        problem = (
            "have space between them, which the empty separator would drop. "
            "Remove that space, or keep it with separator=' ' (--separator ' ')."
        )
    else:
        return
    ending = as_written(text)[-_SHOWN:]
    raise ValueError(f"in {place}, the text that ends in {ending!r} and {as_written(answer)!r} {problem}")


def _may_need_no_space(text: str, answer: str) -> bool:
    continues_a_number = answer[0].isdigit() and _OPEN_NUMBER.search(text[-2:]) is not None
    is_unspaced_script = any(
        unicodedata.east_asian_width(letter) in ("W", "F") for letter in (text[-1], answer[0])
    )
    return (
        continues_a_number or is_unspaced_script or text[-1] in _OPENING_MARKS or answer[0] in _CLOSING_MARKS
    )


def _written_gap(text: str, answer: str) -> str:
    """The white space that the cells had after the text and before the answer."""
    before = as_written(text)
    after = as_written(answer)
    return before.removeprefix(before.rstrip()) + after.removesuffix(after.lstrip())
