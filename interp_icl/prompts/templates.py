"""Lay out a prompt's text as pieces whose role and demonstration are known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, Self

from jinja2 import TemplateError

from interp_icl.prompts.core import Role

DEFAULT_TEMPLATE = "Q: {x}\nA: {y}\n\n"
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
CHAT_DATE = datetime(2024, 7, 26)
"""What chat templates get for today, so that a seeded prompt is the same on every day."""


class Piece(NamedTuple):
    """A run of text. In a skeleton, the text of an input, label or answer is yet to be filled in."""

    text: str
    role: Role
    demo: int = -1


@dataclass(frozen=True)
class Format:
    """How pairs become text. In the template, only ``{x}``, ``{y}`` and the ``fields`` are special."""

    template: str = DEFAULT_TEMPLATE
    instruction: str | None = None
    chat: bool = False
    bos: bool = True
    chat_options: dict[str, Any] | None = None
    fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.chat_options and not self.chat:
            raise ValueError("chat_options are for the model's chat template. Pass chat=True too.")
        if self.chat and not self.bos:
            raise ValueError("With chat=True the model's chat template decides on BOS; drop bos=False.")

    def for_inputs(self, inputs: Sequence[str]) -> Self:
        """This format, checked against a task's inputs and with their fields."""
        names = {tuple(getattr(text, "parts", ())) for text in inputs}
        if len(names) > 1:
            raise ValueError(f"All inputs need the same fields, not {sorted(names)}.")
        fields = names.pop()
        by_name = any(f"{{{name}}}" in self.template for name in fields if name not in ("x", "y"))
        if by_name and "y" in fields:
            raise ValueError("In a template {y} is the output, so give the input's field 'y' another name.")
        if by_name and "x" not in fields and "{x}" in self.template:
            raise ValueError(f"The template {self.template!r} must have {{x}} or the fields, not both.")
        named = replace(self, fields=fields if by_name or "{x}" not in self.template else ())
        for slot in ("{y}", *(f"{{{name}}}" for name in named.fields or ["x"])):
            if self.template.count(slot) != 1:
                raise ValueError(f"The template {self.template!r} must contain {slot} exactly once.")
            if self.template.index("{y}") < self.template.index(slot):
                raise ValueError(f"In the template {self.template!r}, {slot} must come before {{y}}.")
        return named

    @cached_property
    def _input_span(self) -> str:
        """The template from its first field to its last."""
        slots = [f"{{{name}}}" for name in self.fields or ["x"]]
        starts = [self.template.index(slot) for slot in slots]
        return self.template[
            min(starts) : max(start + len(slot) for start, slot in zip(starts, slots, strict=True))
        ]

    @property
    def plain_template(self) -> str:
        """The template with ``{x}`` in place of all fields and the text between them."""
        return self.template.replace(self._input_span, "{x}")

    def cells(self, cells: list[str]) -> list[str]:
        """A prompt's inputs and outputs in turn, with each input's fields laid out as the template says."""
        if not self.fields:
            return cells
        slots = re.compile("\\{(" + "|".join(map(re.escape, self.fields)) + ")\\}")

        def laid_out(text: Any) -> str:
            return slots.sub(lambda slot: text.parts[slot[1]], self._input_span)

        return [cell if place % 2 else laid_out(cell) for place, cell in enumerate(cells)]

    def skeleton(self, tokenizer: Any, shots: int) -> list[Piece]:
        """The pieces of a prompt with this many demonstrations, up to and including the answer."""
        if self.chat:
            preamble, frames = self._chat_frames(tokenizer, shots)
        else:
            preamble = self.instruction or ""
            if preamble and not preamble[-1].isspace():
                preamble += "\n\n"
            frames = [re.split(r"\{[xy]\}", self.plain_template)] * (shots + 1)
        pieces = [Piece(preamble, Role.TEXT)]
        for demo, (before, between, after) in enumerate(frames[:-1]):
            roles = (Role.TEMPLATE, Role.INPUT, Role.TEMPLATE, Role.LABEL, Role.TEMPLATE)
            texts = (before, "", between, "", after)
            pieces += [Piece(text, role, demo) for text, role in zip(texts, roles, strict=True)]
        before, between, _ = frames[-1]
        return [
            *pieces,
            Piece(before, Role.QUERY_TEMPLATE),
            Piece("", Role.QUERY_INPUT),
            Piece(between, Role.QUERY_TEMPLATE),
            Piece("", Role.ANSWER),
        ]

    def _chat_frames(self, tokenizer: Any, shots: int) -> tuple[str, list[list[str]]]:
        """Find the text around each input and label by rendering a conversation of placeholders."""
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError("chat=True needs a model with a chat template, and this one has none.")
        source = tokenizer.get_chat_template()
        if unknown := [
            name for name in self.chat_options or {} if not re.search(rf"\b{re.escape(name)}\b", source)
        ]:
            raise ValueError(f"The model's chat template has no option {unknown[0]!r}.")
        dated = _TODAY.sub(lambda call: repr(CHAT_DATE.strftime(call[2])), source)
        variables = (self.chat_options or {}) | {"chat_template": dated}
        mark = "\ue000"
        system = [{"role": "system", "content": self.instruction}] if self.instruction else []
        user = {"role": "user", "content": self.plain_template.split("{y}")[0].strip().replace("{x}", mark)}
        reply = {"role": "assistant", "content": mark}

        def gaps(turns: list[dict[str, str]]) -> list[str]:
            try:
                text = tokenizer.apply_chat_template(
                    system + turns, tokenize=False, add_generation_prompt=turns[-1] is user, **variables
                )
            except TemplateError as error:
                raise ValueError(f"The model's chat template refused the conversation: {error}") from error
            parts: list[str] = text.split(mark)
            if len(parts) != len(turns) + 1:
                raise ValueError("The model's chat template does not keep each message exactly once.")
            return parts

        closing = gaps([user, reply])[-1]
        _, before_a_label, after_a_label, _ = gaps([user, reply, user])
        opening = after_a_label.removeprefix(closing)
        parts = gaps([user, reply] * shots + [user])
        if self.instruction and self.instruction.strip() not in "".join(parts):
            raise ValueError(
                "The model's chat template drops the instruction. Put it in the template instead."
            )
        preamble = parts[0].removesuffix(opening)
        before, frames = parts[0][len(preamble) :], []
        for between, following in zip(parts[1:-1:2], parts[2::2], strict=True):
            upcoming = following.removeprefix(closing)
            frames.append([before, between, following[: len(following) - len(upcoming)]])
            before = upcoming
        # A generation prompt may stop short of the answer, or open a thought, so it is not used.
        return preamble, [*frames, [before, before_a_label, ""]]


