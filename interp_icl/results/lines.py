"""Several quantities against one axis, such as the training step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.results.base import Result
from interp_icl.results.columns import Summary, difference_note, frame_of
from interp_icl.views import figures

_DRAWN = 8


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lines(Result):
    """Each line's value on each prompt, at each point ``x``.

    Attributes:
        labels: The names of the x axis and of the values.
        log: Draw the values on a logarithmic axis.
        rates: The lines that are rates.
        base: The line that the others are compared with, if any.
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

    @classmethod
    def of(cls, lines: dict[str, Tensor], x: Sequence[float], **fields: Any) -> "Lines":
        """From each line's values [x, prompt]."""
        values = torch.stack([own.double() for own in lines.values()])
        return cls(values=values, x=torch.tensor(list(x)), lines=list(lines), **fields)

    def __getitem__(self, line: str) -> Tensor:
        """One line's values [x, prompt]."""
        return self.values[self.lines.index(line)]

    def title(self) -> str:
        return self.heading

    def notes(self) -> list[str]:
        some = [f"The {_DRAWN} lines that end largest are shown."] if len(self.lines) > _DRAWN else []
        paired = [difference_note(self.base)] if self.base and len(self.lines) > 1 else []
        return [self.explanation, *some, *paired, *super().notes()]

    def _drawn(self) -> list[int]:
        size = self.values[:, -1].mean(-1).abs().nan_to_num(-1)
        return sorted(size.argsort(descending=True, stable=True)[:_DRAWN].tolist())

    def _table(self, chosen: list[int]) -> pd.DataFrame:
        values = self.values[chosen]
        is_rate = torch.tensor([self.lines[line] in self.rates for line in chosen])
        columns = self.summary.change(values, "mean")
        if is_rate.any():
            for name, column in Summary(self.queries, True).level(values[is_rate], "mean").items():
                columns[name][is_rate] = column
        if self.base and len(self.lines) > 1:
            gaps = values - self[self.base]
            gaps[[self.lines[line] == self.base for line in chosen]] = torch.nan
            columns |= Summary(self.queries, self.base in self.rates).change(
                gaps, "difference", "difference_"
            )
        frame = frame_of(columns)
        frame.insert(0, "line", [self.lines[line] for line in chosen for _ in self.x])
        frame.insert(1, self.labels[0], self.x.repeat(len(chosen)).numpy())
        return frame

    def to_frame(self) -> pd.DataFrame:
        return self._table([*range(len(self.lines))])

    def shown(self) -> pd.DataFrame:
        frame, points = self._table(self._drawn()), self.x[[0, len(self.x) // 2, -1]].tolist()
        return frame[frame[self.labels[0]].isin(points)].dropna(subset="mean")

    def plot(self) -> figures.Picture:
        parts = self._table(self._drawn()).groupby("line", sort=False)
        lines = {str(name): part[["mean", "low", "high"]].to_numpy() for name, part in parts}
        means = self.values[self._drawn()].double().mean(-1)
        positive = means[(means > 0) & torch.isfinite(means)]
        limits = (
            (float(positive.min()) / 2, float(positive.max()) * 2) if self.log and len(positive) else None
        )
        return figures.curves(self.x.numpy(), lines, self.labels[0], self.labels[1], log_range=limits)
