"""Prompts made from input-output pairs, and their controls."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple

import torch

from interp_icl.checks import whole_number
from interp_icl.prompts.core import MAX_PROMPTS, Choices, Origin, Prompts
from interp_icl.prompts.templates import DEFAULT_TEMPLATE, Format, fill
from interp_icl.prompts.tokens import TokenOrigin, Tokens, stack, tokenize, tokenizer_of

Pair = tuple[str, str]
MAX_CHOICES = 64


class Item(NamedTuple):
    """The content of one prompt."""

    demonstrations: tuple[Pair, ...]
    query: str
    answer: str

    def cells(self) -> list[str]:
        return [*(cell for pair in self.demonstrations for cell in pair), self.query, self.answer]


def as_pair(pair: Any, where: str) -> Pair:
    """Check that something is an input and an output, both non-empty text."""
    cells = () if isinstance(pair, str | dict) or not hasattr(pair, "__len__") else tuple(pair)
    if len(cells) != 2 or not all(isinstance(cell, str) and cell.strip() for cell in cells):
        raise ValueError(f"{where} must be two non-empty strings (input, output), not {pair!r}.")
    return str(cells[0]), str(cells[1])


@dataclass(frozen=True)
class TextOrigin(TokenOrigin):
    """The pairs and the format behind text prompts."""

    items: Sequence[Item]
    format: Format
    n_ctx: int
    answers: tuple[str, ...]
    tasks: torch.Tensor | None = None
    anywhere: bool = False  # tokenize the first demonstration as if another came before it

    def build(self) -> Prompts:
        self._refuse_control_tokens()
        counts, lead = {len(item.demonstrations) for item in self.items}, ["x", "y"] * self.anywhere
        skeletons = {shots: self.format.skeleton(self.tokenizer, shots + self.anywhere) for shots in counts}
        layouts = [fill(skeletons[len(item.demonstrations)], lead + item.cells()) for item in self.items]
        sequences = tokenize(self.tokenizer, layouts, self.format.bos and not self.format.chat)
        if self.anywhere:
            kept = [Tokens(*(array[own.demos != 0] for array in own)) for own in sequences]
            sequences = [own._replace(demos=own.demos - (own.demos > 0)) for own in kept]
        shared = len({item.demonstrations for item in self.items}) == 1 and len(self.items) > 1
        settings = asdict(self.format) | {"shared": shared and counts != {0}}
        return stack(sequences, [item.query for item in self.items], self, self.n_ctx, settings)

    def _refuse_control_tokens(self) -> None:
        """A cell such as ``<|endoftext|>`` would reach the model as a signal and not as text."""
        special = [token for token in self.tokenizer.all_special_tokens if token.strip()]
        cells = "\n".join({cell for item in self.items for cell in item.cells()})
        if special and (found := re.search("|".join(map(re.escape, special)), cells)):
            raise ValueError(f"A pair contains {found[0]!r}, which this model reads as a control token.")

    def subset(self, index: list[int]) -> Origin:
        tasks = None if self.tasks is None else self.tasks[index]
        return replace(self, items=[self.items[i] for i in index], tasks=tasks)

    def control(self, kind: str, seed: int) -> Prompts:
        words = _ordinary_words(self.tokenizer, set(self.answers)) if kind == "random labels" else []
        items = []
        for item in self.items:
            # Seeded by content, so that shared demonstrations stay shared and subsets agree with the whole.
            rng = random.Random(repr((seed, item.demonstrations)))
            inputs, labels = ([pair[side] for pair in item.demonstrations] for side in (0, 1))
            labels = rng.choices(words, k=len(labels)) if words else _deranged(labels, rng)
            items.append(item._replace(demonstrations=tuple(zip(inputs, labels, strict=True))))
        return replace(self, items=items).build()

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        items = []
        for item in self.items:
            query, answer = item.demonstrations[shots] if ask_next else (item.query, item.answer)
            items.append(Item(item.demonstrations[:shots], query, answer))
        return replace(self, items=items).build()

    def reordered(self, order: list[int]) -> Prompts:
        items = [
            own._replace(demonstrations=tuple(own.demonstrations[i] for i in order)) for own in self.items
        ]
        return replace(self, items=items).build()

    def place_free(self, prompts: Prompts) -> Prompts:
        if self.anywhere:
            return prompts
        origin = replace(self, anywhere=True)
        turned = [item._replace(demonstrations=item.demonstrations[::-1]) for item in self.items]
        own, other = origin.build(), replace(origin, items=turned).build()
        # Sorting by demonstration, backwards for the reversed prompts, must give the same tokens.
        keys = [own.demos, (own.shots[:, None] - 1 - other.demos).where(other.demos >= 0, -1)]
        ordered = [
            p.inputs.gather(1, key.argsort(dim=1, stable=True))
            for p, key in zip((own, other), keys, strict=True)
        ]
        if not torch.equal(*ordered):
            raise ValueError(
                f"Under the template {self.format.template!r}, tokens merge across demonstrations, so they "
                "depend on the order. End the template with a line break."
            )
        if torch.equal(own.inputs, prompts.inputs):
            return replace(prompts, origin=origin)
        return replace(prompts.arrange(own), settings=prompts.settings)

    def task_ids(self) -> torch.Tensor | None:
        return self.tasks

    def choices(self) -> Choices:
        if not 2 <= len(self.answers) <= MAX_CHOICES:
            raise ValueError(
                f"This metric compares between 2 and {MAX_CHOICES} given answers, and the prompts have "
                f"{len(self.answers)}. Pass choices= when making them, or use logprob or accuracy."
            )
        correct = torch.tensor([self.answers.index(item.answer) for item in self.items])
        versions = [
            replace(self, items=[item._replace(answer=answer) for item in self.items]).build()
            for answer in self.answers
        ]
        first = versions[0]
        if all(torch.equal(v.inputs, first.inputs) and v.scored.sum() == len(v) for v in versions):
            return Choices(correct, torch.stack([v.targets[v.scored] for v in versions], 1), [])
        spelt = {a: v.targets[0][v.scored[0]].tolist() for a, v in zip(self.answers, versions, strict=True)}
        for short, long in permutations(spelt, 2):
            if spelt[long][: len(spelt[short])] == spelt[short]:
                raise ValueError(
                    f"The tokens of the choice {short!r} begin those of {long!r}, which could then never be "
                    "the more probable. End each answer with a mark such as '.', or use logprob or accuracy."
                )
        return Choices(correct, None, versions)


def _deranged(labels: list[str], rng: random.Random) -> list[str]:
    if len(labels) < 2:
        raise ValueError(f"Shuffling labels takes at least 2 demonstrations, and a prompt has {len(labels)}.")
    order = list(range(len(labels)))
    while any(source == place for place, source in enumerate(order)):
        rng.shuffle(order)
    return [labels[source] for source in order]


def _ordinary_words(tokenizer: Any, answers: set[str]) -> list[str]:
    """Lower-case words from the common end of the vocabulary, none of them an answer of the task."""
    ids = range(min(len(tokenizer), 8000))
    names = tokenizer.convert_ids_to_tokens(list(ids))
    found = [m[1] for name in names if (m := re.fullmatch(r"[Ġ▁]([a-z]{5,})", name or ""))]
    found = found or [text.strip() for text in tokenizer.batch_decode([[i] for i in ids])]
    words = [word for word in found if word.isalnum() and word not in answers]
    if not words:
        raise ValueError("The vocabulary has no words to use as random labels. Pass reference= prompts.")
    return words


def text_prompts(
    model: Any,
    items: Sequence[tuple[Sequence[Pair], str, str]],
    *,
    template: str = DEFAULT_TEMPLATE,
    instruction: str | None = None,
    chat: bool = False,
    bos: bool = True,
    choices: Sequence[str] | None = None,
) -> Prompts:
    """Prompts from ``(demonstrations, query, answer)`` triples.

    The tokens are those of the whole string with the answer in place, so whitespace before ``{y}``
    belongs to the answer where the tokenizer merges it.

    Args:
        template: The text of one pair, with ``{x}`` and ``{y}``.
        instruction: Text before the demonstrations; the system message if ``chat``.
        chat: Use the model's chat template. The template up to ``{y}`` is then the user's message.
        bos: Start with the beginning-of-sequence token. It is never doubled.
        choices: The answers that ``label_accuracy`` and ``logit_diff`` compare. By default, every
            answer and label in ``items``.
    """
    layout = Format(template, instruction, chat, bos)
    whole_number("The number of prompts", len(items), 1, MAX_PROMPTS)
    checked = []
    for index, item in enumerate(items):
        if len(item) != 3:
            raise ValueError(f"Prompt {index} must be (demonstrations, query, answer).")
        demonstrations = tuple(as_pair(pair, f"Each demonstration of prompt {index}") for pair in item[0])
        checked.append(Item(demonstrations, *as_pair(item[1:], f"The query and answer of prompt {index}")))
    if choices is None:
        choices = [answer for item in checked for answer in item.cells()[1::2]]
    answers = dict.fromkeys(choices)
    if absent := [item.answer for item in checked if item.answer not in answers]:
        raise ValueError(f"The answer {absent[0]!r} is not among the choices.")
    prompts = TextOrigin(tokenizer_of(model), checked, layout, model.cfg.n_ctx, tuple(answers)).build()
    tuned = getattr(model.cfg, "training_run", {}).get("scheme", "causal")
    return prompts if tuned == "causal" else prompts.under(tuned)


def mixed_prompts(parts: Sequence[Prompts]) -> Prompts:
    """Text prompts of several tasks as one set, in order. Each part is a task, numbered from 0."""
    origins = [part.origin for part in parts if isinstance(part.origin, TextOrigin)]
    if len(parts) < 2 or len(origins) < len(parts) or len({part.schemes for part in parts}) > 1:
        raise ValueError("mixed_prompts takes two or more sets of prompts made from pairs, under one scheme.")
    if any(own.format != origins[0].format or own.tokenizer is not origins[0].tokenizer for own in origins):
        raise ValueError("The prompts to mix must have the same model, template and instruction.")
    items = [item for origin in origins for item in origin.items]
    tasks = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    whole_number("The number of prompts", len(items), 1, MAX_PROMPTS)
    answers = tuple(dict.fromkeys(answer for origin in origins for answer in origin.answers))
    mixed = parts[0].arrange(replace(origins[0], items=items, answers=answers, tasks=tasks).build())
    name = " + ".join(part.settings.get("task", "pairs") for part in parts)
    return replace(mixed, settings={"task": name} | mixed.settings)
