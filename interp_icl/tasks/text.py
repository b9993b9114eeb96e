"""A task given as input-output pairs of text."""

from __future__ import annotations

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from interp_icl.checks import whole_number
from interp_icl.prompts.cells import Pair, all_answers, as_pair, distinct_outputs, distinct_pairs
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, check_size
from interp_icl.prompts.symbols import renamed
from interp_icl.prompts.templates import DEFAULT_TEMPLATE, Format
from interp_icl.prompts.text import Item, from_items
from interp_icl.tasks.builtin import BuiltinName, builtin_pairs
from interp_icl.tasks.drawing import Pool, draw_items, draw_sets
from interp_icl.tasks.files.columns import listed
from interp_icl.tasks.files.pairs import read_pairs, table_pairs
from interp_icl.tasks.files.records import is_table
from interp_icl.tasks.labels import NewLabels, new_names

DEFAULT_PROMPTS = 64


class TextTask:
    """Input-output pairs, from which prompts are drawn.

    Attributes:
        pairs: ``[(input, output), ...]``. An input may be given as a dict of named fields, and an output as a
            list of right answers.
        name: Recorded in results.
        source: Where the pairs came from, also recorded.
    """

    def __init__(self, pairs: Iterable[Pair] | dict[str, str], name: str = "pairs", source: str = "") -> None:
        if isinstance(pairs, str | Path):
            raise ValueError("TextTask takes pairs. Use TextTask.from_file(path) or TextTask.builtin(name).")
        if is_table(pairs):
            pairs, _ = table_pairs(pairs)
        entries = pairs.items() if isinstance(pairs, dict) else pairs
        self.pairs = [as_pair(pair, f"Pair {index}") for index, pair in enumerate(entries)]
        self.name = name
        self.source = source
        if not self.pairs:
            raise ValueError("A task needs at least one pair.")

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        columns: Sequence[Any] | None = None,
        header: bool = True,
        sheet: str | None = None,
    ) -> TextTask:
        """Read pairs from CSV, TSV, JSON, JSON Lines, Parquet or xlsx.

        Args:
            columns: The input's column, or a list of them, and the output's. Without this, the columns need
                known names, such as ``input`` and ``output`` or ``text`` and ``label``.
            header: False if a two-column table starts with a pair and has no column names.
            sheet: The sheet of a workbook in which several hold pairs.
        """
        pairs, names = read_pairs(Path(path), columns, header, sheet)
        return cls(pairs, Path(path).stem, f"{Path(path).name}, {listed(names)}")

    @classmethod
    def from_table(cls, table: Any, *, columns: Sequence[Any] | None = None, name: str = "pairs") -> TextTask:
        """Read pairs from a ``DataFrame``, or from a Hugging Face ``Dataset`` with its class names."""
        pairs, names = table_pairs(table, columns)
        return cls(pairs, name, listed(names))

    @classmethod
    def builtin(cls, name: BuiltinName) -> TextTask:
        """A task that ships with the package. An unknown name gets the list."""
        pairs, source = builtin_pairs(name)
        return cls(pairs, name, source)

    @classmethod
    def named(cls, name: str, **reading: Any) -> TextTask:
        """A file, with the options of ``from_file``, or else a built-in task."""
        if names_a_file(name):
            return cls.from_file(name, **reading)
        if reading:
            raise ValueError(f"The {min(reading)} option describes a file, not a built-in task.")
        return cls.builtin(cast(BuiltinName, name))

    def __len__(self) -> int:
        return len(self.pairs)

    def __repr__(self) -> str:
        source = f" ({self.source})" if self.source else ""
        return f"TextTask {self.name!r}{source}: {len(self)} pairs, such as {self.pairs[0]}"

    @property
    def labels(self) -> list[str]:
        """The distinct outputs, sorted."""
        return sorted(all_answers(output for _, output in self.pairs))

    def relabelled(self, labels: NewLabels, seed: int = 0) -> TextTask:
        """The same inputs with other labels.

        Args:
            labels: A dict with a new name for every label, such as ``{0: "negative", 1: "positive"}``;
                ``"flipped"``, for each label to take the next one's name; or ``"symbols"``.
            seed: Decides which label gets which symbol.
        """
        names = new_names(self.labels, labels, whole_number("seed", seed, 0))
        pairs = [(text, renamed(output, names)) for text, output in self.pairs]
        return TextTask(
            pairs, f"{self.name}, {labels if isinstance(labels, str) else 'relabelled'}", self.source
        )

    def prompts(
        self,
        model: Any,
        n: int | None = None,
        shots: int = 10,
        seed: int = 0,
        *,
        shared: bool = False,
        sets: int | None = None,
        balanced: bool = False,
        shown: TextTask | None = None,
        template: str = DEFAULT_TEMPLATE,
        instruction: str | None = None,
        chat: bool = False,
        chat_options: dict[str, Any] | None = None,
        bos: bool = True,
        choices: Sequence[str] | None = None,
    ) -> Prompts:
        """Draw prompts. No demonstration has the query as its input, or is the query's pair reversed.

        Letter case makes no difference to that.

        Args:
            n: The number of prompts; 64 by default. Every pair is asked once before any is asked again.
            shots: Demonstrations in each prompt.
            shared: Use the same demonstrations for all prompts. That is much faster, but intervals
                are then conditional on that one draw.
            sets: Ask the same ``n`` queries after each of this many shared sets of demonstrations.
            balanced: Show every label equally often, as nearly as any first few demonstrations allow.
            shown: Draw the demonstrations from this task, and only the queries from this one.
            template, instruction, chat, chat_options, bos, choices: As for ``text_prompts``.
        """
        count = DEFAULT_PROMPTS if n is None else whole_number("n", n, 1, MAX_PROMPTS)
        shots = whole_number("shots", shots, 0)
        if sets is not None:
            whole_number("sets", sets, 1, MAX_PROMPTS // count)
        pairs = distinct_pairs(self.pairs)
        pool = pairs if shown is None else distinct_pairs(shown.pairs)
        needed = shots + 1 if shown is None else shots
        if len(pool) < needed:
            raise ValueError(
                f"Too few pairs: {shots} shots and a query take {shots + 1} distinct pairs, "
                f"and {(shown or self).name!r} has {len(pool)}."
            )
        if balanced and 2 * len(distinct_outputs(pool)) > len(pool):
            raise ValueError(f"balanced=True is for labels that repeat, and most of {self.name!r} do not.")
        seed = whole_number("seed", seed, 0)
        rng = random.Random(seed)
        layout = Format(template, instruction, chat, bos, chat_options)
        known = pairs + pool
        # One prompt is enough to refuse a bad format or far too many shots, before drawing all of them.
        source = Pool(pool, balanced)
        trial = from_items(
            model, draw_items(pairs, source, 1, shots, random.Random(seed)), layout, known, choices
        )
        check_size(count * (sets or 1), int(trial.lengths))
        if shared or sets or shots == 0:
            drawn, queries = draw_sets(pairs, source, sets or 1, shots, rng)
            if n is not None and len(queries) < n:
                raise ValueError(
                    f"Too few pairs: with {shots * len(drawn)} demonstrations shared by all prompts, "
                    f"{self.name!r} gives {len(queries)} different prompts, not n={n}."
                )
            items = [Item(shown_pairs, *query) for shown_pairs in drawn for query in queries[:count]]
        else:
            items = draw_items(pairs, source, count, shots, rng)
        prompts = from_items(model, items, layout, known, choices)
        about: dict[str, Any] = {"task": self.name, "seed": seed} | (
            {"source": self.source} if self.source else {}
        )
        about |= {"balanced": True} if balanced else {}
        about |= {"sets": sets} if sets and sets > 1 and shots else {}
        return replace(prompts, settings=about | prompts.settings)


def names_a_file(name: str) -> bool:
    """As opposed to a built-in task."""
    path = Path(name)
    return path.is_file() or bool(path.suffix) or len(path.parts) > 1
