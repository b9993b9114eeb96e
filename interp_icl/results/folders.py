"""Output folders. A save replaces the earlier result or report there, and never any other file."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from interp_icl.results.storage import DESCRIPTION, FORMAT, VALUES, as_json, description_inside, read_json

PROGRESS = ".progress"
"""The folder inside ``--out`` that holds unfinished sweeps."""
LISTING = "parts.json"
PAGE = "report.html"
RESULT_FILES = (DESCRIPTION, VALUES)
_WRITING = ".writing-"


def report_files(main: str, others: Iterable[str]) -> list[str]:
    """The files of a report with these parts. A name that cannot be a file's own is refused."""
    files = [*RESULT_FILES, PAGE, LISTING]
    at_top = set(files)
    for name in dict.fromkeys([main, *others]):
        if not isinstance(name, str) or not name or name[0] == "." or "\\" in name or Path(name).name != name:
            raise ValueError(f"The part {name!r} needs a plain file name: no slash, and no dot at its start.")
        entries = {f"{name}.csv".casefold(), name.casefold()}
        if entries & at_top:
            raise ValueError(f"The part {name!r} would share a file name with another part of the report.")
        at_top |= entries
        files += [f"{name}.csv", *(f"{name}/{file}" for file in RESULT_FILES if name != main)]
    return files


def _ours(path: Path) -> dict[str, Any]:
    """A JSON file's content, if it is there and this package wrote it."""
    try:
        return read_json(path)
    except (OSError, ValueError):
        return {}


def saved_kind(folder: Path) -> str | None:
    """The class of the result at the top of a folder."""
    return (description_inside(folder / VALUES) or _ours(folder / DESCRIPTION)).get("kind")


def earlier_files(folder: Path) -> set[str]:
    """The files that the result or report in a folder calls its own. None is reached through a link."""
    listed = _ours(folder / LISTING).get("files")
    names = {*map(str, listed), LISTING} if isinstance(listed, list) else set()
    if saved_kind(folder):
        names |= set(RESULT_FILES)
    root = folder.resolve()
    return {
        name for name in names if root in (root / name).parents and (root / name).resolve() == root / name
    }


def foreign_files(folder: Path, files: Iterable[str]) -> list[str]:
    """What stands in the way of these files, and belongs to no earlier result or report of the folder."""
    earlier = earlier_files(folder)
    found = []
    for name in files:
        path = folder / name
        if path.parent != folder and (path.parent.is_symlink() or path.parent.is_file()):
            found.append(path.parent.name)
        elif path.is_dir() or (os.path.lexists(path) and name not in earlier):
            found.append(name)
    return list(dict.fromkeys(found))


def check_free(folder: Path, files: Collection[str], overwrite: bool) -> None:
    """Refuse a folder in which ``files`` cannot be saved without a loss."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir():
        what = "a file" if nearest.exists() else "a link that leads nowhere"
        raise FileExistsError(f"{nearest} is {what}, and the output is a folder. Choose another path.")
    if not overwrite and any(not path.name.startswith((PROGRESS, _WRITING)) for path in folder.glob("*")):
        raise FileExistsError(
            f"{folder} already exists. Choose another folder, or overwrite it (--overwrite)."
        )
    if foreign := foreign_files(folder, files):
        raise FileExistsError(
            f"{folder} holds {', '.join(foreign)}, which no earlier report there lists as its own. Only a "
            "report's own files are overwritten. Choose another folder, or move them."
        )
    whole = folder.resolve()
    if (folder / VALUES).exists() and f"{whole.name}/{VALUES}" in earlier_files(whole.parent):
        raise FileExistsError(f"{folder} is a part of the report in {whole.parent}. Choose another folder.")


@contextmanager
def reserved(folder: Path, files: Collection[str], overwrite: bool) -> Iterator[None]:
    """Check a folder before the work, and keep other commands out of it until the work is saved."""
    check_free(folder, files, overwrite)
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    lock_file = folder / f"{_WRITING}lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(lock_file).acquire(blocking=False)
        except Timeout:
            raise FileExistsError(f"Another command is writing to {folder}. Choose another folder.") from None
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows removes it on release
                    lock_file.unlink()
    finally:
        for path in made:
            with suppress(OSError):  # it holds something by now
                path.rmdir()


@contextmanager
def staged(folder: Path, files: Collection[str], overwrite: bool) -> Iterator[Path]:
    """Yield an empty folder for ``files``, which replace the earlier save once all of them are written."""
    check_free(folder, files, overwrite)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_WRITING, dir=folder) as name:
        scratch = Path(name)
        earlier = earlier_files(folder)
        try:
            yield scratch
            _write_listing(scratch / LISTING, files)
            _write_listing(scratch / _WRITING, {*files, *earlier})
        except OSError as error:
            raise OSError(
                f"Cannot write to {folder}: {error.strerror or error}. What was saved there before is whole."
            ) from None
        _move_in(scratch, folder, files, earlier)


def _write_listing(path: Path, files: Iterable[str]) -> None:
    listed = sorted(set(files) - {LISTING})
    path.write_text(as_json({"format": FORMAT, "files": listed}, indent=2), encoding="utf-8")


def _move_in(scratch: Path, folder: Path, files: Collection[str], earlier: set[str]) -> None:
    """In an order in which a kill leaves every result whole, and no table or page beside other values."""
    listed = LISTING in earlier or LISTING in files
    if listed:  # the next save then knows the files of both as its own
        (scratch / _WRITING).replace(folder / LISTING)
    for name in earlier - {LISTING}:
        path = folder / name
        only_description = path.name == DESCRIPTION and not description_inside(path.with_name(VALUES))
        if path.name != VALUES and not only_description:
            path.unlink(missing_ok=True)
    values_first = sorted(set(files) - {LISTING}, key=lambda name: (not name.endswith(VALUES), name))
    for name in values_first:
        (folder / name).parent.mkdir(exist_ok=True)
        (scratch / name).replace(folder / name)
    for name in earlier - {LISTING, *files}:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # it holds other files
            (folder / name).parent.rmdir()
    if LISTING in files:
        (scratch / LISTING).replace(folder / LISTING)
    elif listed:
        (folder / LISTING).unlink()
