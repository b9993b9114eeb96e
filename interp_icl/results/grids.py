"""Values for each cell of a table, such as layer by head or layer by position, beside a control."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.checks import one_of, whole_number
from interp_icl.results.base import Result
from interp_icl.views import figures, maps


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(Result):
    """One or more measures of each cell. Cells that do not exist are NaN.

    Attributes:
        control: The same under the control, which ``control_name`` describes.
        names: What the rows and the columns are.
    """

    axes: ClassVar = dict.fromkeys(("values", "control"), ("measure", "row", "column", "prompt"))
    values: Tensor
    control: Tensor | None = None
    control_name: str | None = None
    measures: list[str]
    rows: list[str]
    columns: list[str]
    names: list[str]
    heading: str
    explanation: str

    @property
    def mean(self) -> Tensor:
        """[measure, row, column]"""
        return self.values.mean(-1)

    def top(self, k: int = 10, measure: str | None = None) -> list[tuple[int, int]]:
        """The (row, column) of the ``k`` cells that are largest in size, by default in the first measure.

        In a grid of layers by heads they are (layer, head), so a column for the MLP takes no part.
        """
        one_of("measure", measure or self.measures[0], self.measures)
        size = self.mean[self.measures.index(measure) if measure else 0].abs()
        if self.names[1] == "head":
            size[:, [not column.isdecimal() for column in self.columns]] = torch.nan
        order = size[~size.isnan()].argsort(descending=True, stable=True)[: whole_number("k", k, 0)]
        return [(row, column) for row, column in (~size.isnan()).nonzero()[order].tolist()]

    def title(self) -> str:
        return self.heading

    def notes(self) -> list[str]:
        control = f"The control is {self.control_name}, and 'excess' is the mean minus the control."
        if self.control is None:
            control = "There is no control, so nothing here shows what is specific to the task."
        return [
            self.explanation,
            f"{control} The table lists the largest cells, and picking extremes overstates them.",
            *super().notes(),
        ]

    @cached_property
    def _frame(self) -> pd.DataFrame:
        cells = pd.MultiIndex.from_product(
            [self.measures, self.rows, self.columns], names=["measure", *self.names]
        )
        values = self.values.flatten(0, 2)
        columns = self.summary.change(values, "mean")
        if self.control is not None:
            control = self.control.flatten(0, 2)
            columns["control"] = control.double().mean(-1)
            columns |= self.summary.change(values - control, "excess", "excess_")
        frame = pd.DataFrame({name: column.numpy() for name, column in columns.items()}, cells)
        return frame.dropna(subset="mean").reset_index()

    def to_frame(self) -> pd.DataFrame:
        return self._frame.copy()

    def shown(self) -> pd.DataFrame:
        parts = [part for _, part in self._frame.groupby("measure", sort=False)]
        count = max(5, 10 // len(parts))
        return pd.concat([part.loc[part["mean"].abs().nlargest(count).index] for part in parts])

    def series(self) -> dict[str, Tensor]:
        return {
            f"{measure}, {self.names[0]} {row}, {self.names[1]} {column}": self.values[m, r, c]
            for m, measure in enumerate(self.measures)
            for r, row in enumerate(self.rows)
            for c, column in enumerate(self.columns)
        }

    def plot(self) -> figures.Picture:
        panels = dict(zip(self.measures, self.mean, strict=True))
        if len(panels) == 1 and self.control is not None:
            panels["control"] = self.control[0].mean(-1)
        cells = torch.stack(list(panels.values())).numpy()
        return maps.heatmaps(cells, list(panels), self.rows, self.columns, self.names)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerFits(Grid):
    """Distances by layer and algorithm. ``best`` is each layer's nearest column, picked on other prompts."""

    axes: ClassVar = Grid.axes | {"best": ("row",)}
    best: Tensor

    def notes(self) -> list[str]:
        control = f"The table has each layer's nearest algorithm. The control is {self.control_name}."
        return [self.explanation, control, *Result.notes(self)]

    def shown(self) -> pd.DataFrame:
        return self._frame.iloc[(torch.arange(len(self.rows)) * len(self.columns) + self.best).tolist()]

    def plot(self) -> figures.Picture:
        nearness = (self.mean.amax() / self.mean.clamp(min=1e-12)).log10().numpy()
        title = "nearness: log10 of the largest squared distance over this one"
        return maps.heatmaps(nearness, [title], self.rows, self.columns, self.names)
