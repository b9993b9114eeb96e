"""Labels that mean nothing, so that a model can know their use only from the demonstrations."""

import random
from collections.abc import Mapping, Sequence

from interp_icl.checks import whole_number
from interp_icl.prompts.cells import Answers, right_answers

SYMBOLS = "@#$%*&+=~^|<>/!?;()["


def symbols_for(labels: Sequence[str], rng: random.Random) -> dict[str, str]:
    """The first symbols, given out at random."""
    count = whole_number("The number of labels that get a symbol each", len(labels), 2, len(SYMBOLS))
    return dict(zip(labels, rng.sample(SYMBOLS[:count], count), strict=True))


def renamed(output: str, names: Mapping[str, str]) -> str:
    """An output with each of its right answers under its new name."""
    answers = list(dict.fromkeys(names[answer] for answer in right_answers(output)))
    return Answers(answers) if len(answers) > 1 else answers[0]
