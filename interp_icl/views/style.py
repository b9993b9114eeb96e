"""What all figures share: colours, tick labels and frames."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap

from interp_icl.views.canvas import literal
from interp_icl.views.tables import visible

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
BLUE, ORANGE = COLOURS[:2]
"""Wherever colour shows a part's effect, blue means that the part helps, and orange that it hurts."""
HELP_MAP = LinearSegmentedColormap.from_list("helps", ["#7A3300", ORANGE, "white", BLUE, "#003B5E"], 257)
SIGNED_MAP, SIZE_MAP = colormaps["PRGn"], colormaps["Greens"]
"""For values that are neither good nor bad: green is positive, and purple negative."""
POSITIVE, NEGATIVE = "#1b7837", "#762a83"
ABSENT = "#bbbbbb"
_LONGEST_NAME = 60


def short(name: str) -> str:
    """A name on one line, without its middle if it is too long for a figure."""
    name = visible(name)
    if len(name) <= _LONGEST_NAME:
        return name
    half = _LONGEST_NAME // 2
    return f"{name[: half - 1]}…{name[-half:]}"


def name_ticks(axis: Axis, names: Sequence[str], most: int, **style: Any) -> None:
    """Label the places 0, 1, ... of an axis, leaving some out if there are more than ``most`` numbers."""
    can_be_counted = any(name[-1:].isdigit() for name in names[-2:])
    step = math.ceil(len(names) / (most if can_be_counted else 3 * most))
    places = range(0, len(names), step)
    axis.set_ticks(places, [literal(short(names[place])) for place in places], **style)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
