"""A language model's score against the number of demonstrations, under several kinds of label."""

from dataclasses import dataclass

import pandas as pd

from interp_icl.results.columns import interval_text
from interp_icl.results.lines import Lines
from interp_icl.results.scores import COMMONEST

TRUE_LABELS, DRAWN, SYMBOLS = "true labels", "labels drawn at random", "symbol labels"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ShotCurves(Lines):
    """Curves for true, drawn and symbol labels. The verdicts are about the most demonstrations."""

    @property
    def recognises(self) -> bool:
        """Whether the model beats the commonest answer zero-shot, or with labels drawn at random."""
        return COMMONEST in self.lines and any(
            self._beats(name, self._at(COMMONEST)) for name in self._unmapped()
        )

    def _unmapped(self) -> dict[str, str]:
        """The ``series`` in which no mapping is shown, and what to call them."""
        at_zero = {self._at(TRUE_LABELS, 0): "with no demonstrations"} if self.x[0] == 0 else {}
        return at_zero | {self._at(DRAWN): f"with {DRAWN}"}

    @property
    def learns(self) -> bool:
        """Whether the model reads from the demonstrations which inputs get which label."""
        if SYMBOLS in self.lines and COMMONEST in self.lines:
            return self._ends_above(SYMBOLS, COMMONEST)
        beats_guessing = COMMONEST not in self.lines or self._ends_above(TRUE_LABELS, COMMONEST)
        return beats_guessing and self._ends_above(TRUE_LABELS, DRAWN)

    def _at(self, line: str, point: int = -1) -> str:
        """The name of a line's point among the ``series``."""
        return list(self.series())[self.lines.index(line) * len(self.x) + point % len(self.x)]

    def _ends_above(self, first: str, second: str) -> bool:
        return self._beats(self._at(first), self._at(second))

    def _gap(self, first: str, second: str) -> str:
        return interval_text(self.difference(first, second), 2)

    def _recognition(self) -> str:
        verdict = (
            "The model already knows the task" if self.recognises else "No clear sign of knowing the task"
        )
        leads = [f"{self._gap(name, self._at(COMMONEST))} {how}" for name, how in self._unmapped().items()]
        return f"{verdict}. Its lead over the commonest answer is {', and '.join(leads)}."

    def _learning(self) -> str:
        verdict = (
            "The model learns from the labels" if self.learns else "No clear sign of learning from the labels"
        )
        compared = [(TRUE_LABELS, DRAWN)]
        if COMMONEST in self.lines:
            compared.insert(0, (SYMBOLS if SYMBOLS in self.lines else TRUE_LABELS, COMMONEST))
        gaps = [
            f"{one!r} minus {other!r} is {self._gap(self._at(one), self._at(other))}"
            for one, other in compared
        ]
        return f"{verdict}. At {int(self.x[-1])} shots, {', and '.join(gaps)}."

    def _verdicts(self) -> list[str]:
        recognition = [self._recognition()] if COMMONEST in self.lines else []
        return [*recognition, self._learning()]

    def findings(self) -> list[str]:
        return [" ".join(self._verdicts()), *super().findings()]

    def notes(self) -> list[str]:
        return [*self._verdicts(), *super().notes()]

    def shown(self) -> pd.DataFrame:
        frame = super().shown()
        return frame[(frame["line"] != COMMONEST) | (frame["shots"] == int(self.x[-1]))]
