"""One concept's prompts, in parts that have no query in common."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from interp_icl.prompts.cells import Fields, Pair, comparable, distinct_pairs
from interp_icl.prompts.core import Prompts, equality_ids, related
from interp_icl.prompts.templates import Format
from interp_icl.prompts.vectors import Examples, RegressionPrompts, prompts_for
from interp_icl.tasks.builtin import BuiltinName
from interp_icl.tasks.regression import RegressionTask
from interp_icl.tasks.text import TextTask

MIN_PAIRS = 30
_TRIES = 50  # to draw a function other than the task's
_UNRELATED: tuple[BuiltinName, ...] = ("antonym", "past-tense", "country-capital")


class Sizes(NamedTuple):
    """How many prompts each part has. A small task gives fewer validation and test prompts."""

    clean: int = 100
    ranking: int = 25
    validation: int = 64
    test: int = 128


class Split(NamedTuple):
    """``clean`` and ``ranking`` use the training pairs only, as do the test prompts' demonstrations.

    Attributes:
        misled: Training queries with no demonstrations and with wrong answers.
        copying: Whether repeating each test query would be right, where that has a meaning.
        others: For each further task, its ``clean`` and ``ranking`` prompts, free of the test pairs.
    """

    clean: Prompts
    ranking: Prompts
    validation: Prompts
    test: Prompts
    misled: Prompts
    copying: Tensor | None
    others: list[tuple[Prompts, Prompts]]


def split(
    model: Any, task: Any, others: Sequence[Any], shots: int, sizes: Sizes, seed: int, layout: dict[str, Any]
) -> Split:
    """A text task is one concept. Of a regression task, one function is drawn. None is an unrelated task."""
    kind = type(task)
    if kind not in (TextTask, RegressionTask) or any(
        type(other) not in (kind, type(None)) for other in others
    ):
        raise ValueError("The tasks must all be icl.TextTask, or all icl.RegressionTask.")
    if unknown := set(layout) - set(Format.__annotations__).difference(["fields"]):
        raise ValueError(
            f"Unknown layout option {min(unknown)!r}. Use template, instruction, chat, chat_options or bos."
        )
    if kind is TextTask:
        return _of_pairs(model, task, others, shots, sizes, seed, layout)
    if layout:
        raise ValueError(f"The {min(layout)} option is for text tasks.")
    clean, ranking, validation, test = _of_function(model, task, shots, sizes, seed)
    seeds = count(seed + 1)
    drawn: list[tuple[Prompts, Prompts]] = []
    for other in others:
        for other_seed in islice(seeds, _TRIES):
            other_clean, other_ranking, *_ = _of_function(model, other or task, shots, sizes, other_seed)
            if not _same_function(other_clean.parameters, clean.parameters):
                drawn.append((other_clean, other_ranking))
                break
        else:
            raise ValueError("The task has only one function. Pass other= for the control.")
    return Split(clean, ranking, validation.zero_shot(), test, _misled(model, clean, seed), None, drawn)


def _misled(model: Any, clean: Any, seed: int) -> Prompts:
    """Each prompt's first example as its query, with the label that shuffling gives it as the answer."""
    first = clean.shuffled(seed).origin.examples.points([0])
    return prompts_for(model, replace(first, noiseless=first.ys), 1, clean.settings)


def _same_function(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """By their parameters. Functions without any count as different."""
    if not first or first.keys() != second.keys():
        return False
    return all(torch.equal(first[name][0], second[name][0]) for name in first)


def _of_function(
    model: Any, task: RegressionTask, shots: int, sizes: Sizes, seed: int
) -> list[RegressionPrompts]:
    total = sum(sizes)
    one = task.sample(1, total * (shots + 1), seed, seen=bool(task.pool))
    xs, ys, noiseless = (part[0].unflatten(0, (total, -1)) for part in (one.xs, one.ys, one.noiseless))
    parameters = {name: value.expand(total, *value.shape[1:]) for name, value in one.parameters.items()}
    about = {"task": f"a {task.name} function", "seed": seed, "distribution": task.to_dict()}
    prompts = prompts_for(model, Examples(xs, ys, noiseless, parameters), 1, about, task)
    return [prompts[ids] for ids in torch.arange(total).split(list(sizes))]


def pair_groups(pairs: Sequence[Pair], seed: int) -> list[list[Pair]]:
    """In a random order. A pair is with its reverse and with pairs of its input, in any letter case."""
    pairs = distinct_pairs(pairs)
    groups = defaultdict(list)
    same_input = equality_ids([comparable(text) for text, _ in pairs])
    same_sides = equality_ids([_sides(pair) for pair in pairs])
    ids = related(same_input, same_sides).tolist()
    for pair, group in zip(pairs, ids, strict=True):
        groups[group].append(pair)
    order = list(groups.values())
    random.Random(seed).shuffle(order)
    return order


def pair_parts(task: TextTask, shots: int, seed: int) -> list[list[Pair]]:
    """Training, validation and test pairs: about 50, 20 and 30% of the groups."""
    groups = pair_groups(task.pairs, seed)
    fewest = max(MIN_PAIRS, 2 * shots + 4)
    if len(groups) < fewest:
        raise ValueError(
            f"Too few pairs: extracting, choosing and testing on separate ones takes at least {fewest}, and "
            f"{task.name!r} has {len(groups)}. Reversed pairs and repeated inputs count once."
        )
    edges = [math.ceil(share * len(groups)) for share in (0, 0.5, 0.7, 1)]
    parts = [{pair for group in groups[start:stop] for pair in group} for start, stop in pairwise(edges)]
    return [[pair for pair in distinct_pairs(task.pairs) if pair in part] for part in parts]


def _sides(pair: Pair) -> frozenset[str]:
    """Equal for a pair and its reverse."""
    return frozenset(map(comparable, pair))


def _of_pairs(
    model: Any, task: TextTask, others: Sequence[Any], shots: int, sizes: Sizes, seed: int, layout: Any
) -> Split:
    training, validation, test = (
        TextTask(part, task.name, task.source) for part in pair_parts(task, shots, seed)
    )
    hidden = {_sides(pair) for pair in test.pairs}
    asked = test.prompts(model, min(sizes.test, len(test)), shots, seed, shown=training, **layout)
    origin: Any = asked.origin

    def extraction(source: TextTask) -> tuple[Prompts, Prompts]:
        usable = TextTask([pair for pair in source.pairs if _sides(pair) not in hidden], source.name)
        has_fields = isinstance(usable.pairs[0][0], Fields)
        fitting_layout = layout if has_fields else layout | {"template": origin.format.plain_template}
        both = usable.prompts(model, sizes.clean + sizes.ranking, shots, seed, **fitting_layout)
        return both[: sizes.clean], both[sizes.clean :]

    known = {_sides(pair) for pair in task.pairs}

    def overlap(other: TextTask) -> int:
        return sum(_sides(pair) in known for pair in other.pairs)

    unrelated = min(map(TextTask.builtin, _UNRELATED), key=overlap)
    clean, ranking = extraction(training)
    return Split(
        clean,
        ranking,
        validation.prompts(model, min(sizes.validation, len(validation)), 0, seed, **layout),
        asked,
        clean.shuffled(seed).asking(0),
        torch.tensor([item.query == item.answer for item in origin.items]).float(),
        [extraction(unrelated if other is None else other) for other in others],
    )
