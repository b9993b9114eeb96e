"""Open the files that people save, by their format. Every cell stays the text that it is."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from interp_icl.tasks.files.columns import Columns, PairColumns
from interp_icl.tasks.files.delimited import from_delimited
from interp_icl.tasks.files.json_text import from_json
from interp_icl.tasks.files.records import from_parquet
from interp_icl.tasks.files.tables import Table
from interp_icl.tasks.files.workbooks import opened_workbook

WORKBOOKS = ".xlsx", ".xlsm"
MAX_BYTES = 200 * 2**20
MAX_UNPACKED_BYTES = 2 * MAX_BYTES


@contextmanager
def opened(path: Path, columns: Columns, header: bool = True, sheet: str | None = None) -> Iterator[Table]:
    """A file's table. An error, here or while its rows are read, names the file."""
    with suppress(RuntimeError):  # "~pairs.csv" names no user
        path = path.expanduser()
    if not path.is_file():
        kind = "pair file" if isinstance(columns, PairColumns) else "file"
        raise FileNotFoundError(f"There is no {kind} at {path}.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB.")
        if columns.are_given and not header:
            raise ValueError("columns are names from the header, so they do not go with header=False.")
        if path.suffix.lower() in WORKBOOKS:
            with opened_workbook(path, columns, header, sheet, MAX_UNPACKED_BYTES) as table:
                yield table
        else:
            yield _single_table(path, columns, header, sheet)
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def _single_table(path: Path, columns: Columns, header: bool, sheet: str | None) -> Table:
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise ValueError(f"{suffix} workbooks are not supported. Save it as .xlsx or as UTF-8 CSV.")
    if sheet is not None:
        raise ValueError("only a workbook has sheets.")
    if suffix == ".parquet":
        return from_parquet(path, columns, MAX_UNPACKED_BYTES)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return from_json(_text(path), columns, header, lines=suffix != ".json")
    if suffix in (".csv", ".tsv", ".tab", ".txt"):
        return from_delimited(_text(path), columns, header)
    raise ValueError("its name must end in .csv, .tsv, .txt, .json, .jsonl, .parquet or .xlsx.")


def _text(path: Path) -> str:
    advice = "Save it as UTF-8 (in Excel: 'CSV UTF-8')."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"it is not UTF-8 text. {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"line {line} holds a NUL byte, as UTF-16 and binary files do. {advice}")
    return text
