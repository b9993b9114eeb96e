"""Heatmaps: of named rows and columns, of heads, and of attention."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from interp_icl.views.canvas import Canvas, literal, panels_across
from interp_icl.views.style import ABSENT, HELP_MAP, SIGNED_MAP, SIZE_MAP, name_ticks, short

_MOST_ACROSS = 4
_MOST_WRITTEN = 14
_LONGEST_TOKEN = 14
_HELP_KEY = "blue: helps; orange: hurts"


def heatmaps(
    canvas: Canvas,
    cells: np.ndarray,
    titles: Sequence[str],
    rows: Sequence[str],
    columns: Sequence[str],
    names: Sequence[str],
    *,
    quantities: Sequence[str] | None = None,
    helpful_sign: int = 0,
    remarks: Sequence[str] = (),
) -> None:
    """Panels [panel, row, column], in which absent cells are grey.

    Args:
        names: What the rows and the columns are.
        quantities: What each panel measures. Those that measure the same share a scale, as all do by default.
        helpful_sign: The sign of a cell whose part helps, or 0 if values are neither good nor bad.
    """
    quantities = quantities or [""] * len(cells)
    same_scale = len(set(quantities)) == 1
    across = min(_MOST_ACROSS, len(cells))
    longest_column = max(len(short(column)) for column in columns)
    slanted = longest_column > 4
    panel_width = min(6.5, 11 / across, max(2.4, 0.45 * len(columns))) + 0.8 * (not same_scale)
    panel_height = min(6.0, max(2.4, 0.3 * len(rows) + 1.1)) + 0.06 * slanted * longest_column
    size = 1.9 + panel_width * across, panel_height * math.ceil(len(cells) / across)
    panels = canvas.panels(len(cells), size, across=across, share_y=same_scale, titled=True)
    slant: dict[str, Any] = {"rotation": 35, "ha": "right"} if slanted else {}
    for place, (axes, panel, title) in enumerate(zip(panels, cells, titles, strict=True)):
        image = _shade(axes, panel, cells[np.equal(quantities, quantities[place])], helpful_sign)
        axes.set_title(literal(title), fontsize="medium")
        axes.set_xlabel(literal(names[1]))
        if place % across == 0:
            axes.set_ylabel(literal(names[0]))
        inches = axes.get_window_extent().width / axes.figure.dpi
        name_ticks(axes.xaxis, columns, 12 if inches > 2.5 else 6, **slant)
        name_ticks(axes.yaxis, rows, 20)
        if not same_scale:
            axes.figure.colorbar(image, cax=axes.inset_axes((1.02, 0, 0.04, 1)))
    if same_scale:
        canvas.colour_bar(image, quantities[0])
    if small_print := [*[_HELP_KEY] * bool(helpful_sign), *remarks]:
        canvas.caption("; ".join(small_print))


def confusions(canvas: Canvas, counts: np.ndarray, titles: Sequence[str], classes: Sequence[str]) -> None:
    """Counts [panel, right label, chosen label], shaded by their share of each row."""
    side = min(5.0, max(2.2, 0.4 * len(classes)))
    room = 0.07 * max(len(short(name)) for name in classes)
    size = 1.6 + room + side * len(counts), 1.5 + side + room / 2
    panels = canvas.panels(len(counts), size, share_y=True, titled=True)
    shares = counts / counts.sum(2, keepdims=True).clip(min=1)
    for axes, of_panel, shades, title in zip(panels, counts, shares, titles, strict=True):
        image = _image(axes, shades, SIZE_MAP, 0, 1)
        if len(classes) <= _MOST_WRITTEN:
            _write_cells(axes, of_panel.astype(str), shades)
        axes.set_title(literal(title), fontsize="medium")
        axes.set_xlabel("chosen label")
        name_ticks(axes.xaxis, classes, 20, rotation=35, ha="right")
        name_ticks(axes.yaxis, classes, 20)
    panels[0].set_ylabel("right label")
    canvas.colour_bar(image, "share of the row")


def ranked_tokens(
    axes: Axes, tokens: Sequence[Sequence[str]], shares: np.ndarray, rows: Sequence[str]
) -> None:
    """Tokens [row, rank], each shaded by its probability."""
    _image(axes, shares, SIZE_MAP, 0, 1)
    _write_cells(axes, np.array([[token[:_LONGEST_TOKEN] for token in row] for row in tokens]), shares)
    name_ticks(axes.xaxis, [str(rank + 1) for rank in range(shares.shape[1])], 10)
    name_ticks(axes.yaxis, rows, 40, fontsize="small")
    axes.set_xlabel("rank")


def _write_cells(axes: Axes, texts: np.ndarray, shades: np.ndarray) -> None:
    for (row, column), text in np.ndenumerate(texts):
        colour = "white" if shades[row, column] > 0.6 else "black"
        axes.text(column, row, literal(str(text)), color=colour, ha="center", va="center", fontsize="small")


def _largest(values: np.ndarray) -> float:
    """The end of a colour scale."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def _shade(axes: Axes, cells: np.ndarray, scale_of: np.ndarray, helpful_sign: int = 0) -> AxesImage:
    limit = _largest(scale_of)
    if helpful_sign:
        return _image(axes, cells, HELP_MAP if helpful_sign > 0 else HELP_MAP.reversed(), -limit, limit)
    if (scale_of < 0).any():
        return _image(axes, cells, SIGNED_MAP, -limit, limit)
    return _image(axes, cells, SIZE_MAP, 0, limit)


def _image(axes: Axes, cells: np.ndarray, colours: Colormap, low: float, high: float) -> AxesImage:
    axes.grid(False)
    colour_map = colours.with_extremes(bad=ABSENT)
    return axes.imshow(
        cells, colour_map, vmin=low, vmax=high, aspect="auto", interpolation="nearest", origin="upper"
    )


def head_map(
    canvas: Canvas, effects: np.ndarray, marked: np.ndarray, legend: str, label: str, helpful_sign: int
) -> None:
    """Effects [layer, head], with a dot on each ``marked`` (layer, head)."""
    layers, heads = effects.shape
    layers_run_across = layers > 1.5 * heads
    cells = effects.T if layers_run_across else effects
    dots = marked if layers_run_across else marked[:, ::-1]
    cell_size = min(0.6, 7.5 / max(cells.shape))
    width = max(4.5, cell_size * cells.shape[1] + 2)
    height = max(2.6, cell_size * cells.shape[0] + 0.9)
    axes = canvas.axes((width, height))
    image = _shade(axes, cells, effects, helpful_sign)
    axes.scatter(dots[:, 0], dots[:, 1], s=14, c="black", edgecolors="white", linewidths=0.6)
    axes.set_xlabel("layer" if layers_run_across else "head")
    axes.set_ylabel("head" if layers_run_across else "layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.caption(f"{_HELP_KEY}; • {legend}")
    canvas.colour_bar(image, label)


def patterns(canvas: Canvas, weights: np.ndarray, names: Sequence[str]) -> None:
    """Attention [head, query, key] on one signed scale."""
    across = panels_across(len(names))
    size = 2.5 * across + 1.3, 2.8 * math.ceil(len(names) / across)
    panels = canvas.panels(len(names), size, across=across, share_y=True, titled=True)
    for place, (axes, pattern, name) in enumerate(zip(panels, weights, names, strict=True)):
        image = _shade(axes, pattern, weights)
        axes.set(title=literal(name), xlabel="key", ylabel="" if place % across else "query")
    canvas.colour_bar(image, "attention")
