"""Values for each cell of a table, such as layer by head or layer by position, beside a control."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from interp_icl.checks import one_of, whole_number
from interp_icl.results import arrays
from interp_icl.results.heads import most_harmful
from interp_icl.results.labels import numbered
from interp_icl.results.sentences import number, with_interval
from interp_icl.results.values import PerPrompt
from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas

_MOST_COLUMNS = 6


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(PerPrompt):
    """One or more measures of each cell. Cells that do not exist are NaN.

    Attributes:
        control: The same under the control, which ``control_name`` describes. None if there is no control.
        names: What the rows and the columns are.
        helpful_sign: The sign of a cell whose part helps the model, or 0 if values are neither good nor bad.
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
    helpful_sign: int = 0

    @property
    def mean(self) -> Tensor:
        """[measure, row, column]"""
        return self.values.nanmean(-1)

    def top(self, k: int = 10, measure: str | None = None) -> list[tuple[int, int]]:
        """The (row, column) of the ``k`` cells that are largest in size, by default in the first measure.

        In a grid of layers by heads they are (layer, head), so a column for the MLP takes no part.
        """
        measure = measure or self.measures[0]
        one_of("measure", measure, self.measures)
        sizes = self.mean[self.measures.index(measure)].abs()
        if self.names[1] == "head":
            sizes[:, [not column.isdecimal() for column in self.columns]] = torch.nan
        exists = ~sizes.isnan()
        order = sizes[exists].argsort(descending=True, stable=True)[: whole_number("k", k, 0)]
        return [(row, column) for row, column in exists.nonzero()[order].tolist()]

    def to_xarray(self) -> xr.DataArray:
        return self._in_cells(self.values)

    def _in_cells(self, values: Tensor) -> xr.DataArray:
        row_axis, column_axis = self.names
        labels = {
            "measure": self.measures,
            row_axis: numbered(self.rows),
            column_axis: numbered(self.columns),
        }
        quantities, subtractions = zip(*map(self._quantity_of, self.measures), strict=True)
        return self._labelled(
            values,
            labels,
            quantity=("measure", list(quantities)),
            subtractions=("measure", list(subtractions)),
        )

    def _heatmap(self) -> Sequence[str]:
        return self.names

    def _helpful_sign(self) -> int:
        return self.helpful_sign

    def _remarks(self) -> list[str]:
        return [self.explanation, *super()._remarks()]

    def series(self) -> dict[str, Tensor]:
        row_axis, column_axis = self.names
        cells = itertools.product(self.measures, self.rows, self.columns)
        names = [f"{measure}, {row_axis} {row}, {column_axis} {column}" for measure, row, column in cells]
        return dict(zip(names, self.values.flatten(0, 2), strict=True))

    def title(self) -> str:
        return self.heading

    def findings(self) -> list[str]:
        return [
            self._finding(str(measure), rows) for measure, rows in self._frame.groupby("measure", sort=False)
        ]

    def _finding(self, measure: str, rows: pd.DataFrame) -> str:
        cell = rows.loc[self._weights(rows).idxmax()]
        reach = "stands out most"
        if self._follows_layers:  # at its peak, a patch may restore everything by construction
            cell = self._telling(rows).iloc[0]
            reach = "first reaches half of its largest size"
        where = ", ".join(f"{axis} {cell[axis]}" for axis in self.names)
        largest = f"The {measure} {reach} at {where}, with {with_interval(cell)}"
        if self.control is None or pd.isna(cell["control"]):
            return (
                f"{largest}, where the median of all {len(rows):,} cells is {number(rows['mean'].median())}."
            )
        excess = with_interval(cell, "excess")
        return f"{largest} against {number(cell['control'])} under the control (excess {excess})."

    def _weights(self, rows: pd.DataFrame) -> pd.Series:
        """How much each cell stands out."""
        return rows["mean"].abs()

    def notes(self) -> list[str]:
        return [self.explanation, f"{self._control_note()} {self._table_note()}", *super().notes()]

    def _control_note(self) -> str:
        if self.control is None:
            return "There is no control, so nothing here shows how much of this is specific to the task."
        return f"The control is {self.control_name}, and 'excess' is the mean minus the control."

    @property
    def _follows_layers(self) -> bool:
        """Whether each column is one quantity, followed from layer to layer."""
        return self.names[0] == "layer" and self.names[1] != "head"

    def _table_note(self) -> str:
        cells = "the largest cells"
        if self._follows_layers:
            cells = "each column's peak, and the first and last layer with half as much"
        elif self.names[0] == "head":
            cells = "each head's largest cells"
        return f"The table lists {cells}, and picking extremes overstates them."

    @cached_property
    def _frame(self) -> pd.DataFrame:
        values = self.to_xarray()
        frame = arrays.table(values).astype(dict.fromkeys(self.names, str))
        if self.control is not None:
            frame["control"] = self.control.double().nanmean(-1).flatten().numpy()
            excess = self._in_cells(self.values - self.control)
            frame = frame.join(arrays.interval_columns(excess, "excess"))
        return frame.dropna(subset="mean").reset_index(drop=True)

    def to_frame(self) -> pd.DataFrame:
        return self._frame.copy()

    def shown(self) -> pd.DataFrame:
        return pd.concat([self._telling(rows) for _, rows in self._frame.groupby("measure", sort=False)])

    def _telling(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Some cells of one measure. A patch may restore everything in ten layers, which says one thing."""
        largest_first = rows.loc[self._weights(rows).sort_values(ascending=False, kind="stable").index]
        if self._follows_layers:
            columns = [column for _, column in largest_first.groupby(self.names[1], sort=False)]
            return pd.concat(map(_rise_peak_and_fall, columns[:_MOST_COLUMNS]))
        if self.names[0] == "head":
            return largest_first.groupby("head").head(2).head(2 * _MOST_COLUMNS).sort_index()
        return largest_first.head(max(5, 10 // len(self.measures)))

    def draw(self, canvas: Canvas) -> None:
        panels = dict(zip(self.measures, self.mean, strict=True))
        if len(panels) == 1 and self.control is not None:
            panels["control"] = self.control[0].nanmean(-1)
        cells = torch.stack(list(panels.values())).numpy()
        maps.heatmaps(
            canvas, cells, list(panels), self.rows, self.columns, self.names, helpful_sign=self.helpful_sign
        )


def _rise_peak_and_fall(column: pd.DataFrame) -> pd.DataFrame:
    """From a column's cells with the peak first."""
    peak = column["mean"].iloc[0]
    above_half = column.index[column["mean"] * peak >= peak**2 / 2]
    return column.loc[sorted({above_half.min(), column.index[0], above_half.max()})]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LayerFits(Grid):
    """Distances by layer and algorithm. ``best`` is each layer's nearest column, picked on other prompts."""

    axes: ClassVar = Grid.axes | {"best": ("row",)}
    best: Tensor

    def findings(self) -> list[str]:
        rows = self.shown()
        nearest = ", ".join(map(repr, rows["algorithm"]))
        last = rows.iloc[-1]
        return [
            f"From the first layer to the last, the nearest algorithm is {nearest}. At the last, the squared "
            f"distance is {with_interval(last)}, against {number(last['control'])} for an untrained model."
        ]

    def _table_note(self) -> str:
        return "The table has each layer's nearest algorithm."

    def shown(self) -> pd.DataFrame:
        row_starts = torch.arange(len(self.rows)) * len(self.columns)
        return self._frame.iloc[(row_starts + self.best).tolist()]

    def draw(self, canvas: Canvas) -> None:
        nearness = (self.mean.amax() / self.mean.clamp(min=1e-12)).log10().numpy()
        title = "nearness: log10 of the largest squared distance over this one"
        maps.heatmaps(canvas, nearness, [title], self.rows, self.columns, self.names)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Saliency(Grid):
    """The saliency of each kind of pair of tokens (column) in each layer (row)."""

    def _heatmap(self) -> Sequence[str]:
        return ()

    def draw(self, canvas: Canvas) -> None:
        measured = {"the given prompts": self.values, "control": self.control}
        tables = {
            name: arrays.table(self._in_cells(cells)) for name, cells in measured.items() if cells is not None
        }
        panels = canvas.panels(len(tables), (3 + 3.8 * len(tables), 3.5), share_y=True, titled=True)
        for axes, (title, table) in zip(panels, tables.items(), strict=True):
            lines = figures.lines_of(table, self.names[1])
            ylabel = self.measures[0] if axes is panels[0] else ""
            keys = figures.draw_curves(axes, torch.arange(len(self.rows)).numpy(), lines, "layer", ylabel)
            axes.set_title(title, fontsize="medium")
        canvas.legend(keys)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadScores(Grid):
    """The change in a metric that each head brings about [1, layer, head, prompt]."""

    def _merit(self, means: Any) -> Any:
        return -means if self.settings["lower_is_better"] else means

    @property
    def merit(self) -> Tensor:
        """The mean change [layer, head], with the sign for which higher is better."""
        merit: Tensor = self._merit(self.mean[0])
        return merit

    def top(self, k: int = 10, measure: str | None = None) -> list[tuple[int, int]]:
        """The ``k`` heads that help most, as (layer, head)."""
        one_of("measure", measure or self.measures[0], self.measures)
        return most_harmful(self.merit[..., None], True)[: whole_number("k", k, 0)]

    def _table_note(self) -> str:
        return "The table lists the heads that help most, and picking extremes overstates them."

    def _weights(self, rows: pd.DataFrame) -> pd.Series:
        return self._merit(rows["mean"])
