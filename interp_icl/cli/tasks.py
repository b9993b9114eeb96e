"""Read the tasks that a command's options name."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from interp_icl.tasks.files.pairs import has_usual_columns
from interp_icl.tasks.files.reading import WORKBOOKS
from interp_icl.tasks.text import TextTask, names_a_file


def text_tasks(sources: Sequence[str], reading: dict[str, Any]) -> list[TextTask]:
    """Each reading option holds for every file that it can describe, and must describe at least one."""
    options = [{key: reading[key] for key in reading if _describes(key, source)} for source in sources]
    for unused in set(reading).difference(*options):  # the reader says why it does not fit
        options[0][unused] = reading[unused]
    first = TextTask.named(sources[0], **options[0])
    return [first, *map(_further_task, sources[1:], options[1:])]


def _describes(option: str, source: str) -> bool:
    return Path(source).suffix.lower() in WORKBOOKS if option == "sheet" else names_a_file(source)


def _further_task(source: str, reading: dict[str, Any]) -> TextTask:
    """A file that names its columns input and output is read by those, unless it has the given ones."""
    sheet = {"sheet": reading["sheet"]} if "sheet" in reading else {}
    if reading == sheet or not has_usual_columns(Path(source), **sheet):
        return TextTask.named(source, **reading)
    if "columns" in reading:
        with suppress(ValueError):
            return TextTask.named(source, **reading)
    return TextTask.named(source, **sheet)