def attached(skeleton: Sequence[Piece], lead: str) -> list[Piece]:
    """Make the end of the text before each label and answer, if it is ``lead``, the start of that piece."""
    pieces = list(skeleton)
    for index, piece in enumerate(skeleton):
        before = pieces[index - 1]
        if piece.role in (Role.LABEL, Role.ANSWER) and lead and before.text.endswith(lead):
            pieces[index - 1] = before._replace(text=before.text.removesuffix(lead))
            pieces[index] = piece._replace(text=lead + piece.text)
    return pieces


def answer_lead(tokenizer: Any, between: str, answers: Sequence[str]) -> str:
    """The end of the text ``between`` query and answer that is scored with every answer.

    That is a final space, and whatever more the tokenizer merges into any of the answers. All answers then
    start at the same place, so that their probabilities can be compared. If there are several answers and
    none merges, as with digits in many models, the space tells nothing and stays in the prompt.
    """
    query = "x"
    texts = [query + between + answer for answer in answers]
    encoded = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    shared_ends = set.intersection(*({0, *(end for _, end in spans)} for spans in encoded["offset_mapping"]))
    latest = len(query + (between if len(set(answers)) > 1 else between.removesuffix(" ")))
    start = max(end for end in shared_ends if end <= latest)
    return between[max(0, start - len(query)) :]


def fill(skeleton: Sequence[Piece], cells: Sequence[str]) -> list[Piece]:
    """Put the inputs, labels, query and answer, in that order of appearance, into a skeleton."""
    slots = (Role.INPUT, Role.LABEL, Role.QUERY_INPUT, Role.ANSWER)
    remaining = iter(cells)
    return [Piece(p.text + next(remaining), p.role, p.demo) if p.role in slots else p for p in skeleton]
