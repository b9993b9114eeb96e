"""Heatmaps with named rows and columns, and the circuit diagram."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from interp_icl.views.figures import COLOURS, Picture, literal, name_ticks, picture

_BOX = 0.45, 0.26  # half of a head's box with a margin, in inches


def heatmaps(
    cells: np.ndarray,
    titles: Sequence[str],
    rows: Sequence[str],
    columns: Sequence[str],
    names: Sequence[str],
) -> Picture:
    """Panels [panel, row, column] on one colour scale. Blue is positive, red negative and grey absent."""
    width = min(6.5, 11 / len(cells), max(2.4, 0.45 * len(columns)))
    worded = max(map(len, columns)) > 4
    figure = picture(
        1.9 + width * len(cells),
        min(6.0, max(2.4, 0.3 * len(rows) + 1.1)) + 0.06 * worded * max(map(len, columns)),
    )
    finite = cells[np.isfinite(cells)]
    limit = float(np.abs(finite).max(initial=0)) or 1.0
    signed = bool((finite < 0).any())
    colours = colormaps["RdBu" if signed else "Blues"].with_extremes(bad="#bbbbbb")
    grid = figure.subplots(1, len(cells), sharey=True, squeeze=False)[0]
    for axes, panel, title in zip(grid, cells, titles, strict=True):
        image = axes.imshow(
            panel, colours, vmin=-limit * signed, vmax=limit, aspect="auto", interpolation="nearest"
        )
        axes.set_title(literal(title), fontsize="medium")
        axes.set_xlabel(names[1])
        name_ticks(axes.xaxis, columns, 12, **({"rotation": 35, "ha": "right"} if worded else {}))
        axes.grid(False)
    name_ticks(grid[0].yaxis, rows, 20)
    grid[0].set_ylabel(names[0])
    figure.colorbar(image, ax=list(grid))
    return figure


def _clear_bend(start: np.ndarray, end: np.ndarray, others: np.ndarray) -> float:
    """The least bend that keeps an edge off the other heads' boxes, or else the best one. In inches."""
    t, across = np.linspace(0, 1, 60)[:, None], (end - start)[::-1] * [1, -1]

    def clearance(bend: float) -> float:
        curve = (1 - t) * start + t * end + 2 * t * (1 - t) * bend * across
        return float((np.abs(curve[:, None] - others) / _BOX).max(2).min(initial=1))

    return max(sorted(np.linspace(-0.3, 0.3, 21), key=abs), key=clearance)


def circuit(
    nodes: Sequence[tuple[int, str]],
    edges: Sequence[Sequence[int]],
    helps: np.ndarray,
    solid: np.ndarray,
    metric: str,
) -> Picture:
    """Heads, given as (layer, name), in a column for each layer. An edge is as wide as its effect."""
    layers = sorted({layer for layer, _ in nodes})
    places = []
    for index, (layer, _) in enumerate(nodes):
        peers = [other for other, node in enumerate(nodes) if node[0] == layer]
        column = layers.index(layer)
        # Columns are staggered, so that an edge does not run behind the heads between its ends.
        places.append((column, peers.index(index) - (len(peers) - 1) / 2 + 0.45 * (column % 3 - 1)))
    places.append((len(layers), 0.0))
    heights = [y for _, y in places]
    figure = picture(max(6.0, 1.25 * len(layers) + 1.8), 2.2 + 0.6 * (max(heights) - min(heights) + 1))
    axes = figure.subplots()
    boxes = [
        axes.text(*place, name, ha="center", va="center", zorder=3, bbox={"boxstyle": "round", "fc": "white"})
        for place, name in zip(places, [*(name for _, name in nodes), "output"], strict=True)
    ]
    axes.set(
        xlim=(-0.5, len(layers) + 0.5),
        ylim=(min(heights) - 0.9, max(heights) + 0.9),
        yticks=[],
        xlabel="layer",
    )
    largest, points = float(np.abs(helps).max()) or 1.0, axes.transData.transform(places) / figure.dpi
    for (sender, receiver), effect, passes in zip(edges, helps, solid, strict=True):
        start, end, size = places[sender], places[receiver], abs(effect) / largest
        if size < 0.02:
            continue
        bend = _clear_bend(points[sender], points[receiver], np.delete(points, [sender, receiver], 0))
        arrow = FancyArrowPatch(
            start,
            end,
            patchA=boxes[sender].get_bbox_patch(),
            patchB=boxes[receiver].get_bbox_patch(),
            shrinkB=22,
            arrowstyle="-|>",
            mutation_scale=10 + 8 * size,
            connectionstyle=f"arc3,rad={bend}",
            linewidth=0.5 + 5 * size,
            linestyle="-" if passes else ":",
            color=COLOURS[0] if effect > 0 else COLOURS[1],
            alpha=0.85 if passes else 0.5,
        )
        axes.add_patch(arrow)
    axes.set_xticks(range(len(layers)), [str(layer) for layer in layers])
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(False)
    keys: dict[str, Any] = {
        "the path helps": (COLOURS[0], "-"),
        "it hurts": (COLOURS[1], "-"),
        "not significant": ("grey", ":"),
    }
    handles = [Line2D([], [], color=colour, linestyle=style, linewidth=2) for colour, style in keys.values()]
    title = f"widest edge: {largest:.2g} in {literal(metric)}; edges under 2% of it are left out"
    figure.legend(handles, list(keys), loc="outside upper center", ncols=3, frameon=False, title=title)
    return figure
