"""Read pairs from the files that people save. Every cell stays the text that it is."""

from contextlib import suppress
from pathlib import Path

from interp_icl.tasks.files.delimited import from_delimited
from interp_icl.tasks.files.records import from_json, from_parquet
from interp_icl.tasks.files.tables import Columns, Found
from interp_icl.tasks.files.workbooks import from_workbook

WORKBOOKS = ".xlsx", ".xlsm"
MAX_BYTES = 200 * 2**20
MAX_UNPACKED_BYTES = 2 * MAX_BYTES


def read_pairs(path: Path, columns: Columns, header: bool, sheet: str | None) -> Found:
    """Read a pair file. Errors name the file and, where there is one, the row."""
    with suppress(RuntimeError):  # "~pairs.csv" names no user
        path = path.expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"There is no pair file at {path}.")
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB.")
        if columns is not None and not header:
            raise ValueError("columns are names from the header, so they do not go with header=False.")
        if suffix in WORKBOOKS:
            return from_workbook(path, columns, header, sheet, MAX_UNPACKED_BYTES)
        if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
            raise ValueError(f"{suffix} workbooks are not supported. Save it as .xlsx or as UTF-8 CSV.")
        if sheet is not None:
            raise ValueError("only a workbook has sheets.")
        if suffix == ".parquet":
            return from_parquet(path, columns, MAX_UNPACKED_BYTES)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return from_json(_text(path), suffix != ".json", columns, header)
        if suffix in (".csv", ".tsv", ".tab", ".txt"):
            return from_delimited(_text(path), columns, header)
        raise ValueError("its name must end in .csv, .tsv, .txt, .json, .jsonl, .parquet or .xlsx.")
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from None


def has_usual_columns(path: Path, sheet: str | None = None) -> bool:
    """Whether a file can be read by its columns named input and output."""
    try:
        read_pairs(path, ("input", "output"), True, sheet)
    except ValueError:
        return False
    return True


def _text(path: Path) -> str:
    advice = "Save it as UTF-8 (in Excel: 'CSV UTF-8')."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"it is not UTF-8 text. {advice}") from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"line {line} holds a NUL byte, as UTF-16 and binary files do. {advice}")
    return text
