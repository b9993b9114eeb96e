"""Where a result is drawn: on a new figure, or on the caller's axes. Neither touches pyplot or its style."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.text import Text

from interp_icl.views.glyphs import add_fonts, drawable

Size = tuple[float, float]
"""Width and height, in inches."""

# The room, in inches, that panels leave for each other inside the caller's axes.
_BARE_GAP = 0.2
_LABELLED_GAP = 0.7
_TITLE_HEIGHT = 0.3

_BAR_LABEL_LENGTH = 26  # characters that fit beside the lowest heatmap


class Picture(Figure):
    """A figure that shows itself in a notebook."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=110)
        return buffer.getvalue()


def literal(text: str) -> str:
    """Text as matplotlib must get it: with no missing glyph, and no mathematics between dollar signs."""
    return drawable(text).replace("$", r"\$")


def drawn(draw: Callable[["Canvas"], None], ax: Any = None) -> Any:
    """Draw on a new figure, or on ``ax``. Returns the one used."""
    canvas = Canvas(ax)
    callers = canvas.texts()
    draw(canvas)
    add_fonts([text for text, words in canvas.texts().items() if words != callers.get(text)])
    return canvas.picture if ax is None else ax


class Canvas:
    """Hands out the axes for one picture, and adds what belongs to all of its panels."""

    def __init__(self, ax: Axes | Iterable[Axes] | None = None) -> None:
        self._given = [] if ax is None else _as_axes(ax)
        self._panels: list[Axes] = []
        self._picture: Picture | None = None

    @property
    def picture(self) -> Picture:
        """The new figure, where the caller gave no axes."""
        if self._picture is None:
            self._picture = Picture(layout="constrained")
        return self._picture

    def texts(self) -> dict[Text, str]:
        """Every text of the whole figure, with its present words."""
        figure = self._given[0].figure if self._given else self.picture
        return {text: text.get_text() for text in figure.findobj(Text)}

    def axes(self, size: Size = (6, 3.8)) -> Axes:
        """The axes of a picture with one panel. ``size`` is for a new figure."""
        return self.panels(1, size)[0]

    def panels(
        self,
        count: int,
        size: Size,
        *,
        across: int | None = None,
        share_x: bool = False,
        share_y: bool = False,
        titled: bool = False,
    ) -> list[Axes]:
        """Axes in reading order, ``across`` to a row. A single given axes is divided among them."""
        if len(self._given) == count:
            self._panels = self._given
            return self._panels
        if len(self._given) > 1:
            raise ValueError(
                f"This picture has {count} panel{'s' * (count > 1)}, and ax holds {len(self._given)} axes. "
                "Give one for each panel, or a single one."
            )
        across = across or count
        down = math.ceil(count / across)
        if self._given:
            gap = _BARE_GAP if share_y else _LABELLED_GAP
            self._panels = _divided(self._given[0], count, across, gap, titled)
        else:
            self.picture.set_size_inches(size)
            self._panels = [self.picture.add_subplot(down, across, place + 1) for place in range(count)]
        for place, panel in enumerate(self._panels[1:], 1):
            if share_x:
                panel.sharex(self._panels[0])
            if share_y:
                panel.sharey(self._panels[0])
                panel.tick_params(labelleft=place % across == 0)
        return self._panels

    def legend(self, keys: Mapping[str, Artist], *, above: bool = False) -> None:
        """Name the lines: beside or above a new figure's panels, and inside the caller's."""
        handles = list(keys.values())
        style: dict[str, Any] = {"ncols": len(keys) if above else 1}
        if self._given:
            style |= {"fontsize": "small", "framealpha": 0.7, "loc": "upper center" if above else "best"}
            legend = self._panels[-1].legend(handles, ["name"] * len(keys), **style)
        else:
            style |= {"frameon": False, "loc": "outside upper center" if above else "outside right upper"}
            legend = self.picture.legend(handles, ["name"] * len(keys), **style)
        for text, name in zip(legend.get_texts(), keys, strict=True):
            text.set_text(literal(name))  # matplotlib would leave out a name that starts with an underscore

    def colour_bar(self, image: ScalarMappable, label: str = "") -> None:
        """One bar for all panels."""
        beside = self._given[-1] if self._given else self._panels
        figure = self._given[-1].figure if self._given else self.picture
        figure.colorbar(image, ax=beside, label=literal(textwrap.fill(label, _BAR_LABEL_LENGTH)))

    def caption(self, text: str) -> None:
        """Small print. On the caller's axes it goes below, which leaves the title to them."""
        if not self._given:
            self.picture.set_figheight(self.picture.get_figheight() + 0.25)
            self.picture.supxlabel(literal(text), fontsize="small", x=0.99, ha="right")
            return
        right_edge = self._given[-1].transAxes
        self._panels[-1].annotate(
            literal(text),
            (1, 0),
            xytext=(0, -3),
            xycoords=(right_edge, self._panels[-1].xaxis.label),
            textcoords="offset points",
            ha="right",
            va="top",
            fontsize="x-small",
            annotation_clip=False,
        )


def panels_across(count: int) -> int:
    """How many panels go in a row: at most three, and none of four alone."""
    return 2 if count == 4 else min(3, count)


def _as_axes(ax: Any) -> list[Axes]:
    if isinstance(ax, np.ndarray):
        ax = ax.flat
    given = list(ax) if isinstance(ax, Iterable) else [ax]
    if not given or not all(isinstance(axes, Axes) for axes in given):
        raise ValueError(f"ax must be a matplotlib Axes, or a sequence of them, not {ax!r}.")
    return given


def _divided(whole: Axes, count: int, across: int, gap: float, titled: bool) -> list[Axes]:
    """Panels that lie inside ``whole``, and follow it if its figure is laid out again."""
    down = math.ceil(count / across)
    width = whole.bbox.width / whole.figure.dpi
    height = whole.bbox.height / whole.figure.dpi
    title_share = min(_TITLE_HEIGHT / height, 0.2 / down) if titled else 0
    gap_across = min(gap / width, 0.4 / across)
    gap_down = min(_LABELLED_GAP / height, 0.35 / down)
    panel_width = (1 + gap_across) / across - gap_across
    panel_height = (1 + gap_down) / down - gap_down
    whole.set_axis_off()
    panels = []
    for place in range(count):
        row, column = divmod(place, across)
        left = column * (panel_width + gap_across)
        bottom = (down - 1 - row) * (panel_height + gap_down)
        panels.append(whole.inset_axes((left, bottom, panel_width, panel_height - title_share)))
    return panels
