"""Prompts made from input-output pairs, and their controls."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from itertools import chain
from typing import Any

import torch

from interp_icl.checks import whole_number
from interp_icl.prompts import corruption
from interp_icl.prompts.cells import (
    Fields,
    Pair,
    all_answers,
    as_pair,
    comparable,
    distinct_outputs,
    right_answers,
)
from interp_icl.prompts.choices import (
    MAX_CHOICES,
    Alternatives,
    Choices,
    Foils,
    Rivalry,
    are_few,
    checked_foils,
    spellings,
)
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, require_prompts
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.symbols import SYMBOLS, renamed, symbols_for
from interp_icl.prompts.templates import DEFAULT_TEMPLATE, Format, answer_lead, attached, fill
from interp_icl.prompts.tokens import TokenOrigin, Tokens, stack, tokenize, tokenizer_of

_LEADS_TRIED = 1024


@dataclass(frozen=True)
class TextOrigin(TokenOrigin):
    """The pairs and the format behind text prompts.

    Attributes:
        answers: The distinct answers of each task.
        lead: The end of the template before ``{y}`` that belongs to every label and answer.
        foils: A wrong answer for each prompt, if they have any.
        tasks, task_names: Each prompt's task, if there are several.
    """

    items: Sequence[Item]
    format: Format
    n_ctx: int
    answers: tuple[tuple[str, ...], ...]
    are_labels: bool
    lead: str
    foils: Sequence[str] | None = None
    tasks: torch.Tensor | None = None
    task_names: Sequence[str] = ()
    anywhere: bool = False  # tokenize the first demonstration as if another came before it

    @property
    def has_few_answers(self) -> bool:
        return self.are_labels

    @property
    def has_rivals(self) -> bool:
        return self.are_labels or self.foils is not None

    def _task_of_each(self) -> list[int]:
        return [0] * len(self.items) if self.tasks is None else self.tasks.tolist()

    def build(self) -> Prompts:
        self._refuse_control_tokens()
        counts = {len(item.demonstrations) for item in self.items}
        stand_in = ["x", "y"] if self.anywhere else []
        skeletons = {
            shots: attached(self.format.skeleton(self.tokenizer, shots + self.anywhere), self.lead)
            for shots in counts
        }
        layouts = [
            fill(skeletons[len(item.demonstrations)], stand_in + self.format.cells(item.cells()))
            for item in self.items
        ]
        sequences = tokenize(self.tokenizer, layouts, self.format.bos and not self.format.chat)
        if self.anywhere:
            sequences = [_without_first_demonstration(tokens) for tokens in sequences]
        shared = len({item.demonstrations for item in self.items}) == 1 and len(self.items) > 1
        settings = asdict(self.format) | {"fields": list(self.format.fields)}
        settings["shared"] = shared and counts != {0}
        return stack(sequences, [comparable(item.query) for item in self.items], self, self.n_ctx, settings)

    def _refuse_control_tokens(self) -> None:
        """A cell such as ``<|endoftext|>`` would reach the model as a signal and not as text."""
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        special = [token for token in (*self.tokenizer.all_special_tokens, *added) if token.strip()]
        cells = "\n".join(
            {cell for item in self.items for cell in (*item.cells(), *right_answers(item.answer))}
            | set(self.foils or ())
        )
        if special and (found := re.search("|".join(map(re.escape, special)), cells)):
            raise ValueError(f"A pair contains {found[0]!r}, which this model reads as a control token.")

    def subset(self, index: list[int]) -> Origin:
        return replace(
            self,
            items=[self.items[prompt] for prompt in index],
            foils=self.foils and [self.foils[prompt] for prompt in index],
            tasks=None if self.tasks is None else self.tasks[index],
        )

    def contents(self, prompts: Prompts) -> list[Item]:
        return list(self.items)

    def identity(self) -> Any:
        return self.answers, self.foils, self.tasks, [right_answers(item.answer) for item in self.items]

    def _answered(self, answers: Sequence[str]) -> Prompts:
        """The same prompts with one other answer each."""
        items = [item._replace(answer=answer) for item, answer in zip(self.items, answers, strict=True)]
        return replace(self, items=items).build()

    def control(self, kind: str, seed: int) -> Prompts:
        if kind == corruption.ALIGNED:
            return self._with_random_tokens(seed)
        words = cache(lambda: _ordinary_words(self.tokenizer, set().union(*map(all_answers, self.answers))))
        shown = []
        for item, task in zip(self.items, self._task_of_each(), strict=True):
            # Seeded by content, so that shared demonstrations stay shared and subsets agree with the whole.
            rng = random.Random(repr((seed, item.demonstrations)))
            right = [label for _, label in item.demonstrations]
            if kind == corruption.RANDOM:
                labels = rng.choices(words(), k=len(right))
            elif kind == corruption.DRAWN:
                labels = rng.choices(self.answers[task], k=len(right))
            elif kind == corruption.RESHUFFLED and self.are_labels:
                labels = corruption.at_chance(right, rng)
            else:
                draw = corruption.drawing(self.answers[task], rng)
                wrong = corruption.corrupted(kind, right, rng, draw, item.answer)
                for place, (label, output) in enumerate(zip(wrong, right, strict=True)):
                    if label in right_answers(output):  # as one of its later answers
                        wrong[place] = draw(right_answers(output))
                labels = [label or rng.choice(words()) for label in wrong]
            shown.append(labels)
        return self._showing(shown)

    def partly_wrong(self, share: float, seed: int) -> Prompts:
        shown = []
        for item, all_wrong in zip(self.items, self.control(corruption.WRONG, seed).items, strict=True):
            shots = len(item.demonstrations)
            ranks = random.Random(repr((item.demonstrations, seed))).sample(range(shots), shots)
            sources = [all_wrong if rank < round(share * shots) else item for rank in ranks]
            shown.append([source.demonstrations[demo][1] for demo, source in enumerate(sources)])
        return self._showing(shown)

    def _showing(self, shown: Sequence[Sequence[str]]) -> Prompts:
        """The same prompts with these labels."""
        items, stayed = [], []
        for item, labels in zip(self.items, shown, strict=True):
            pairs = list(zip(item.demonstrations, labels, strict=True))
            stayed += [label in right_answers(output) for (_, output), label in pairs]
            items.append(item._replace(demonstrations=tuple((text, label) for (text, _), label in pairs)))
        prompts = replace(self, items=items).build()
        return replace(
            prompts, settings=prompts.settings | {"labels_right": sum(stayed) / max(1, len(stayed))}
        )

    def with_symbols(self, seed: int) -> Prompts:
        if not self.are_labels:
            raise ValueError("Symbols stand in for a few labels, and this task has many different answers.")
        labels = [all_answers(outputs) for outputs in self.answers]
        items = []
        for item, task in zip(self.items, self._task_of_each(), strict=True):
            if strangers := {label for _, label in item.demonstrations} - set(labels[task]):
                raise ValueError(
                    f"The label {min(strangers)!r} is not among the choices, so it has no symbol."
                )
            symbols = symbols_for(labels[task], random.Random(repr((seed, item.demonstrations))))
            demonstrations = tuple((text, renamed(label, symbols)) for text, label in item.demonstrations)
            items.append(Item(demonstrations, item.query, renamed(item.answer, symbols)))
        answers = tuple(tuple(SYMBOLS[: len(of_task)]) for of_task in labels)
        lead = _lead(self.tokenizer, self.format, max(answers, key=len))
        return replace(self, items=items, answers=answers, lead=lead).build()

    def with_query(self, query: str) -> Prompts:
        if not isinstance(query, str):
            raise ValueError(f"A query is text, not {query!r}.")
        text = Fields(dict.fromkeys(self.format.fields, query)) if self.format.fields else query
        return replace(self, items=[item._replace(query=text) for item in self.items]).build()

    def _with_random_tokens(self, seed: int) -> Prompts:
        """Made from tokens, since text could not promise their number."""
        right = self.build()
        words = _ordinary_words(self.tokenizer, set().union(*map(all_answers, self.answers)))
        spelt = self.tokenizer([f" {word}" for word in words], add_special_tokens=False)["input_ids"]
        vocabulary = [tokens[-1] for tokens in spelt]
        inputs, items = right.inputs.clone(), []
        for row, item, is_label, demos in zip(
            inputs, self.items, right.select("labels"), right.demos, strict=True
        ):
            rng = random.Random(repr((seed, item.demonstrations)))
            row[is_label] = torch.tensor(rng.choices(vocabulary, k=int(is_label.sum())), dtype=row.dtype)
            shown = [
                (text, self.tokenizer.decode(row[is_label & (demos == demo)]).strip())
                for demo, (text, _) in enumerate(item.demonstrations)
            ]
            items.append(item._replace(demonstrations=tuple(shown)))
        settings = right.settings | {"labels_right": 0.0}
        return replace(right, inputs=inputs, origin=replace(self, items=items), settings=settings).answering(
            right
        )

    def cut(self, shots: int, ask_next: bool) -> Prompts:
        items = []
        for item in self.items:
            query, answer = item.demonstrations[shots] if ask_next else (item.query, item.answer)
            items.append(Item(item.demonstrations[:shots], query, answer))
        return replace(self, items=items, foils=None if ask_next else self.foils).build()

    def reordered(self, order: list[int]) -> Prompts:
        items = [
            item._replace(demonstrations=tuple(item.demonstrations[i] for i in order)) for item in self.items
        ]
        return replace(self, items=items).build()

    def place_free(self, prompts: Prompts) -> Prompts:
        if self.anywhere:
            return prompts
        origin = replace(self, anywhere=True)
        turned = [item._replace(demonstrations=item.demonstrations[::-1]) for item in self.items]
        forwards = origin.build()
        backwards = replace(origin, items=turned).build()
        # Sorting by demonstration, backwards for the reversed prompts, must give the same tokens.
        original_demos = (forwards.shots[:, None] - 1 - backwards.demos).where(backwards.demos >= 0, -1)
        expected = forwards.inputs.gather(1, forwards.demos.argsort(dim=1, stable=True))
        restored = backwards.inputs.gather(1, original_demos.argsort(dim=1, stable=True))
        if not torch.equal(expected, restored):
            raise ValueError(
                f"Under the template {self.format.template!r}, tokens merge across demonstrations, so they "
                "depend on the order. End the template with a line break."
            )
        if torch.equal(forwards.inputs, prompts.inputs):
            return replace(prompts, origin=origin)
        return replace(prompts.arrange(forwards), settings=prompts.settings)

    def task_ids(self) -> torch.Tensor | None:
        return self.tasks

    def mixed_tasks(self) -> tuple[torch.Tensor, list[str]] | None:
        return None if self.tasks is None else (self.tasks, list(self.task_names))

    def questions(self, prompts: Prompts) -> list[bytes]:
        return [comparable(item.query).encode() for item in self.items]

    def alternatives(self) -> Alternatives | None:
        return self._alternatives

    @cached_property
    def _alternatives(self) -> Alternatives | None:
        right = [right_answers(item.answer) for item in self.items]
        if (most := max(map(len, right))) == 1:
            return None
        whole_number("The number of right answers to a query", most, 1, MAX_CHOICES)
        ranked = ([answers[rank % len(answers)] for answers in right] for rank in range(most))
        return Alternatives.of([self._answered(answers) for answers in ranked])

    def choices(self) -> Rivalry:
        return self._choices if self.foils is None else self._foils

    @cached_property
    def _foils(self) -> Foils:
        assert self.foils is not None
        if self.alternatives() is not None:
            raise ValueError("A foil is compared with one right answer, and some prompts have several.")
        return Foils.of(self.build(), self._answered(self.foils))

    @cached_property
    def _choices(self) -> Choices:
        of_tasks = [all_answers(outputs) for outputs in self.answers]
        answers = all_answers(chain.from_iterable(of_tasks))
        if len(answers) > MAX_CHOICES or min(map(len, self.answers)) < 2:
            raise ValueError(
                f"This metric compares between 2 and {MAX_CHOICES} given answers, and the prompts have "
                f"{len(answers)}. Pass choices= or foils= when making them, or use logprob or accuracy."
            )
        if absent := [item.answer for item in self.items if item.answer not in answers]:
            raise ValueError(f"The answer {absent[0]!r} is not among the choices.")
        spelt = spellings(
            replace(self, items=[Item((), self.items[0].query, answer) for answer in answers]).build()
        )
        if twins := [
            answer for answer, tokens in zip(answers, spelt, strict=True) if spelt.count(tokens) > 1
        ]:
            raise ValueError(f"The choices {twins[0]!r} and {twins[1]!r} have the same tokens in this model.")

        @cache
        def versions() -> list[Prompts]:
            return [self._answered([answer] * len(self.items)) for answer in answers]

        # With nothing between them, an answer's tokens may depend on its query.
        one_token = max(map(len, spelt)) == 1 and (
            self.format.chat or "{x}{y}" not in self.format.plain_template
        )
        offered = torch.tensor([[answer in of_task for answer in answers] for of_task in of_tasks])
        right = torch.tensor(
            [[answer in right_answers(item.answer) for answer in answers] for item in self.items]
        )
        rivals = offered[self._task_of_each()] & ~right
        if not rivals.any(1).all():
            raise ValueError("This metric needs a wrong choice for each prompt, and for some all are right.")
        return Choices(answers, spelt, right, rivals, versions=None if one_token else versions)


def _lead(tokenizer: Any, layout: Format, answers: Sequence[str]) -> str:
    return answer_lead(tokenizer, layout.skeleton(tokenizer, 0)[-2].text, answers)


def _without_first_demonstration(tokens: Tokens) -> Tokens:
    kept = Tokens(*(array[tokens.demos != 0] for array in tokens))
    return kept._replace(demos=kept.demos - (kept.demos > 0))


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
    chat_options: dict[str, Any] | None = None,
    bos: bool = True,
    choices: Sequence[str] | None = None,
    foils: Sequence[str] | None = None,
) -> Prompts:
    """Prompts from ``(demonstrations, query, answer)`` triples.

    The tokens are those of the whole string with the answer in place. A space before ``{y}`` belongs to
    every answer, unless there are several answers and the tokenizer merges it with none of them.

    Args:
        template: The text of one pair, with ``{x}`` and ``{y}``. The names of an input's fields can stand
            in for ``{x}``.
        instruction: Text before the demonstrations; the system message if ``chat``.
        chat: Use the model's chat template. The template up to ``{y}`` is then the user's message.
        chat_options: Variables of the chat template, such as ``{"enable_thinking": False}``.
        bos: Start with the beginning-of-sequence token, if the model has one. It is never doubled.
        choices: The answers that ``label_accuracy`` and ``logit_diff`` compare. By default, every
            answer and label in ``items``.
        foils: One wrong answer for each prompt, which those metrics then use in place of ``choices``.
    """
    layout = Format(template, instruction, chat, bos, chat_options)
    whole_number("The number of prompts", len(items), 1, MAX_PROMPTS)
    checked = []
    for index, item in enumerate(items):
        if len(item) != 3:
            raise ValueError(f"Prompt {index} must be (demonstrations, query, answer).")
        demonstrations = tuple(as_pair(pair, f"Each demonstration of prompt {index}") for pair in item[0])
        checked.append(Item(demonstrations, *as_pair(item[1:], f"The query and answer of prompt {index}")))
    pairs = [pair for item in checked for pair in (*item.demonstrations, (item.query, item.answer))]
    if choices is not None and foils is not None:
        raise ValueError("Give choices= or foils=, not both.")
    return from_items(model, checked, layout, pairs, choices, checked_foils(foils, len(checked)))


def from_items(
    model: Any,
    items: Sequence[Item],
    layout: Format,
    pairs: Sequence[Pair],
    choices: Sequence[str] | None,
    foils: Sequence[str] | None = None,
) -> Prompts:
    """``pairs`` are all that is known of the task. Without ``choices``, their outputs are its answers."""
    if isinstance(choices, str):
        raise ValueError(f"choices must be a list of answers, not {choices!r}.")
    answers = dict.fromkeys(distinct_outputs(pairs) if choices is None else choices)
    if absent := [item.answer for item in items if item.answer not in answers]:
        raise ValueError(f"The answer {absent[0]!r} is not among the choices.")
    are_labels = are_few(len(answers), len({text for text, _ in pairs}) if choices is None else None)
    are_labels = are_labels and len(all_answers(answers)) <= MAX_CHOICES and foils is None
    tokenizer, layout = tokenizer_of(model), layout.for_inputs([text for text, _ in pairs])
    tried = dict.fromkeys(
        [*list(answers)[:_LEADS_TRIED], *(answer for item in items for answer in right_answers(item.answer))]
    )
    lead = _lead(tokenizer, layout, [*tried, *(foils or ())])
    origin = TextOrigin(tokenizer, items, layout, model.cfg.n_ctx, (tuple(answers),), are_labels, lead, foils)
    prompts = origin.build()
    tuned = getattr(model.cfg, "training_run", {}).get("scheme", "causal")
    return prompts if tuned == "causal" else prompts.under(tuned)


def mixed_prompts(parts: Sequence[Prompts]) -> Prompts:
    """Text prompts of several tasks as one set, in order. Each part is a task, numbered from 0."""
    for part in parts:
        require_prompts("Each part", part)
    origins = [part.origin for part in parts if isinstance(part.origin, TextOrigin)]
    if len(parts) < 2 or len(origins) < len(parts) or len({part.schemes for part in parts}) > 1:
        raise ValueError("mixed_prompts takes two or more sets of prompts made from pairs, under one scheme.")
    first = origins[0]
    if any(origin.format != first.format or origin.tokenizer is not first.tokenizer for origin in origins):
        raise ValueError("The prompts to mix must have the same model, template and instruction.")
    if len({origin.foils is None for origin in origins}) > 1:
        raise ValueError("Either all of the prompts to mix have foils, or none.")
    items = [item for origin in origins for item in origin.items]
    whole_number("The number of prompts", len(items), 1, MAX_PROMPTS)
    answers = tuple(tuple(dict.fromkeys(chain.from_iterable(origin.answers))) for origin in origins)
    offered = set().union(*map(all_answers, answers))
    names = [part.settings.get("task", "pairs") for part in parts]
    joined = replace(
        first,
        items=items,
        answers=answers,
        are_labels=all(origin.are_labels for origin in origins) and len(offered) <= MAX_CHOICES,
        lead=max((origin.lead for origin in origins), key=len),
        foils=first.foils and [foil for origin in origins for foil in origin.foils or ()],
        tasks=torch.repeat_interleave(torch.tensor([len(part) for part in parts])),
        task_names=[
            name if names.count(name) == 1 else f"{name} ({task})" for task, name in enumerate(names)
        ],
    )
    mixed = parts[0].arrange(joined.build())
    return replace(mixed, numbering=None, settings={"task": " + ".join(names)} | mixed.settings)
