"""Means with their intervals, as whiskers, as curves or over a histogram."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from interp_icl.views.canvas import Canvas, literal, panels_across
from interp_icl.views.style import ABSENT, BLUE, COLOURS, ORANGE, name_ticks, short, tidy
from interp_icl.views.tables import cell_name

MOST_DOTS = 100
_MOST_TABLE_ROWS = 30
_MOST_NAMED = 4
_PART_COLOURS = [colour for colour in COLOURS[::-1] if colour not in ("#000000", BLUE, ORANGE)]
"""Black is for the parts' total, and the other two would be read as helping and hurting."""


def whiskers(
    canvas: Canvas, frame: pd.DataFrame, *, same_scale: bool, zero: bool = False, base: str | None = None
) -> None:
    """Means with intervals: a panel for each ``measure``, and a row for each ``condition``.

    A row's dot is hollow if the interval of its difference from the ``base`` row includes zero.
    ``zero`` draws a line there, for values that are changes.
    """
    parts = dict(list(frame.groupby("measure", sort=False)))
    names = [short(name) for name in next(iter(parts.values()))["condition"]]
    across = panels_across(len(parts))
    width = 1 + 0.075 * max(map(len, names)) + (2.7 if across > 1 else 4) * across
    height = (0.8 + 0.28 * max(len(names), 2)) * math.ceil(len(parts) / across)
    panels = canvas.panels(len(parts), (width, height), across=across, share_x=same_scale, share_y=True)
    rows = np.arange(len(names))
    for axes, (measure, part) in zip(panels, parts.items(), strict=True):
        means = part["mean"].to_numpy()
        axes.hlines(rows, part["low"], part["high"], color=BLUE)
        axes.plot(means, rows, "o", color=BLUE)
        if "difference" in part:
            is_alike = ((part["difference_low"] <= 0) & (part["difference_high"] >= 0)).to_numpy()
            is_base = (part["condition"] == base).to_numpy()
            axes.plot(means[is_alike], rows[is_alike], "o", color=BLUE, markerfacecolor="white")
            axes.plot(means[is_base], rows[is_base], "D", color="black")
        if zero:
            axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_yticks(rows, [literal(name) for name in names])
        axes.set(xlabel=literal(str(measure)), ylim=(len(rows) - 0.5, -0.5))
        tidy(axes)
    if "difference" in frame:
        canvas.caption("hollow: no clear paired difference from the diamond")


def curves(
    canvas: Canvas,
    x: np.ndarray,
    lines: Mapping[str, np.ndarray],
    xlabel: str,
    ylabel: str,
    *,
    faint: np.ndarray | None = None,
    log_range: tuple[float, float] | None = None,
    mark: tuple[float, str] | None = None,
    ticks: Sequence[str] | None = None,
) -> None:
    """Lines with bands, each given as [point, (mean, low, high)]. The first line stands out.

    Args:
        faint: Single random draws [draw, point], to show behind.
        log_range: Use a logarithmic axis over this range.
        mark: A place on the x axis, and its name.
        ticks: Names for the places 0, 1, ... of the x axis.
    """
    axes = canvas.axes((8, 3.8))
    keys = draw_curves(axes, x, lines, xlabel, ylabel)
    next(iter(keys.values())).set(linewidth=2.5, zorder=3)
    if faint is not None:
        keys["single random sets"] = axes.plot(x, faint.T, color=ORANGE, alpha=0.3, linewidth=0.7)[0]
    if log_range is not None:
        axes.set(yscale="log", ylim=log_range)
    if mark is not None:
        place, name = mark
        keys[name] = axes.axvline(place, color="grey", linestyle=":")
    if ticks is not None:
        name_ticks(axes.xaxis, ticks, 16)
    canvas.legend(keys)


