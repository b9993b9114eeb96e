"""Figures. They never touch pyplot or the caller's style."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


class Picture(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def picture(width: float, height: float) -> Picture:
    return Picture(figsize=(width, height), layout="constrained")


def literal(text: str) -> str:
    """Keep matplotlib from reading text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def name_ticks(axis: Axis, names: Sequence[str], most: int, **style: Any) -> None:
    """Label the places 0, 1, ... of an axis, leaving some out if there are more than ``most`` numbers."""
    step = -(-len(names) // most) if any(name[-1:].isdigit() for name in names[-2:]) else 1
    shown = range(0, len(names), step)
    axis.set_ticks(shown, [literal(names[index]) for index in shown], **style)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)


def head_map(
    effects: np.ndarray, marked: np.ndarray, legend: str, label: str, lower_is_better: bool
) -> Picture:
    """Effects [layer, head], red where ablation hurts, with a dot on each ``marked`` (layer, head)."""
    layers, heads = effects.shape
    wide = layers > 1.5 * heads
    grid, (across, down) = (effects.T, ("layer", "head")) if wide else (effects, ("head", "layer"))
    cell = min(0.6, 7.5 / max(grid.shape))
    figure = picture(max(4.5, cell * grid.shape[1] + 2), max(2.8, cell * grid.shape[0] + 1.1))
    axes = figure.subplots()
    limit = float(np.nanmax(np.abs(effects))) or 1.0
    colours = colormaps["RdBu_r" if lower_is_better else "RdBu"].with_extremes(bad="#bbbbbb")
    image = axes.imshow(grid, cmap=colours, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    points = marked if wide else marked[:, ::-1]
    axes.scatter(points[:, 0], points[:, 1], s=14, c="black", edgecolors="white", linewidths=0.6)
    axes.set(xlabel=across, ylabel=down)
    axes.set_title(f"• {legend}", loc="right", fontsize="small")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.grid(False)
    figure.colorbar(image, label=literal(label))
    return figure


def whiskers(frame: pd.DataFrame, *, same_scale: bool, base: str | None = None) -> Picture:
    """Means with intervals: a panel for each ``measure``, and a row for each ``condition``.

    A row's dot is hollow if the interval of its difference from the ``base`` row includes zero.
    """
    panels = list(frame.groupby("measure", sort=False))
    rows = len(panels[0][1])
    across, longest = min(3, len(panels)), max(map(len, frame["condition"]))
    down = math.ceil(len(panels) / across)
    figure = picture(1 + 0.075 * longest + (2.7 if across > 1 else 4) * across, (0.8 + 0.28 * rows) * down)
    grid = figure.subplots(down, across, sharey=True, sharex=same_scale, squeeze=False).flatten()
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    for axes, (measure, part) in zip(grid, panels, strict=False):
        axes.hlines(range(rows), part["low"], part["high"], color=COLOURS[1])
        axes.plot(part["mean"], range(rows), "o", color=COLOURS[1])
        if "difference" in part:
            alike = ((part["difference_low"] <= 0) & (part["difference_high"] >= 0)).to_numpy()
            axes.plot(
                part["mean"][alike], np.flatnonzero(alike), "o", color=COLOURS[1], markerfacecolor="white"
            )
            is_base = (part["condition"] == base).to_numpy()
            axes.plot(part["mean"][is_base], np.flatnonzero(is_base), "D", color=COLOURS[0])
        if same_scale:
            axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_yticks(range(rows), [literal(name) for name in part["condition"]])
        axes.set(xlabel=literal(measure), ylim=(rows - 0.5, -0.5))
        _tidy(axes)
    if "difference" in frame:
        figure.set_figheight(figure.get_figheight() + 0.25)
        figure.suptitle(
            "hollow: no clear paired difference from the diamond", fontsize="small", x=0.99, ha="right"
        )
    return figure


def curves(
    x: np.ndarray,
    lines: Mapping[str, np.ndarray],
    xlabel: str,
    ylabel: str,
    *,
    faint: np.ndarray | None = None,
    log_range: tuple[float, float] | None = None,
    mark: tuple[float, str] | None = None,
    ticks: Sequence[str] | None = None,
) -> Picture:
    """Lines with bands, each given as [point, (mean, low, high)].

    Args:
        faint: Single random draws [draw, point], to show behind.
        log_range: Use a logarithmic axis over this range.
        mark: A place on the x axis, and its name.
        ticks: Names for the places 0, 1, ... of the x axis.
    """
    figure = picture(8, 3.8)
    axes = figure.subplots()
    for index, (name, line) in enumerate(lines.items()):
        colour, width = COLOURS[index % len(COLOURS)], 1.2 if index else 2.5
        axes.plot(
            x, line[:, 0], ".-", color=colour, linewidth=width, label=literal(name), zorder=2 + (not index)
        )
        axes.fill_between(x, line[:, 1], line[:, 2], color=colour, alpha=0.18, linewidth=0)
        if len(x) == 1:  # a band would have no width
            axes.vlines(x, line[:, 1], line[:, 2], color=colour)
    if faint is not None:
        axes.plot(x, faint.T, color=COLOURS[1], alpha=0.3, linewidth=0.7)[0].set_label("single random sets")
    if ylabel.endswith(("accuracy", "probability", "R²")):  # or noise would fill the picture
        axes.update_datalim([(x[0], 0), (x[0], 1)])
        axes.autoscale_view()
    if log_range is not None:
        axes.set(yscale="log", ylim=log_range)
    if mark is not None:
        axes.axvline(mark[0], color="grey", linestyle=":", label=mark[1])
    axes.set(xlabel=xlabel, ylabel=literal(ylabel))
    axes.xaxis.set_major_locator(MaxNLocator(integer=x.dtype.kind == "i"))
    if len(x) > 2 and x[0] > 0 and (x[1:] >= 1.9 * x[:-1]).all():
        axes.set_xscale("log")
    if ticks is not None:
        name_ticks(axes.xaxis, ticks, 16)
    _tidy(axes)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def histogram(values: np.ndarray, summary: tuple[float, float, float] | None, label: str) -> Picture:
    """Values, with any (mean, low, high)."""
    figure = picture(5.5, 2.8)
    axes = figure.subplots()
    axes.hist(values[np.isfinite(values)], bins=20, color=COLOURS[1])
    axes.set(xlabel=literal(label), ylabel="count")
    if summary is not None:
        axes.axvspan(summary[1], summary[2], color=COLOURS[0], alpha=0.25, linewidth=0)
        axes.axvline(summary[0], color=COLOURS[0], label="mean and interval")
        axes.legend(frameon=False)
    _tidy(axes)
    return figure


def patterns(weights: np.ndarray, names: Sequence[str]) -> Picture:
    """Attention [head, query, key] on one signed scale."""
    columns = min(3, len(names))
    rows = math.ceil(len(names) / columns)
    figure = picture(2.7 * columns + 1, 2.7 * rows)
    limit = float(np.abs(weights).max()) or 1.0
    for index, name in enumerate(names):
        axes = figure.add_subplot(rows, columns, index + 1, title=name, xlabel="key", ylabel="query")
        image = axes.imshow(weights[index], cmap="RdBu", vmin=-limit, vmax=limit, interpolation="nearest")
    figure.colorbar(image, ax=figure.axes, label="attention")
    return figure
