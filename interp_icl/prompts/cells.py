"""The text of a pair's two sides. An input may have named fields, and an output several right answers."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Self

Pair = tuple[str, str]


class Fields(str):
    """An input of several named parts. As text, each stands on a line after its name."""

    parts: dict[str, str]

    def __new__(cls, parts: Mapping[str, str]) -> Self:
        text = super().__new__(cls, "\n".join(f"{name}: {part}" for name, part in parts.items()))
        text.parts = dict(parts)
        return text

    def __getnewargs__(self) -> tuple[Any]:
        return (self.parts,)


class Answers(str):
    """Several right answers. As text it is the first, which demonstrations show."""

    each: tuple[str, ...]

    def __new__(cls, answers: Iterable[str]) -> Self:
        each = tuple(dict.fromkeys(answers))
        text = super().__new__(cls, each[0])
        text.each = each
        return text

    def __getnewargs__(self) -> tuple[Any]:
        return (self.each,)


def right_answers(output: str) -> tuple[str, ...]:
    return output.each if isinstance(output, Answers) else (output,)


def all_answers(outputs: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(answer for output in outputs for answer in right_answers(output)))


def distinct_outputs(pairs: Iterable[Pair]) -> list[str]:
    """One for each first answer, with every answer that some pair lists beside it."""
    alike: dict[str, list[str]] = {}
    for _, output in pairs:
        alike.setdefault(output, []).append(output)
    return [Answers(right) if len(right) > 1 else right[0] for right in map(all_answers, alike.values())]


def distinct_pairs(pairs: Iterable[Pair]) -> list[Pair]:
    return list({(text, right_answers(output)): (text, output) for text, output in pairs}.values())


def comparable(text: str) -> str:
    """Equal for texts that differ only in letter case, in surrounding space or in how accents are stored."""
    return unicodedata.normalize("NFC", text).strip().casefold()


def as_pair(pair: Any, where: str) -> Pair:
    """Check an input, which is text or a dict of texts, and an output, which is text or a list of texts."""
    cells = () if isinstance(pair, str | dict) or not hasattr(pair, "__len__") else tuple(pair)
    if len(cells) == 2:
        given, wanted = cells
        parts = list(given.values()) if isinstance(given, Mapping) else [given]
        answers = list(wanted) if isinstance(wanted, list | tuple) else [wanted]
        if parts and answers and all(isinstance(text, str) and text.strip() for text in (*parts, *answers)):
            return (
                Fields(given) if isinstance(given, Mapping) else _plain(given),
                Answers(answers) if len(answers) > 1 else _plain(answers[0]),
            )
    raise ValueError(f"{where} must be two non-empty strings (input, output), not {pair!r}.")


def _plain(text: str) -> str:
    """NumPy's strings become Python's."""
    return text if isinstance(text, Fields | Answers) else str(text)
