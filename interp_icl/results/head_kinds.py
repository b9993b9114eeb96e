"""Induction heads and function-vector heads: which they are, and what each kind is needed for."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from scipy import stats
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.columns import interval_text
from interp_icl.results.heads import GroupEffects, Head, head_name, most_harmful
from interp_icl.results.statistics import CONFIDENCE
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

INDUCTION, FUNCTION_VECTOR = "induction", "function-vector"
ONLY = " only"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadKinds(Result):
    """Both mean scores of each head, with higher for more of the kind. Each kind is its top ``count``."""

    axes: ClassVar = dict.fromkeys(("induction", "function_vector"), ("layer", "head"))
    induction: Tensor
    function_vector: Tensor
    count: int

    @property
    def rankings(self) -> dict[str, list[Head]]:
        """All heads as (layer, head), in the order of each kind's score."""
        scores = {INDUCTION: self.induction, FUNCTION_VECTOR: self.function_vector}
        return {kind: most_harmful(of_heads[..., None], True) for kind, of_heads in scores.items()}

    @property
    def shared(self) -> list[Head]:
        """The heads that are of both kinds."""
        first, second = (heads[: self.count] for heads in self.rankings.values())
        return [head for head in first if head in second]

    def title(self) -> str:
        return "Are induction heads and function-vector heads the same heads?"

    def findings(self) -> list[str]:
        return self.notes()[:1]

    def notes(self) -> list[str]:
        total = len(self.rankings[INDUCTION])
        chance = stats.hypergeom(total, self.count, self.count)
        return [
            f"The top {self.count} heads of each kind, out of {total}, have {len(self.shared)} in common. "
            f"Random sets share {chance.mean():.1f} on average, and {CONFIDENCE:.0%} of them at most "
            f"{chance.ppf(CONFIDENCE):.0f}. A ranking always has a top: the scores say whether it means "
            "anything.",
            *self.caveats(),
        ]

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, from the best of its two ranks."""
        by_induction, by_vector = (
            {head: rank for rank, head in enumerate(heads, 1)} for heads in self.rankings.values()
        )
        rows = [
            {
                "head": head_name(head),
                INDUCTION: float(self.induction[head]),
                f"{INDUCTION} rank": by_induction[head],
                FUNCTION_VECTOR: float(self.function_vector[head]),
                f"{FUNCTION_VECTOR} rank": by_vector[head],
            }
            for head in sorted(by_induction, key=lambda head: min(by_induction[head], by_vector[head]))
        ]
        return pd.DataFrame(rows)

    def shown(self) -> pd.DataFrame:
        return self.to_frame().head(2 * self.count - len(self.shared))

    def draw(self, canvas: Canvas) -> None:
        frame = self.to_frame().set_index("head")
        is_induction, is_vector = (frame[f"{kind} rank"] <= self.count for kind in self.rankings)
        groups = {
            INDUCTION: is_induction & ~is_vector,
            FUNCTION_VECTOR: is_vector & ~is_induction,
            "both": is_induction & is_vector,
        }
        points = frame[[INDUCTION, FUNCTION_VECTOR]].add_suffix(" score")
        figures.named_points(canvas, points, groups)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KindEffects(GroupEffects):
    """The effect of ablating each kind of head. An "only" group leaves out the other kind's very top."""

    def title(self) -> str:
        return f"{super().title()}, on {self.settings['metric']}"

    def _verdict(self) -> str:
        frame = self.to_frame().set_index("group")
        is_loss = self.settings["lower_is_better"]
        stands_out = frame["excess_low"] > 0 if is_loss else frame["excess_high"] < 0
        needed = [repr(group) for group in frame.index[stands_out]]
        if not needed:
            return "No group clearly does more harm than as many random heads."
        return f"These groups clearly do more harm than as many random heads: {', '.join(needed)}."

    def findings(self) -> list[str]:
        verdict, gaps, *_ = self.notes()
        return [f"{verdict} {gaps}", *super().findings()]

    def notes(self) -> list[str]:
        gaps = []
        for suffix in ("", ONLY):
            first, second = FUNCTION_VECTOR + suffix, INDUCTION + suffix
            gaps.append(f"{first!r} minus {second!r} is {interval_text(self.difference(first, second), 3)}")
        left_out = (
            f"An 'only' group is its kind's top heads after the other kind's top {self.settings['excluded']} "
            "are left out."
        )
        return [self._verdict(), f"On the same prompts, {', and '.join(gaps)}.", left_out, *super().notes()]

    def rate_series(self) -> list[str]:
        return list(self.groups) if self.summary.is_rate else []
