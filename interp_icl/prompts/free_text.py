"""Prompts from any text, with marked targets, foils and named spans."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.prompts.choices import Foils, Rivalry, checked_foils
from interp_icl.prompts.core import MAX_PROMPTS, Prompts, Role
from interp_icl.prompts.origin import Item, Origin
from interp_icl.prompts.selection import NAMES
from interp_icl.prompts.templates import Piece, answer_lead, attached
from interp_icl.prompts.tokens import TokenOrigin, marked, tokenize, tokenizer_of

Span = str | tuple[str, int]
"""Some text of a prompt or, if it occurs more than once, that text and the number of its occurrence."""


@dataclass(frozen=True)
class FreeTextOrigin(TokenOrigin):
    """The text behind free-text prompts.

    Attributes:
        texts: For each prompt, context and target in turn.
        lead: The end of a context that belongs to the target after it.
        spans: For each name, the first token and the one after the last [prompt, 2].
    """

    texts: Sequence[Sequence[str]]
    foils: Sequence[str] | None
    lead: str
    bos: bool
    n_ctx: int
    spans: dict[str, Tensor]

    def build(self) -> Prompts:
        layouts = [
            [Piece(text, Role.ANSWER if place % 2 else Role.TEXT) for place, text in enumerate(parts)]
            for parts in self.texts
        ]
        sequences = tokenize(self.tokenizer, [attached(pieces, self.lead) for pieces in layouts], self.bos)
        return marked(sequences, self, self.n_ctx)

    @property
    def has_rivals(self) -> bool:
        return self.foils is not None

    @property
    def span_names(self) -> list[str]:
        return list(self.spans)

    def span(self, name: str, width: int) -> Tensor:
        index = torch.arange(width)
        return (index >= self.spans[name][:, :1]) & (index < self.spans[name][:, 1:])

    def subset(self, index: list[int]) -> Origin:
        return replace(
            self,
            texts=[self.texts[prompt] for prompt in index],
            foils=self.foils and [self.foils[prompt] for prompt in index],
            spans={name: ends[index] for name, ends in self.spans.items()},
        )

    def contents(self, prompts: Prompts) -> list[Item]:
        return [Item((), parts[0], "".join(parts[1:])) for parts in self.texts]

    def pairing(self, prompts: Prompts) -> list[bytes]:
        """A clean text and its corrupted version have only their answer in common."""
        return ["".join(parts[1::2]).strip().encode() for parts in self.texts]

    def identity(self) -> Any:
        return self.foils, self.spans

    def choices(self) -> Rivalry:
        return super().choices() if self.foils is None else self._foils

    @cached_property
    def _foils(self) -> Foils:
        foiled = [[parts[0], foil] for parts, foil in zip(self.texts, self.foils or (), strict=True)]
        return Foils.of(self.build(), replace(self, texts=foiled).build())


def free_text_prompts(
    model: Any,
    texts: Sequence[Sequence[str]],
    *,
    foils: Sequence[str] | None = None,
    spans: Mapping[str, Sequence[Span]] | None = None,
    bos: bool = True,
) -> Prompts:
    """Prompts from free text. Each is a list that alternates between context and a target to score.

    For example ``["1 2", " 3", " 4 5", " 6"]`` scores `` 3`` and `` 6``. A space that ends a context is
    treated as the one before ``{y}`` is in ``text_prompts``.

    Args:
        foils: A wrong answer for each prompt. ``logit_diff`` is then the answer minus the foil.
        spans: Names for ``positions=``, each with some text of every prompt. Text that occurs more than once
            needs the number of its occurrence, as in ``("Aaron", 1)`` or ``("Aaron", -1)``.
    """
    whole_number("The number of prompts", len(texts), 1, MAX_PROMPTS)
    for index, parts in enumerate(texts):
        is_list = not isinstance(parts, str) and all(isinstance(part, str) for part in parts)
        if not is_list or len(parts) < 2 or not all(parts[1::2]):
            raise ValueError(f"Prompt {index} must be a list of strings: context, target, context, ...")
    texts, tokenizer = [tuple(parts) for parts in texts], tokenizer_of(model)
    foils = checked_foils(foils, len(texts))
    endings = [pair for parts in texts for pair in zip(parts[::2], parts[1::2], strict=False)]
    for index, foil in enumerate(foils or ()):
        endings.append((texts[index][0], _fitting(foil, texts[index], index)))
    after_spaces = list({target for context, target in endings if context.endswith(" ")})
    lead = answer_lead(tokenizer, " ", after_spaces) if after_spaces else ""
    origin = FreeTextOrigin(tokenizer, texts, foils, lead, bos, model.cfg.n_ctx, {})
    prompts = origin.build()
    if spans:
        prompts = replace(prompts, origin=replace(origin, spans=_located(spans, origin, prompts)))
    if foils:
        prompts.origin.choices()  # refuses a foil that cannot be compared
    return prompts


def _fitting(foil: str, parts: Sequence[str], index: int) -> str:
    if len(parts) != 2:
        raise ValueError(f"A foil stands in for one answer, so prompt {index} must be [context, answer].")
    if foil[0].isspace() != parts[1][0].isspace():
        raise ValueError(
            f"In prompt {index}, only one of the answer {parts[1]!r} and the foil {foil!r} starts with a "
            "space, so logit_diff would mostly measure that space. Start both alike."
        )
    return foil


def _located(
    spans: Mapping[str, Sequence[Span]], origin: FreeTextOrigin, prompts: Prompts
) -> dict[str, Tensor]:
    """The tokens that overlap each span."""
    if not isinstance(spans, Mapping):
        raise ValueError("spans must be a dict of names, each with a list of one text for every prompt.")
    texts = ["".join(parts) for parts in origin.texts]
    encoded = origin.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = encoded["offset_mapping"]
    located = {}
    for name, wanted in spans.items():
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in NAMES:
            raise ValueError(f"A span's name must be one word, and none of {', '.join(NAMES)}; not {name!r}.")
        if isinstance(wanted, str) or len(wanted) != len(texts):
            raise ValueError(
                f"The span {name!r} needs a list of one text for each of the {len(texts)} prompts."
            )
        ends = []
        for index, length in enumerate(prompts.lengths.tolist()):
            parts = origin.texts[index]
            seen = "".join("\0" * len(part) if place % 2 else part for place, part in enumerate(parts))
            seen = seen[: offsets[index][-1][0]]  # the final token is never an input
            start, stop = _characters(seen, wanted[index], f"The span {name!r} of prompt {index}")
            inside = [
                token for token, (left, right) in enumerate(offsets[index]) if left < stop and right > start
            ]
            if not inside:
                raise ValueError(f"The span {name!r} of prompt {index} holds no token.")
            added = length + 1 - len(offsets[index])  # a BOS
            ends.append((inside[0] + added, inside[-1] + 1 + added))
        located[name] = torch.tensor(ends)
    return located


def _characters(text: str, span: Span, subject: str) -> tuple[int, int]:
    words, number = span if isinstance(span, tuple | list) and len(span) == 2 else (span, None)
    if not isinstance(words, str) or not words:
        raise ValueError(f"{subject} must be some text, or (text, occurrence); not {span!r}.")
    places = [match.span() for match in re.finditer(re.escape(words), text)]
    if not places:
        raise ValueError(f"{subject}, {words!r}, is not in its text.")
    if number is None and len(places) > 1:
        raise ValueError(
            f"{subject}, {words!r}, occurs {len(places)} times. Say which, as in ({words!r}, 0) or "
            f"({words!r}, -1)."
        )
    return places[whole_number(f"{subject}: its occurrence", number or 0, -len(places), len(places) - 1)]