def draw_curves(
    axes: Axes, x: np.ndarray, lines: Mapping[str, np.ndarray], xlabel: str, ylabel: str
) -> dict[str, Artist]:
    """Draw lines [point, (mean, low, high)] through the points that they have, and return them by name."""
    keys: dict[str, Artist] = {}
    for index, (name, line) in enumerate(lines.items()):
        colour = COLOURS[index % len(COLOURS)]
        has_point = ~np.isnan(line[:, 0])
        places = x[has_point]
        means, lows, highs = line[has_point].T
        marker, width = (".", 1.2) if len(places) <= MOST_DOTS else ("", 0.7)
        [keys[name]] = axes.plot(places, means, marker=marker, color=colour, linewidth=width)
        keys[name].set_label(literal(name))
        axes.fill_between(places, lows, highs, color=colour, alpha=0.18, linewidth=0)
        if len(places) == 1:  # a band would have no width
            axes.vlines(places, lows, highs, color=colour)
    is_share = ylabel.endswith(("accuracy", "probability", "R²")) and "change in" not in ylabel
    if is_share:  # or noise would fill the picture
        axes.update_datalim([(x[0], 0), (x[0], 1)])
        axes.autoscale_view()
    axes.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    is_whole = x.dtype.kind == "i"
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=is_whole, steps=[1, 2, 5, 10], min_n_ticks=1))
    keeps_doubling = len(x) > 2 and x[0] > 0 and (x[1:] >= 1.9 * x[:-1]).all()
    if keeps_doubling:
        axes.set_xscale("log")
    tidy(axes)
    return keys


def lines_of(frame: pd.DataFrame, by: str, mean: str = "mean") -> dict[str, np.ndarray]:
    """A table's rows as the lines that ``curves`` takes: one for each value in the column ``by``."""
    parts = frame.groupby(by, sort=False)
    return {str(name): part[[mean, "low", "high"]].to_numpy() for name, part in parts}


def size_curves(canvas: Canvas, curve: pd.DataFrame, size: int, distance: str, empty: float) -> None:
    """A circuit's distance from the intact model and its faithfulness, with a line for each ranking.

    Args:
        size: The one to mark.
        empty: The distance with no edges.
    """
    curve = curve[curve["size"] > 0]
    sizes = curve["size"].unique()
    labels = {"kl": f"{distance} from the intact model", "faithfulness": "faithfulness"}
    panels = canvas.panels(2, (9, 3.3))
    for axes, (measure, label), level in zip(panels, labels.items(), (empty, 1), strict=True):
        ends = curve.rename(columns={f"{measure}_low": "low", f"{measure}_high": "high"})
        keys = draw_curves(axes, sizes, lines_of(ends, "ranking", measure), "edges", label)
        axes.set_xscale("log")
        axes.axhline(level, color="grey", linewidth=0.8)
        if size:
            keys[f"{size:,} edges"] = axes.axvline(size, color="grey", linestyle=":")
        if curve[measure].isna().all():
            note = "none: the intact model and the empty\ncircuit do not clearly differ"
            axes.text(0.5, 0.25, note, transform=axes.transAxes, ha="center", fontsize="small")
    canvas.legend(keys)


def runs(
    canvas: Canvas, steps: np.ndarray, curves: Mapping[str, np.ndarray], table: pd.DataFrame, label: str
) -> None:
    """Each setting's curves [step, seed], then each ``measure``'s ``mean`` and paired ``difference``."""
    parts = dict(list(table.groupby("measure", sort=False)))
    kinds = {"mean": "", "difference": "difference_"} if len(curves) > 1 else {"mean": ""}
    count = 1 + len(parts) * len(kinds)
    first, *others = canvas.panels(count, (12, max(3.2, 0.3 * len(curves)) * math.ceil(count / 3)), across=3)
    colours = list(itertools.islice(itertools.cycle(COLOURS), len(curves)))
    keys: dict[str, Artist] = {}
    for (name, of_seeds), colour in zip(curves.items(), colours, strict=True):
        is_logged = ~np.isnan(of_seeds).all(1)
        keys[short(name)] = first.plot(steps[is_logged], of_seeds[is_logged], color=colour, linewidth=0.9)[0]
    lowest, highest = first.dataLim.intervaly
    first.set(
        xlabel="step", ylabel=f"{label} of each seed", yscale="log" if highest > 10 * lowest else "linear"
    )
    tidy(first)
    rows = np.arange(len(curves))
    panels = itertools.product(parts.items(), kinds.items())
    for axes, ((measure, part), (column, prefix)) in zip(others, panels, strict=True):
        axes.hlines(rows, part[f"{prefix}low"], part[f"{prefix}high"], colors=colours)
        axes.scatter(part[column], rows, c=colours)
        if prefix:
            axes.axvline(0, color="grey", linewidth=0.8)
        minus = f", minus {next(iter(keys))}" if prefix else ""
        axes.set(xlabel=literal(short(f"{measure}{minus}")), yticks=[], ylim=(len(rows) - 0.5, -0.5))
        tidy(axes)
    canvas.legend(keys)


