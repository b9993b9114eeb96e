"""Several quantities against one axis, such as the training step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.results import arrays, combining
from interp_icl.results.columns import difference_note
from interp_icl.results.labels import distinct, place_of
from interp_icl.results.sentences import against_base, number
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

_DRAWN = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lines(PerPrompt):
    """Each line's value on each prompt, at each point ``x``.

    Attributes:
        labels: The names of the x axis and of the values.
        log: Draw the values on a logarithmic axis.
        rates: The lines that are rates.
        base: The line that the others are compared with, if any.
        verdict: What was found, where the paired differences at the last point do not say it.
    """

    axes: ClassVar = {"values": ("line", "x", "prompt"), "x": ("x",)}
    values: Tensor
    x: Tensor
    lines: list[str]
    labels: list[str]
    heading: str
    explanation: str
    log: bool = False
    rates: list[str] = field(default_factory=list)
    base: str | None = None
    verdict: str | None = None

    @classmethod
    def of(cls, lines: dict[str, Tensor], x: Sequence[float], **fields: Any) -> Self:
        """From each line's values [x, prompt]."""
        values = torch.stack([line.double() for line in lines.values()])
        return cls(values=values, x=torch.tensor(list(x)), lines=list(lines), **fields)

    def __getitem__(self, line: str) -> Tensor:
        """One line's values [x, prompt]."""
        return self.values[place_of("line", line, self.lines)]

    def to_xarray(self) -> xr.DataArray:
        quantity, subtractions = self._quantity_of(self.labels[1])
        return self._labelled(
            self.values,
            {"line": self.lines, self.labels[0]: distinct(self.x)},
            quantity=quantity,
            is_rate=("line", [line in self.rates or self.summary.is_rate for line in self.lines]),
            subtractions=("line", [0 if line in self.rates else subtractions for line in self.lines]),
        )

    def _remarks(self) -> list[str]:
        return [self.explanation, *super()._remarks()]

    def title(self) -> str:
        return self.heading

    def findings(self) -> list[str]:
        if self.verdict:
            return [self.verdict]
        xlabel, ylabel = self.labels
        rows = self._table(self._drawn()).groupby("line", sort=False).tail(1).set_index("line")
        return [
            against_base(f"At the end ({xlabel}: {number(float(self.x[-1]))}), {ylabel}", rows, self.base)
        ]

    def notes(self) -> list[str]:
        some = [f"The {_DRAWN} lines that end largest are shown."] if len(self.lines) > _DRAWN else []
        paired = [difference_note(self.base)] if self.base and len(self.lines) > 1 else []
        return [self.explanation, *some, *paired, *super().notes()]

    def _drawn(self) -> list[str]:
        final_sizes = self.values[:, -1].nanmean(-1).abs().nan_to_num(-1)
        largest = final_sizes.argsort(descending=True, stable=True)[:_DRAWN]
        return [self.lines[place] for place in sorted(largest.tolist())]

    def _table(self, lines: list[str]) -> pd.DataFrame:
        values = self.to_xarray()
        frame = arrays.table(values.sel(line=lines))
        frame[self.labels[0]] = self.x.repeat(len(lines)).numpy()  # a repeated x has a label of text
        if not self.base or len(self.lines) == 1:
            return frame
        gaps = combining.minus_base(values, "line", self.base)
        return frame.join(arrays.interval_columns(gaps.sel(line=lines), "difference"))

    def to_frame(self) -> pd.DataFrame:
        return self._table(self.lines)

    def shown(self) -> pd.DataFrame:
        frame = self._table(self._drawn())
        first_middle_and_last = self.x[[0, len(self.x) // 2, -1]].tolist()
        return frame[frame[self.labels[0]].isin(first_middle_and_last)].dropna(subset="mean")

    def draw(self, canvas: Canvas) -> None:
        frame = self._table(self._drawn())
        positive = frame["mean"][frame["mean"].between(0, torch.inf, inclusive="neither")]
        limits = (positive.min() / 2, positive.max() * 2) if self.log and len(positive) else None
        xlabel, ylabel = self.labels
        figures.curves(
            canvas, self.x.numpy(), figures.lines_of(frame, "line"), xlabel, ylabel, log_range=limits
        )
