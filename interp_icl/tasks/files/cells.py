"""The cells and rows that a reader of any format gives."""

import unicodedata
from typing import NamedTuple

_INVISIBLE = "\ufeff\u200b"  # byte-order mark, zero-width space


class Unclear(str):
    """Stands for a cell whose text cannot be known, and says why. It is an error only in a used column."""


class Tidied(str):
    """A cell that ``tidy`` has changed."""

    written: str


class Row(NamedTuple):
    """A non-empty row."""

    place: str
    cells: dict[int, str]  # only the filled ones, so that a ragged table costs no more than it holds


def tidy(written: str) -> str:
    """Text without the space around it, and with accents joined to their letters."""
    text = written.strip()
    if not text.isascii():
        text = text.strip(_INVISIBLE).strip()
        joined = unicodedata.normalize("NFC", text)
        if len(joined) < len(text):  # NFC alone would also swap lookalike signs
            text = joined
    if len(text) == len(written):
        return text
    tidied = Tidied(text)
    tidied.written = written
    return tidied


def as_written(cell: str) -> str:
    return cell.written if isinstance(cell, Tidied) else cell


def column_key(name: object) -> str:
    """Equal for names of columns that differ only in letter case or in the space around them."""
    return tidy(str(name)).casefold()


def checked_text(cell: str, column: str, place: str) -> str:
    """The text of a cell that is needed."""
    if isinstance(cell, Unclear):
        raise ValueError(f"in {place}, the {column!r} cell is {cell}")
    if not cell:
        raise ValueError(f"in {place}, the {column!r} cell is empty. Fill it, or remove the row.")
    return cell
