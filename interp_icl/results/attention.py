"""Attention patterns of some heads on one prompt."""

from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.views import maps
from interp_icl.views.canvas import Canvas
from interp_icl.views.pages import AttentionView, Visual


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Attention(Result):
    """Attention weights. ``last`` is the position of the last token before the answer."""

    axes: ClassVar = {"patterns": ("head", "query", "key")}
    patterns: Tensor
    heads: list[str]
    tokens: list[str]
    last: int

    def title(self) -> str:
        return "Attention on one prompt"

    def notes(self) -> list[str]:
        return [
            "This illustrates and does not measure: where a head looks does not show what it contributes.",
            "The table lists the three tokens to which each head gives most weight from the last token.",
        ]

    def to_frame(self) -> pd.DataFrame:
        rows = [
            {"head": head, "position": key, "token": self.tokens[key], "weight": float(row[key])}
            for head, row in zip(self.heads, self.patterns[:, self.last], strict=True)
            for key in row.abs().argsort(descending=True)[:3].tolist()
        ]
        return pd.DataFrame(rows)

    def draw(self, canvas: Canvas) -> None:
        maps.patterns(canvas, self.patterns.numpy(), self.heads)

    def _visual(self) -> Visual:
        view = AttentionView(self.patterns.numpy(), self.tokens, self.heads)
        return view if view.fits else self.plot()
