"""Draw the manual's pictures from the examples on their own pages.

python docs/make_pictures.py [PAGE ...]

A picture's title in Markdown is the expression that draws it: ![What it shows](pictures/x.png "x.plot()").
The page's Python examples run in order up to its last picture, in a new folder under out/pictures.
"""

import contextlib
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent
STEP = re.compile(
    r'```python\n(?P<code>.*?)```|\]\((?P<file>pictures/\S+) "(?P<drawing>[^\n]*?)"\)', re.DOTALL
)
FILES = {"pairs.csv": "past-tense", "labelled.csv": "animal-or-country"}
"""The files that the examples read, and the built-in tasks that stand for them."""


def copy_files() -> None:
    for file, task in FILES.items():
        shutil.copy(DOCS.parent / "interp_icl" / "tasks" / "data" / f"{task}.csv", file)


def pictures(text: str) -> Iterator[tuple[str, Figure]]:
    """Run a page's examples, and yield each picture with its file as soon as it can be drawn."""
    names: dict[str, Any] = {}
    for step in STEP.finditer(text):
        if step["code"]:
            exec(step["code"], names)
        else:
            yield step["file"], eval(step["drawing"], names)


def up_to_last_picture(text: str) -> str:
    return text[: max((step.end() for step in STEP.finditer(text) if step["file"]), default=0)]


if __name__ == "__main__":
    folder = DOCS.parent / "out" / "pictures"
    for page in [DOCS / f"{name}.md" for name in sys.argv[1:]] or sorted(DOCS.glob("*.md")):
        shutil.rmtree(folder / page.stem, ignore_errors=True)
        (folder / page.stem).mkdir(parents=True)
        with contextlib.chdir(folder / page.stem):
            copy_files()
            for file, figure in pictures(up_to_last_picture(page.read_text())):
                figure.savefig(DOCS / file, dpi=90)
                print(f"Drew {file}", flush=True)
