"""Where a circuit's nodes stand: a column for each role of token, and layers from the bottom up.

Lengths are pixels, and y runs down. A column has its MLPs in a lane at the left, and its heads beside it.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from interp_icl.views.wiring import Station

BOX_WIDTH, BOX_HEIGHT = 34, 16
HEADER = 26  # above the columns, for their names
MARGIN = 36  # left of the columns, for the numbers of layers
_USUAL_WIDTH, _USUAL_HEIGHT = 740, 640
_HEAD_PITCH = BOX_WIDTH + 5
_FEWEST_ACROSS = 3
_NARROWEST = 54  # for the name of a role
_PADDING = 6
_WIDEST_GUTTER = 64
_MOST_STRETCH = 1.8
_SORTING_ROUNDS = 8


class Box(NamedTuple):
    """A node's centre and width."""

    x: float
    y: float
    width: float


@dataclass(frozen=True)
class Column:
    """From ``left``: a gutter for the arcs between MLPs, the lane of those MLPs, and room for heads."""

    left: float
    gutter: float
    lane: float
    room: float

    @property
    def right(self) -> float:
        return self.left + self.gutter + self.lane + self.room + _PADDING


@dataclass(frozen=True)
class Places:
    """The box of each station, the column of each role that has any, and the y of each layer that has any."""

    boxes: dict[Station, Box]
    columns: dict[int, Column]
    layers: dict[int, float]
    width: float
    height: float


def place(ends: Sequence[tuple[Station, Station]], pulls: np.ndarray, layers: Mapping[str, int]) -> Places:
    """Place the ends of some wires. A wire draws its ends together as hard as ``pulls`` [wire] says."""
    stations = sorted({*itertools.chain(*ends)}, key=lambda at: (layers[at.node], not at.is_head, at))
    cells = defaultdict(list)
    for head in (station for station in stations if station.is_head):
        cells[layers[head.node], head.role].append(head)
    columns = _columns(stations, ends, layers)
    wanted = _wanted_xs(stations, ends, pulls, columns)
    xs: dict[Station, float] = {}
    tiers: dict[Station, int] = {}
    for (_, role), heads in cells.items():
        heads.sort(key=wanted.__getitem__)
        count = math.ceil(len(heads) / (columns[role].room // _HEAD_PITCH))
        for tier in range(count):
            row = heads[tier::count]
            xs |= zip(row, _apart([wanted[head] for head in row], columns[role]), strict=True)
            tiers |= dict.fromkeys(row, tier)
    ys = _heights(stations, tiers, layers)
    boxes = {at: _box(at, columns[at.role], xs.get(at, wanted[at]), ys[at]) for at in stations}
    layer_ys = {layers[at.node]: ys[at] for at in reversed(stations) if not at.is_end}
    width = max(column.right for column in columns.values())
    return Places(boxes, columns, layer_ys, width, max(ys.values()) + BOX_HEIGHT)


def _box(station: Station, column: Column, x: float, y: float) -> Box:
    """The input and the logits span their column."""
    if not station.is_end:
        return Box(x, y, BOX_WIDTH)
    left = column.left + column.gutter
    right = column.right - _PADDING
    return Box((left + right) / 2, y, right - left)


def _columns(
    stations: Sequence[Station], ends: Sequence[tuple[Station, Station]], layers: Mapping[str, int]
) -> dict[int, Column]:
    """Each column gets the room that its heads need, and those with the most wires get what is left."""
    roles = sorted({station.role for station in stations})
    needs = {role: _narrowest([at for at in stations if at.role == role], layers) for role in roles}
    spare = max(0, _USUAL_WIDTH - MARGIN - sum(column.right for column in needs.values()))
    claims = Counter(roles) + Counter(at.role for at in itertools.chain(*ends) if at.is_head)
    columns = {}
    left = float(MARGIN)
    for role, need in needs.items():
        columns[role] = replace(need, left=left, room=need.room + spare * claims[role] / claims.total())
        left = columns[role].right
    return columns


def _narrowest(stations: Sequence[Station], layers: Mapping[str, int]) -> Column:
    """A column for these stations, in which a crowded layer takes several rows."""
    mlps = sum(station.is_mlp for station in stations)
    crowds = Counter(layers[station.node] for station in stations if station.is_head)
    across = min(max(crowds.values(), default=0), max(_FEWEST_ACROSS, math.isqrt(crowds.total())))
    lane = _HEAD_PITCH if mlps else 0
    gutter = min(_PADDING + 5 * max(0, mlps - 1), _WIDEST_GUTTER)
    return Column(0, gutter, lane, max(_HEAD_PITCH * across, _NARROWEST - lane))


def _head_range(column: Column) -> tuple[float, float]:
    """Of the centres of a column's heads."""
    start = column.left + column.gutter + column.lane
    return start + _HEAD_PITCH / 2, start + column.room - _HEAD_PITCH / 2


def _wanted_xs(
    stations: Sequence[Station],
    ends: Sequence[tuple[Station, Station]],
    pulls: np.ndarray,
    columns: Mapping[int, Column],
) -> dict[Station, float]:
    """A column's heads are spread evenly, in the order of the mean x of what they are wired to."""
    numbers = {station: number for number, station in enumerate(stations)}
    ties = 1e-6 * np.eye(len(stations))
    for (start, stop), pull in zip(ends, pulls, strict=True):
        if not start.is_end and not stop.is_end:
            ties[numbers[start], numbers[stop]] += pull
    ties = ties + ties.T
    xs = np.array([columns[at.role].left + columns[at.role].gutter + BOX_WIDTH / 2 for at in stations])
    for _, (role, column) in itertools.product(range(_SORTING_ROUNDS), columns.items()):
        heads = np.flatnonzero([station.is_head and station.role == role for station in stations])
        centres = ties[heads] @ xs / ties[heads].sum(1)
        spread = np.linspace(*_head_range(column), 2 * len(heads) + 1)[1::2]
        xs[heads[centres.argsort(kind="stable")]] = spread
    return dict(zip(stations, xs.tolist(), strict=True))


def _apart(wanted: Sequence[float], column: Column) -> list[float]:
    """The nearest places to some ascending ones at which heads do not touch."""
    first, last = _head_range(column)
    steps = _HEAD_PITCH * np.arange(len(wanted))
    starts = isotonic_regression(wanted - steps).x.clip(first, last - steps[-1])
    return list(starts + steps)


def _heights(
    stations: Sequence[Station], tiers: Mapping[Station, int], layers: Mapping[str, int]
) -> dict[Station, float]:
    """Rows that hold nothing take no room. MLPs have their own lane, so they can stand close to heads."""
    rows = {at: (layers[at.node], not at.is_head, tiers.get(at, 0)) for at in stations}
    kinds = {rows[at]: "end" if at.is_end else "head" if at.is_head else "mlp" for at in stations}
    rise = {"end": 36, "head": 28, "mlp": 18}  # above any row
    pitch = {"end": 0, "head": 42, "mlp": 24}  # above the last row of the same kind
    latest: dict[str, float] = {}
    heights = {}
    for row, kind in sorted(kinds.items()):
        clear_of = [
            height + max(rise[kind], rise[below] * (below == "end")) for below, height in latest.items()
        ]
        latest[kind] = heights[row] = max([0, *clear_of, latest.get(kind, -math.inf) + pitch[kind]])
    top = max(heights.values())
    stretch = np.clip(_USUAL_HEIGHT / top, 1, _MOST_STRETCH)
    return {at: float(HEADER + BOX_HEIGHT + stretch * (top - heights[rows[at]])) for at in stations}
