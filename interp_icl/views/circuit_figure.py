"""The static figure of a circuit of edges."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyBboxPatch, Patch
from matplotlib.path import Path

from interp_icl.views.canvas import Canvas, literal
from interp_icl.views.placing import BOX_HEIGHT, HEADER, MARGIN
from interp_icl.views.routing import PORT_RADIUS
from interp_icl.views.scene import Scene

_PIXELS_PER_INCH = 90
_KEYS_HEIGHT, _LINE_HEIGHT, _LETTER_WIDTH = 36, 14, 5.4
_INK, _SOFT_INK, _BAND = "#222222", "#666666", "#F4F4F4"


def draw_scene(canvas: Canvas, scene: Scene, summary: str) -> None:
    """Text and lines are scaled with the axes, so the figure looks the same at any size."""
    letters = int((scene.width - MARGIN) / _LETTER_WIDTH)
    small_print = [*textwrap.wrap(summary, letters), *textwrap.wrap(scene.caption, letters)]
    height = scene.height + _KEYS_HEIGHT + _LINE_HEIGHT * len(small_print)
    axes = canvas.axes((scene.width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH))
    axes.set(xlim=(0, scene.width), ylim=(height, 0), aspect="equal")
    axes.set_axis_off()
    points_per_pixel = _width_in_points(axes) / scene.width

    def write(x: float, y: float, text: str, size: float, **style: Any) -> None:
        style = {"ha": "center", "va": "center_baseline", "color": _INK} | style
        axes.text(x, y, literal(text), fontsize=size * points_per_pixel, zorder=4, in_layout=False, **style)

    for number, (role, left, right) in enumerate(scene.columns):
        if number % 2 == 0:
            axes.fill_between([left, right], 0, scene.height, color=_BAND, linewidth=0, zorder=0)
        write((left + right) / 2, HEADER / 2, role, 11.5, weight="bold")
    for layer, y in [("layer", HEADER / 2), *scene.layers]:
        write(MARGIN / 2, y, str(layer), 10, color=_SOFT_INK)
    _draw_lines(axes, scene, points_per_pixel)
    outline: dict[str, Any] = {"edgecolor": _SOFT_INK, "linewidth": 0.7 * points_per_pixel, "zorder": 3}
    for node in scene.nodes:
        corner = node.x - node.width / 2, node.y - BOX_HEIGHT / 2
        rounded = "round,pad=0,rounding_size=4"
        axes.add_patch(
            FancyBboxPatch(corner, node.width, BOX_HEIGHT, rounded, facecolor=node.fill, **outline)
        )
        write(node.x, node.y, node.label, 10)
        for port, x, y in node.ports:
            axes.add_patch(Circle((x, y), PORT_RADIUS, facecolor="white", **outline))
            write(x, y - (port != "k"), port, 8)
    _draw_keys(axes, scene, points_per_pixel)
    for number, line in enumerate(small_print):
        y = scene.height + _KEYS_HEIGHT + _LINE_HEIGHT * number
        write(MARGIN, y, line, 9.5, ha="left", color=_SOFT_INK)


def _width_in_points(axes: Axes) -> float:
    """Once the figure is laid out."""
    figure = axes.figure.figure
    if (layout := figure.get_layout_engine()) is not None:
        layout.execute(figure)
    axes.apply_aspect()
    return 72 * axes.bbox.width / figure.dpi


def _draw_lines(axes: Axes, scene: Scene, points_per_pixel: float) -> None:
    lines = PathCollection(
        [Path(line.points, [Path.MOVETO, *[Path.CURVE4] * 3]) for line in scene.lines],
        facecolors="none",
        edgecolors=[(line.colour, line.opacity) for line in scene.lines],
        linewidths=[line.width * points_per_pixel for line in scene.lines],
    )
    axes.add_collection(lines, autolim=False)


def _draw_keys(axes: Axes, scene: Scene, points_per_pixel: float) -> None:
    keys = [
        *(
            Line2D([], [], color=ink, linewidth=3 * points_per_pixel, label=name)
            for name, ink in scene.line_keys
        ),
        *(Patch(facecolor=fill, label=name) for name, fill in scene.fill_keys),
    ]
    axes.legend(
        handles=keys,
        ncols=len(keys),
        loc="center left",
        bbox_to_anchor=(MARGIN, scene.height + 16),
        bbox_transform=axes.transData,
        fontsize=9.5 * points_per_pixel,
        frameon=False,
        borderpad=0,
        borderaxespad=0,
        handlelength=1.4,
        columnspacing=1.2,
    ).set_in_layout(False)


def draw_message(canvas: Canvas, message: str) -> None:
    """In place of a circuit."""
    axes = canvas.axes((6, 1))
    axes.set_axis_off()
    axes.text(0.5, 0.5, literal(message), ha="center", va="center", transform=axes.transAxes)
