"""The picture that suits some means and intervals, chosen by their axes.

A summary is a dataset of ``mean``, ``low``, ``high`` and ``quantity``, which names what each cell measures.
Different quantities never share a scale.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from interp_icl.views import figures, maps
from interp_icl.views.canvas import Canvas, literal, panels_across
from interp_icl.views.style import COLOURS, name_ticks, short
from interp_icl.views.tables import cell_name, label_text

_ENDS = ["mean", "low", "high"]
_UNORDERED = "head", "neuron", "feature", "unit", "seed"
"""Axes whose numbers are only names, so that a line through them would mean nothing."""
_ORDERED = ("state",)
"""Axes whose names are in order."""
_MOST_PANELS = 12
_MOST_ROWS = 24
_MOST_LINES = len(COLOURS)
_NAMED_PEAKS = 3


def draw(canvas: Canvas, summary: xr.Dataset, heatmap: Sequence[str] = (), helpful_sign: int = 0) -> None:
    """Curves along an axis of numbers, a heatmap of two long axes or those in ``heatmap``, else whiskers."""
    if not _has_value(summary).any():
        canvas.axes().set_xlabel("no values")
        return None
    for axis in _axes(summary):
        summary = summary.dropna(axis, how="all", subset=["mean"])
    apart = [axis for axis in _axes(summary) if _mixes_quantities(summary, axis)]
    free = [axis for axis in _axes(summary) if axis not in apart and summary.sizes[axis] > 1]
    ordered = [axis for axis in free if _is_ordered(summary, axis)]
    pairs = [pair for pair in (heatmap, ("layer", "head")) if pair and set(pair) <= set(free)]
    if pairs:
        return _heatmaps(canvas, summary, pairs[0], helpful_sign)
    if ordered:
        x = ordered[-1]
        others = [axis for axis in free if axis != x]
        few = [axis for axis in others if summary.sizes[axis] <= _MOST_LINES]
        few.sort(key=lambda axis: axis != "line")  # joined curves keep their lines, in a panel for each part
        if few or not others or x == "number":
            return _curves(canvas, summary, x, (few or others)[:1])
        if all(axis not in ordered and summary.sizes[axis] > 3 * _MOST_ROWS for axis in others):
            return _curves(canvas, summary, x, others[:1])
        return _heatmaps(canvas, summary, [axis for axis in free if axis in (others[-1], x)], helpful_sign)
    long = [axis for axis in free if summary.sizes[axis] > _MOST_LINES]
    if len(long) > 1:
        return _heatmaps(canvas, summary, long[-2:], helpful_sign)
    few_cells = math.prod(summary.sizes[axis] for axis in free) <= _MOST_ROWS
    return _whiskers(canvas, summary, free if few_cells else long or free[-1:])


def _axes(summary: xr.Dataset) -> list[str]:
    return [str(axis) for axis in summary["mean"].dims]


def _has_value(summary: xr.Dataset) -> xr.Variable:
    return summary["mean"].variable.notnull()


def _labels(summary: xr.Dataset, axis: str) -> list[str]:
    return [label_text(label) for label in summary.indexes[axis]]


def _has_numbers(summary: xr.Dataset, axis: str) -> bool:
    return all(type(label) in (int, float) and math.isfinite(label) for label in summary.indexes[axis])


def _is_ordered(summary: xr.Dataset, axis: str) -> bool:
    """Whether a line through an axis's labels means something."""
    if summary.sizes[axis] < 3 or axis in _UNORDERED:
        return False
    return axis in _ORDERED or _has_numbers(summary, axis)


def _quantities(summary: xr.Dataset) -> list[str]:
    """What the cells that have values measure."""
    return list(pd.unique(summary["quantity"].values[_has_value(summary).values]))


def _mixes_quantities(summary: xr.Dataset, axis: str) -> bool:
    """Empty cells count too: the parts of a join can differ in quantity and have no cell in common."""
    quantity = summary["quantity"].variable
    found_along = [(quantity == name).any(axis).values for name in _quantities(summary)]
    return bool((np.sum(found_along, 0) > 1).any())


def _panels(summary: xr.Dataset, drawn: Sequence[str]) -> tuple[dict[str, xr.Dataset], list[str]]:
    """By title, the parts that have values and only the ``drawn`` axes; and a remark if some are left out."""
    others = [axis for axis in _axes(summary) if axis not in drawn]
    varying = [axis for axis in others if summary.sizes[axis] > 1]
    has_values = _has_value(summary).any(drawn).transpose(*others)
    places = np.argwhere(has_values.values)
    panels = {}
    for place in places[:_MOST_PANELS]:
        cell = dict(zip(others, place, strict=True))
        title = cell_name({axis: summary.indexes[axis][cell[axis]] for axis in varying})
        panels[title] = summary.isel(cell, drop=True).transpose(*drawn)
    return panels, [f"the first {len(panels)} of {len(places)} panels"] * (len(places) > len(panels))


