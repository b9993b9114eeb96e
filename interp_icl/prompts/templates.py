"""Lay out a prompt's text as pieces whose role and demonstration are known."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jinja2 import TemplateError

from interp_icl.prompts.core import Role

DEFAULT_TEMPLATE = "Q: {x}\nA: {y}\n\n"


class Piece(NamedTuple):
    """A run of text. In a skeleton, the text of an input, label or answer is yet to be filled in."""

    text: str
    role: Role
    demo: int = -1


@dataclass(frozen=True)
class Format:
    """How pairs become text. Only ``{x}`` and ``{y}`` are special in the template."""

    template: str = DEFAULT_TEMPLATE
    instruction: str | None = None
    chat: bool = False
    bos: bool = True

    def __post_init__(self) -> None:
        for slot in ("{x}", "{y}"):
            if self.template.count(slot) != 1:
                raise ValueError(f"The template {self.template!r} must contain {slot} exactly once.")
        if self.template.index("{y}") < self.template.index("{x}"):
            raise ValueError(f"In the template {self.template!r}, {{x}} must come before {{y}}.")
        if self.chat and not self.bos:
            raise ValueError("With chat=True the model's chat template decides on BOS; drop bos=False.")

    def skeleton(self, tokenizer: Any, shots: int) -> list[Piece]:
        """The pieces of a prompt with this many demonstrations, up to and including the answer."""
        if self.chat:
            preamble, frames = self._chat_frames(tokenizer, shots)
        else:
            preamble = self.instruction or ""
            if preamble and not preamble[-1].isspace():
                preamble += "\n\n"
            frames = [re.split(r"\{[xy]\}", self.template)] * (shots + 1)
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
        mark = "\ue000"
        system = [{"role": "system", "content": self.instruction}] if self.instruction else []
        user = {"role": "user", "content": self.template.split("{y}")[0].strip().replace("{x}", mark)}
        reply = {"role": "assistant", "content": mark}

        def gaps(turns: list[dict[str, str]]) -> list[str]:
            try:
                text = tokenizer.apply_chat_template(
                    system + turns, tokenize=False, add_generation_prompt=turns[-1] is user
                )
            except TemplateError as error:
                raise ValueError(f"The model's chat template refused the conversation: {error}") from error
            parts: list[str] = text.split(mark)
            if len(parts) != len(turns) + 1:
                raise ValueError("The model's chat template does not keep each message exactly once.")
            return parts

        closing = gaps([user, reply])[-1]
        opening = gaps([user, reply, user])[2].removeprefix(closing)
        parts = gaps([user, reply] * shots + [user])
        preamble = parts[0].removesuffix(opening)
        before, frames = parts[0][len(preamble) :], []
        for between, following in zip(parts[1:-1:2], parts[2::2], strict=True):
            upcoming = following.removeprefix(closing)
            frames.append([before, between, following[: len(following) - len(upcoming)]])
            before = upcoming
        return preamble, [*frames, [before, parts[-1], ""]]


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
    shared_ends = set.intersection(*({0, *(end for _, end in own)} for own in encoded["offset_mapping"]))
    latest = len(query + (between if len(set(answers)) > 1 else between.removesuffix(" ")))
    start = max(end for end in shared_ends if end <= latest)
    return between[max(0, start - len(query)) :]


def fill(skeleton: Sequence[Piece], cells: Sequence[str]) -> list[Piece]:
    """Put the inputs, labels, query and answer, in that order of appearance, into a skeleton."""
    slots = (Role.INPUT, Role.LABEL, Role.QUERY_INPUT, Role.ANSWER)
    remaining = iter(cells)
    return [Piece(p.text + next(remaining), p.role, p.demo) if p.role in slots else p for p in skeleton]
