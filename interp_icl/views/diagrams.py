"""The diagram of a circuit: heads as boxes, and the paths between them as arrows."""

from collections.abc import Sequence

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from interp_icl.views.canvas import Canvas
from interp_icl.views.style import BLUE, ORANGE

_BOX = 0.45, 0.26  # half of a head's box with a margin, in inches
_FAINTEST = 0.02  # of the largest effect


def circuit(
    canvas: Canvas,
    nodes: Sequence[tuple[int, str]],
    edges: Sequence[Sequence[int]],
    helps: np.ndarray,
    solid: np.ndarray,
    metric: str,
) -> None:
    """Heads, given as (layer, name), in a column for each layer. An edge is as wide as its effect."""
    layers = sorted({layer for layer, _ in nodes})
    places = _places([layers.index(layer) for layer, _ in nodes])
    bottom = min(y for _, y in places)
    top = max(y for _, y in places)
    axes = canvas.axes((max(6.0, 1.25 * len(layers) + 1.8), 2.6 + 0.6 * (top - bottom)))
    names = [*(name for _, name in nodes), "output"]
    boxes = [
        axes.text(x, y, name, ha="center", va="center", zorder=3, bbox={"boxstyle": "round", "fc": "white"})
        for (x, y), name in zip(places, names, strict=True)
    ]
    axes.set(xlim=(-0.5, len(layers) + 0.5), ylim=(bottom - 0.9, top + 0.9), yticks=[], xlabel="layer")
    largest = float(np.abs(helps).max()) or 1.0
    inches = axes.transData.transform(places) / axes.figure.dpi
    for (sender, receiver), effect, passes in zip(edges, helps, solid, strict=True):
        size = abs(effect) / largest
        if size < _FAINTEST:
            continue
        bend = _clear_bend(inches[sender], inches[receiver], np.delete(inches, [sender, receiver], 0))
        arrow = FancyArrowPatch(
            places[sender],
            places[receiver],
            patchA=boxes[sender].get_bbox_patch(),
            patchB=boxes[receiver].get_bbox_patch(),
            shrinkB=22,
            arrowstyle="-|>",
            mutation_scale=10 + 8 * size,
            connectionstyle=f"arc3,rad={bend}",
            linewidth=0.5 + 5 * size,
            linestyle="-" if passes else ":",
            color=BLUE if effect > 0 else ORANGE,
            alpha=0.85 if passes else 0.5,
        )
        axes.add_patch(arrow)
    axes.set_xticks(range(len(layers)), [str(layer) for layer in layers])
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.grid(False)
    keys = {
        "the path helps": Line2D([], [], color=BLUE, linewidth=2),
        "it hurts": Line2D([], [], color=ORANGE, linewidth=2),
        "not significant": Line2D([], [], color="grey", linestyle=":", linewidth=2),
    }
    canvas.legend(keys, above=True)
    canvas.caption(f"widest edge: {largest:.2g} in {metric}; edges under {_FAINTEST:.0%} of it are left out")


def _places(columns: Sequence[int]) -> list[tuple[float, float]]:
    """The (x, y) of a node in each of these columns, and then of the output."""
    places: list[tuple[float, float]] = []
    for node, column in enumerate(columns):
        from_middle = columns[:node].count(column) - (columns.count(column) - 1) / 2
        stagger = 0.45 * (column % 3 - 1)  # so that an edge does not run behind the heads between its ends
        places.append((column, from_middle + stagger))
    return [*places, (max(columns) + 1, 0.0)]


def _clear_bend(start: np.ndarray, end: np.ndarray, others: np.ndarray) -> float:
    """The least bend that keeps an edge off the other heads' boxes, or else the best one. In inches."""
    along = np.linspace(0, 1, 60)[:, None]
    sideways = (end - start)[::-1] * [1, -1]

    def clearance(bend: float) -> float:
        curve = (1 - along) * start + along * end + 2 * along * (1 - along) * bend * sideways
        return float((np.abs(curve[:, None] - others) / _BOX).max(2).min(initial=1))

    return max(sorted(np.linspace(-0.3, 0.3, 21), key=abs), key=clearance)