def _largest(panels: dict[str, xr.Dataset], rows: int, count: int) -> list[int]:
    """With each panel's cells in this many ``rows``: the ``count`` that hold the largest, in that order."""
    means = np.stack([part["mean"].values.reshape(rows, -1) for part in panels.values()])
    sizes = np.nan_to_num(np.abs(means), nan=-1).max((0, 2))
    return [int(row) for row in np.argsort(-sizes, kind="stable")[:count] if sizes[row] >= 0]


def _names(summary: xr.Dataset, axes: Sequence[str]) -> list[str]:
    cells = itertools.product(*(summary.indexes[axis] for axis in axes))
    return [cell_name(dict(zip(axes, cell, strict=True))) for cell in cells]


def _heading(title: str, part: xr.Dataset) -> str:
    """A panel's quantity and its title, unless one says all that the other does."""
    quantity = _quantities(part)[0]
    if quantity in title.split(", "):
        return short(title)
    if title in ("", *quantity.split(" in ")):
        return short(quantity)
    return f"{short(quantity)}\n{short(title)}"


def _caption(canvas: Canvas, remarks: list[str]) -> None:
    if remarks:
        canvas.caption("; ".join(remarks))


def _heatmaps(canvas: Canvas, summary: xr.Dataset, pair: Sequence[str], helpful_sign: int) -> None:
    panels, remarks = _panels(summary, pair)
    quantities = [_quantities(part)[0] for part in panels.values()]
    bar_names_them = len(set(quantities)) == 1
    titles = [short(title) if bar_names_them else _heading(title, part) for title, part in panels.items()]
    cells = np.stack([part["mean"].values for part in panels.values()])
    rows, columns = (_labels(summary, axis) for axis in pair)
    maps.heatmaps(
        canvas,
        cells,
        titles,
        rows,
        columns,
        pair,
        quantities=quantities,
        helpful_sign=helpful_sign,
        remarks=remarks,
    )


def _whiskers(canvas: Canvas, summary: xr.Dataset, row_axes: Sequence[str]) -> None:
    panels, remarks = _panels(summary, row_axes)
    names = _names(summary, row_axes)
    rows = _largest(panels, len(names), _MOST_ROWS)
    if len(names) > _MOST_ROWS:
        remarks.append(f"the {len(rows)} largest of {len(names):,}")
    else:
        rows.sort()
    frames = []
    for title, part in panels.items():
        frame = pd.DataFrame({end: part[end].values.flatten() for end in _ENDS})
        frames.append(frame.assign(condition=names, measure=_heading(title, part)).iloc[rows])
    quantities = _quantities(summary)
    are_changes = len(quantities) == 1 and "change in" in quantities[0]
    figures.whiskers(canvas, pd.concat(frames), same_scale=len(quantities) == 1, zero=are_changes)
    _caption(canvas, remarks)


def _curves(canvas: Canvas, summary: xr.Dataset, x_axis: str, line_axes: Sequence[str]) -> None:
    x = np.arange(summary.sizes[x_axis])
    if _has_numbers(summary, x_axis):
        numbers = np.array(list(summary.indexes[x_axis]))
        summary = summary.isel({x_axis: numbers.argsort()})
        x = np.sort(numbers)
    panels, remarks = _panels(summary, [*line_axes, x_axis])
    names = _names(summary, line_axes)
    chosen = sorted(_largest(panels, len(names), _MOST_LINES))
    if len(names) > _MOST_LINES:
        remarks.append(f"the {len(chosen)} largest of {len(names):,} lines")
    across = panels_across(len(panels))
    width = 3 + 3.5 * across + bool(line_axes)  # with an inch for the legend
    size = width, 3.5 * math.ceil(len(panels) / across)
    same_scale = len(_quantities(summary)) == 1
    all_axes = canvas.panels(len(panels), size, across=across, share_y=same_scale, titled=len(panels) > 1)
    for place, (axes, (title, part)) in enumerate(zip(all_axes, panels.items(), strict=True)):
        ends = np.stack([part[end].values for end in _ENDS], -1).reshape(len(names), len(x), 3)
        quantity = _quantities(part)[0]
        keys = figures.draw_curves(axes, x, {names[line]: ends[line] for line in chosen}, x_axis, quantity)
        if not _has_numbers(summary, x_axis):
            name_ticks(axes.xaxis, _labels(summary, x_axis), 8, rotation=35, ha="right")
        if "change in" in quantity:
            axes.axhline(0, color="grey", linewidth=0.8, zorder=1)
        if title not in ("", quantity):
            axes.set_title(literal(short(title)), fontsize="medium")
        if same_scale and place % across:
            axes.set_ylabel("")
        if not line_axes and len(x) > figures.MOST_DOTS:
            _name_peaks(axes, x, ends[0, :, 0])
    if line_axes:
        canvas.legend(keys)
    _caption(canvas, remarks)


def _name_peaks(axes: Axes, x: np.ndarray, means: np.ndarray) -> None:
    """Among very many points, the axis alone does not tell which the largest are."""
    for peak in np.argsort(-np.nan_to_num(np.abs(means)))[:_NAMED_PEAKS]:
        axes.annotate(f" {x[peak]:g}", (x[peak], means[peak]), fontsize="small", va="center")
