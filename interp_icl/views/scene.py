"""The shapes of a circuit at one size. The static figure and the interactive view draw the same ones."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from interp_icl.views.placing import Box, place
from interp_icl.views.routing import port_centre, route
from interp_icl.views.style import BLUE, ORANGE, short
from interp_icl.views.wiring import PORTS, Station, Wire, Wiring, ends_of

_KIND_FILLS = {"previous token": "#F7E98E", "induction": "#A6E0C4", "label reader": "#EBC3DD"}
_HEAD_FILL, _OTHER_FILL = "#FFFFFF", "#E4E4E4"
_PALE_BLUE, _PALE_ORANGE = "#7FB2D3", "#EBA878"
_LETTER_WIDTH = 7
_BOLD_WIRES = 12


class Node(NamedTuple):
    name: str
    label: str
    x: float
    y: float
    width: float
    fill: str
    ports: list[tuple[str, float, float]]


class Line(NamedTuple):
    """The wire of this ``rank``, along a cubic Bézier curve with four ``points``."""

    rank: int
    points: list[list[int]]
    width: float
    colour: str
    opacity: float


@dataclass(frozen=True)
class Scene:
    """Shapes in pixels, with y running down. Lines come in the order of drawing, the strongest last.

    Attributes:
        columns: Each role's name, and its left and right.
        layers: Each layer's number and y.
        line_keys, fill_keys: The colours of lines and of nodes, by their meaning.
    """

    width: float
    height: float
    columns: list[tuple[str, float, float]]
    layers: list[tuple[int, float]]
    nodes: list[Node]
    lines: list[Line]
    line_keys: list[tuple[str, str]]
    fill_keys: list[tuple[str, str]]
    caption: str


def scene_of(wiring: Wiring, size: int) -> Scene:
    """The circuit of the first ``size`` wires."""
    wires = wiring.wires[:size]
    ends = ends_of(wires, len(wiring.roles) - 1)
    effects = np.nan_to_num(np.abs([wire.help for wire in wires]), posinf=0)
    strengths = _strengths(effects)
    places = place(ends, strengths, wiring.layers)
    curves = route(places, ends, [wire.port for wire in wires], strengths).round().astype(int)
    used_ports = {(stop, wire.port) for (_, stop), wire in zip(ends, wires, strict=True)}
    nodes = [_node(wiring, station, box, used_ports) for station, box in places.boxes.items()]
    lines = [
        _line(rank, wires[rank], curves[rank], strengths[rank])
        for rank in strengths.argsort(kind="stable").tolist()
    ]
    fills = {node.fill for node in nodes}
    return Scene(
        width=places.width,
        height=places.height,
        columns=[
            (_fitted(wiring.roles[role], column.right - column.left), column.left, column.right)
            for role, column in places.columns.items()
        ],
        layers=sorted(places.layers.items()),
        nodes=nodes,
        lines=lines,
        line_keys=[("helps", BLUE), ("hurts", ORANGE), ("pale: sign unclear, or only estimated", _PALE_BLUE)],
        fill_keys=[(kind, fill) for kind, fill in _KIND_FILLS.items() if fill in fills],
        caption=(
            f"Edges run upwards. Wider ones have larger effects, up to {effects.max():.2g} in "
            f"{short(wiring.metric)}. 9.6 is head 6 of layer 9, and m0 is an MLP."
        ),
    )


def _strengths(effects: np.ndarray) -> np.ndarray:
    """From 0 to 1, in the order of the effects. Only a few are bold, even if many effects are alike."""
    places = rankdata(-effects)
    return np.sqrt(effects / (effects.max() or 1)) * np.minimum(1, _BOLD_WIRES / places) ** 0.4


def _node(wiring: Wiring, station: Station, box: Box, used_ports: set[tuple[Station, str]]) -> Node:
    label = station.node.removeprefix("a").replace(".h", ".")
    box = Box(*(round(length) for length in box))
    ports = [(port, *port_centre(box, port)) for port in PORTS if (station, port) in used_ports]
    return Node(station.node, label, *box, _fill(wiring, station), ports)


def _fill(wiring: Wiring, station: Station) -> str:
    """A head of several kinds has the colour of the first."""
    if not station.is_head:
        return _OTHER_FILL
    kinds = wiring.kinds.get(station.node, ())
    return next((_KIND_FILLS[kind] for kind in kinds if kind in _KIND_FILLS), _HEAD_FILL)


def _line(rank: int, wire: Wire, curve: np.ndarray, strength: float) -> Line:
    helps, hurts = (BLUE, ORANGE) if wire.is_clear else (_PALE_BLUE, _PALE_ORANGE)
    colour = helps if wire.help > 0 else hurts if wire.help < 0 else "#BBBBBB"
    opacity = min(0.9, 0.35 + 1.1 * strength)
    return Line(rank, curve.tolist(), round(0.5 + 5.5 * strength, 1), colour, round(opacity, 2))


def _fitted(name: str, width: float) -> str:
    name = short(name)
    letters = int(width / _LETTER_WIDTH)
    return name if len(name) <= letters else f"{name[: letters - 1]}…"