def split_bars(canvas: Canvas, totals: pd.DataFrame, parts: Mapping[str, np.ndarray], label: str) -> None:
    """For each row an ``effect`` from ``low`` to ``high``, over a bar of the signed parts that make it up."""
    axes = canvas.axes((8, 1 + 0.24 * max(len(totals), 4)))
    rows = np.arange(len(totals))
    right_ends = np.zeros(len(totals))
    left_ends = np.zeros(len(totals))
    keys: dict[str, Artist] = {}
    for (name, part), colour in zip(parts.items(), itertools.cycle(_PART_COLOURS)):
        keys[short(name)] = axes.barh(
            rows, part, left=np.where(part > 0, right_ends, left_ends), color=colour
        )[0]
        right_ends += part.clip(min=0)
        left_ends += part.clip(max=0)
    axes.hlines(rows, totals["low"], totals["high"], color="black", linewidth=1)
    [keys["all tokens"]] = axes.plot(totals["effect"].to_numpy(), rows, "o", color="black", markersize=3.5)
    axes.axvline(0, color="grey", linewidth=0.8)
    axes.set_yticks(rows, totals.index, fontsize="small")
    axes.use_sticky_edges = False
    axes.set(xlabel=literal(label), ylim=(len(rows) - 0.4, -0.6))
    tidy(axes)
    canvas.legend(keys)


def named_points(canvas: Canvas, points: pd.DataFrame, groups: Mapping[str, pd.Series]) -> None:
    """A scatter of two columns. The rows of each group get its colour, and the outermost ones their names."""
    axes = canvas.axes((7, 4.2))
    x, y = (points[column] for column in points.columns)
    keys: dict[str, Artist] = {"other": axes.scatter(x, y, s=10, color=ABSENT)}
    for (name, members), colour in zip(groups.items(), COLOURS, strict=False):
        keys[name] = axes.scatter(x[members], y[members], s=22, color=colour)
        for label, point in points[members].head(_MOST_NAMED).iterrows():
            axes.annotate(f" {label}", tuple(point), fontsize="x-small", va="bottom")
    axes.set(xlabel=points.columns[0], ylabel=points.columns[1])
    tidy(axes)
    canvas.legend(keys)


def histogram(
    canvas: Canvas, values: np.ndarray, summary: tuple[float, float, float] | None, label: str
) -> None:
    """Values, with any (mean, low, high)."""
    axes = canvas.axes((5.5, 2.8))
    axes.hist(values[np.isfinite(values)], bins=20, color=BLUE)
    axes.set(xlabel=literal(label), ylabel="count")
    if summary is not None:
        mean, low, high = summary
        axes.axvspan(low, high, color="black", alpha=0.15, linewidth=0)
        axes.axvline(mean, color="black", label="mean and interval")
        axes.legend(frameon=False)
    tidy(axes)


def table(canvas: Canvas, frame: pd.DataFrame) -> None:
    """Any table: a panel for each column of numbers, with a row for each of its first rows.

    The columns ``low`` and ``high`` are the interval of the column before them, and so are ``x_low`` and
    ``x_high``. The rows are named by the leading columns that hold no fractions.
    """
    rows = frame.head(_MOST_TABLE_ROWS)
    columns = list(rows.columns)
    naming = list(itertools.takewhile(lambda name: rows[name].dtype.kind != "f", columns[:-1]))
    names = [cell_name({name: rows[name].iloc[row] for name in naming}) for row in range(len(rows))]
    parts: list[pd.DataFrame] = []
    for column in columns[len(naming) :]:
        end = str(column).rpartition("_")[2]
        if end in ("low", "high") and parts:
            parts[-1][end] = rows[column].to_numpy()
        elif rows[column].dtype.kind in "fiu":
            part = pd.DataFrame(dict.fromkeys(("mean", "low", "high"), rows[column].to_numpy(float)))
            parts.append(part.assign(measure=column, condition=names if naming else rows.index.map(str)))
    if not parts or rows.empty:
        canvas.axes().set_xlabel("no numbers to draw")
        return
    whiskers(canvas, pd.concat(parts), same_scale=False)
    if len(rows) < len(frame):
        canvas.caption(f"the first {len(rows)} of {len(frame):,} rows")
