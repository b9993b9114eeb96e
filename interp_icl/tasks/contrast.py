"""A task given as clean texts, each with its answer and with a corrupted text, a foil or both."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from interp_icl.checks import whole_number
from interp_icl.prompts.core import Prompts
from interp_icl.prompts.free_text import free_text_prompts
from interp_icl.prompts.tokens import tokenizer_of
from interp_icl.tasks.files.columns import ContrastColumns, listed
from interp_icl.tasks.files.contrasts import ContrastRow, contrast_rows, from_python
from interp_icl.tasks.files.reading import opened
from interp_icl.tasks.files.records import from_columns
from interp_icl.tasks.files.tables import Table
from interp_icl.tasks.text import DEFAULT_PROMPTS


class Contrast:
    """Your own clean and corrupted texts, from which paired prompts are drawn.

    Attributes:
        rows: ``(clean, corrupted, answer, foil)`` for each text, given as tuples or as dicts with those keys.
            Either the corrupted texts or the foils may be left out.
        separator: All that stands between a text and its answer, as the space around every cell is dropped.
            By default it is one space, and a row for which that is in doubt is refused.
        name: Recorded in results.
        source: Where the rows came from, also recorded.
    """

    def __init__(
        self,
        rows: Iterable[Sequence[Any] | Mapping[str, Any]] | Table,
        name: str = "contrast",
        source: str = "",
        *,
        separator: str | None = None,
    ) -> None:
        if not isinstance(separator, str | None):
            raise ValueError(f"separator must be text, such as '' or ' ', not {separator!r}.")
        self.rows = contrast_rows(rows if isinstance(rows, Table) else from_python(rows), separator)
        self.separator = " " if separator is None else separator
        self.name = name
        self.source = source

    @classmethod
    def from_file(
        cls, path: str | Path, sheet: str | None = None, *, separator: str | None = None
    ) -> Contrast:
        """Read the columns clean, corrupted, answer and foil from CSV, TSV, JSON, Parquet or xlsx.

        Args:
            sheet: The sheet of a workbook in which several hold such columns.
        """
        path = Path(path)
        with opened(path, ContrastColumns(), sheet=sheet) as table:
            return cls(table, path.stem, f"{path.name}, {listed(table.names)}", separator=separator)

    @classmethod
    def from_table(cls, table: Any, *, name: str = "contrast", separator: str | None = None) -> Contrast:
        """Read the same columns from a ``DataFrame`` or from a Hugging Face ``Dataset``."""
        found = from_columns(table, ContrastColumns())
        return cls(found, name, listed(found.names), separator=separator)

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        source = f" ({self.source})" if self.source else ""
        example = self.rows[0].clean + self.separator + self.rows[0].answer
        return f"Contrast {self.name!r}{source}: {len(self)} rows, such as {example!r}"

    def drawn(self, n: int | None = None, seed: int = 0) -> list[int]:
        """The numbers of the rows that ``prompts`` draws, in its order. Equal rows count as one."""
        first_of: dict[ContrastRow, int] = {}
        for number, row in enumerate(self.rows):
            first_of.setdefault(row, number)
        distinct = list(first_of.values())
        count = DEFAULT_PROMPTS if n is None else whole_number("n", n, 1)
        if n is not None and count > len(distinct):
            raise ValueError(
                f"Too few rows: {self.name!r} has {len(distinct)} different ones, and n is {count}. "
                "No row is drawn twice."
            )
        random.Random(whole_number("seed", seed, 0)).shuffle(distinct)
        return distinct[:count]

    def prompts(
        self, model: Any, n: int | None = None, seed: int = 0, bos: bool = True
    ) -> tuple[Prompts, Prompts | None]:
        """The clean and the corrupted prompts of a sample of rows. Both have the same answers and foils.

        Without corrupted texts, the second is None.

        Args:
            n: The number of rows; by default 64, or all if there are fewer. No row is drawn twice.
            bos: Start with the beginning-of-sequence token, if the model has one.
        """
        rows = [self.rows[number] for number in self.drawn(n, seed)]
        about = {"task": self.name, "seed": int(seed), "separator": self.separator, "bos": bool(bos)}
        if self.source:
            about["source"] = self.source
        clean = self._prompts(model, [row.clean for row in rows], rows, bos, about)
        corrupted_texts = [row.corrupted for row in rows if row.corrupted]
        if not corrupted_texts:
            return clean, None
        corrupted = self._prompts(model, corrupted_texts, rows, bos, about | {"control": "corrupted texts"})
        return clean, replace(corrupted, queries=clean.queries)  # each stands for its clean text

    def _prompts(
        self, model: Any, texts: list[str], rows: list[ContrastRow], bos: bool, about: dict[str, Any]
    ) -> Prompts:
        """Spaces that end the separator go with the answer, as tokenizers join a space to the next word."""
        ending = self.separator.rstrip(" ")
        spaces = self.separator.removeprefix(ending)
        contexts = [text + ending for text in texts]
        answers = [spaces + row.answer for row in rows]
        foils = [spaces + row.foil for row in rows if row.foil]
        if not spaces:
            _refuse_merging(model, contexts, answers)
            _refuse_merging(model, contexts, foils)
        pieces = list(zip(contexts, answers, strict=True))
        prompts = free_text_prompts(model, pieces, foils=foils or None, bos=bos)
        return replace(prompts, settings=about | prompts.settings)


def _refuse_merging(model: Any, contexts: list[str], answers: list[str]) -> None:
    """A token that holds the end of a text too would be scored as if all of it were the answer."""
    tokenizer = tokenizer_of(model)
    for context, answer in zip(contexts, answers, strict=False):
        whole = context + answer
        tokens = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for start, stop in tokens["offset_mapping"]:
            if start < len(context) < stop:
                advice = "Remove that row, or end its text elsewhere."
                if answer.isdigit():
                    advice += " If a spreadsheet dropped a leading zero, as in 8 for 08, put it back."
                raise ValueError(
                    f"The text {context!r} and {answer!r} merge into this model's token "
                    f"{whole[start:stop]!r}, so the answer cannot be scored apart. {advice}"
                )
