"""A task given as input-output pairs of text."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from interp_icl.checks import whole_number
from interp_icl.prompts.cells import Pair, as_pair, comparable, distinct_pairs
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, check_size
from interp_icl.prompts.templates import DEFAULT_TEMPLATE, Format
from interp_icl.prompts.text import Item, from_items
from interp_icl.tasks.builtin import BuiltinName, builtin_pairs
from interp_icl.tasks.files.columns import listed
from interp_icl.tasks.files.pairs import read_pairs, table_pairs
from interp_icl.tasks.files.records import is_table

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

    def prompts(
        self,
        model: Any,
        n: int | None = None,
        shots: int = 10,
        seed: int = 0,
        *,
        shared: bool = False,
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
            shown: Draw the demonstrations from this task, and only the queries from this one.
            template, instruction, chat, chat_options, bos, choices: As for ``text_prompts``.
        """
        count = DEFAULT_PROMPTS if n is None else whole_number("n", n, 1, MAX_PROMPTS)
        shots = whole_number("shots", shots, 0)
        pairs = distinct_pairs(self.pairs)
        pool = pairs if shown is None else distinct_pairs(shown.pairs)
        needed = shots + 1 if shown is None else shots
        if len(pool) < needed:
            raise ValueError(
                f"Too few pairs: {shots} shots and a query take {shots + 1} distinct pairs, "
                f"and {(shown or self).name!r} has {len(pool)}."
            )
        seed = whole_number("seed", seed, 0)
        rng = random.Random(seed)
        layout = Format(template, instruction, chat, bos, chat_options)
        known = pairs + pool
        # One prompt is enough to refuse a bad format or far too many shots, before drawing all of them.
        trial_items = draw_items(pairs, pool, 1, shots, random.Random(seed))
        trial = from_items(model, trial_items, layout, known, choices)
        check_size(count, int(trial.lengths))
        if shared or shots == 0:
            items = _draw_shared(pairs, pool, shots, rng)
            if n is not None and len(items) < n:
                raise ValueError(
                    f"Too few pairs: with {shots} demonstrations shared by all prompts, {self.name!r} "
                    f"gives {len(items)} different prompts, not n={n}."
                )
        else:
            items = draw_items(pairs, pool, count, shots, rng)
        prompts = from_items(model, items[:count], layout, known, choices)
        about = {"task": self.name, "seed": seed} | ({"source": self.source} if self.source else {})
        return replace(prompts, settings=about | prompts.settings)


def names_a_file(name: str) -> bool:
    """As opposed to a built-in task."""
    path = Path(name)
    return path.is_file() or bool(path.suffix) or len(path.parts) > 1


def _comparable_pair(pair: Pair) -> Pair:
    return comparable(pair[0]), comparable(pair[1])


def _gives_away(demonstration: Pair, query: Pair) -> bool:
    shown = _comparable_pair(demonstration)
    asked = _comparable_pair(query)
    return shown[0] == asked[0] or shown == asked[::-1]


def _draw_shared(pairs: list[Pair], pool: list[Pair], shots: int, rng: random.Random) -> list[Item]:
    order = rng.sample(pairs, len(pairs))
    demonstrations = tuple(order[:shots] if pool is pairs else rng.sample(pool, shots))
    queries = [query for query in order if not any(_gives_away(shown, query) for shown in demonstrations)]
    if not queries:
        raise ValueError("Too few pairs: every remaining query is given away by a demonstration.")
    return [Item(demonstrations, *query) for query in queries]


def draw_items(pairs: list[Pair], pool: list[Pair], n: int, shots: int, rng: random.Random) -> list[Item]:
    same_pair = Counter(map(_comparable_pair, pool))
    same_input = Counter(text for text, _ in same_pair.elements())
    items: list[Item] = []
    while len(items) < n:
        for query in rng.sample(pairs, len(pairs))[: n - len(items)]:
            asked = _comparable_pair(query)
            spare = same_input[asked[0]] + max(1, same_pair[asked[::-1]])
            drawn = rng.sample(pool, min(len(pool), shots + spare))
            usable = [pair for pair in drawn if not _gives_away(pair, query)]
            if len(usable) < shots:
                raise ValueError(
                    f"Too few pairs: only {len(usable)} can be shown without giving away the query "
                    f"{query[0]!r}, and {shots} shots were asked for."
                )
            items.append(Item(tuple(usable[:shots]), *query))
    return items
