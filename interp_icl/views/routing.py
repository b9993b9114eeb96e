"""The curve that each wire of a circuit follows between the boxes at its ends."""

from collections.abc import Sequence

import numpy as np

from interp_icl.views.placing import BOX_HEIGHT, MARGIN, Box, Places
from interp_icl.views.wiring import PORTS, Station

PORT_RADIUS = 5
_PORT_PITCH = 11
_BENDS = np.array([0, 14, -14, 28, -28, 44, -44, 64, -64])
_BENT_WIRES = 300  # weaker ones are too faint to be worth it
_ALONG = np.linspace(0.06, 0.94, 40)[:, None]
_BEZIER = np.array([1, 3, 3, 1]) * _ALONG ** np.arange(4) * (1 - _ALONG) ** np.arange(3, -1, -1)


def port_centre(head: Box, port: str) -> tuple[float, float]:
    """q, k and v hang under a head's box, from left to right."""
    return head.x + _PORT_PITCH * (PORTS.index(port) - 1), head.y + BOX_HEIGHT / 2 + PORT_RADIUS - 1


def route(
    places: Places, ends: Sequence[tuple[Station, Station]], ports: Sequence[str], strengths: np.ndarray
) -> np.ndarray:
    """Cubic Bézier curves [wire, 4, (x, y)]."""
    boxes = np.array(list(places.boxes.values()))
    strongest = set((-strengths).argsort(kind="stable")[:_BENT_WIRES])
    curves = []
    for number, ((start, stop), port) in enumerate(zip(ends, ports, strict=True)):
        if _skips_an_mlp(places, start, stop):
            curves.append(_arc(places, start, stop))
            continue
        curve = _rising(places, start, stop, port)
        curves.append(_around(curve, boxes, places.width) if number in strongest else curve)
    return np.array(curves)


def _skips_an_mlp(places: Places, start: Station, stop: Station) -> bool:
    """Whether a wire would run along a column's lane, behind another MLP."""
    if start.is_head or stop.is_head:
        return False
    bottom, top = places.boxes[start].y, places.boxes[stop].y
    return any(
        not at.is_head and at.role == start.role and top < box.y < bottom for at, box in places.boxes.items()
    )


def _arc(places: Places, start: Station, stop: Station) -> np.ndarray:
    """Through the gutter, and the further out the longer it is."""
    column = places.columns[start.role]
    bottom, top = places.boxes[start].y, places.boxes[stop].y
    side = column.left + column.gutter
    outside = side - 1.3 * column.gutter * ((bottom - top) / places.height) ** 0.55
    lean = 0.12 * (bottom - top)
    return np.array([(side, bottom - 3), (outside, bottom - lean), (outside, top + lean), (side, top + 3)])


def _rising(places: Places, start: Station, stop: Station, port: str) -> np.ndarray:
    """From the top of a box to the bottom of another.

    The input and the logits are met at their nearest point. Wires between an MLP and a head to its right
    use the MLP's side, which keeps the lane clear.
    """
    writer, reader = places.boxes[start], places.boxes[stop]
    x0, y0 = writer.x, writer.y - BOX_HEIGHT / 2
    x1, y1 = reader.x, reader.y + BOX_HEIGHT / 2
    if port:
        x1, y1 = np.add(port_centre(reader, port), (0, PORT_RADIUS))
    if start.is_end:
        x0 = _nearest(writer, x1)
    if stop.is_end:
        x1 = _nearest(reader, x0)
    lead = max(0.4 * (y0 - y1), min(0.15 * abs(x1 - x0), 26))
    curve = np.array([(x0, y0), (x0, y0 - lead), (x1, y1 + lead), (x1, y1)])
    if start.is_mlp and x1 > x0 + writer.width:
        side = x0 + writer.width / 2
        curve[:2] = (side, writer.y - 3), (side + 0.5 * (x1 - side), writer.y - 0.5 * lead)
    if stop.is_mlp and x0 > x1 + reader.width:
        side = x1 + reader.width / 2
        curve[2:] = (side + 0.5 * (x0 - side), reader.y + 0.5 * lead), (side, reader.y + 3)
    return curve


def _nearest(bar: Box, x: float) -> float:
    reach = bar.width / 2 - PORT_RADIUS
    return float(np.clip(x, bar.x - reach, bar.x + reach))


def _around(curve: np.ndarray, boxes: np.ndarray, width: float) -> np.ndarray:
    """Bend a curve sideways if that keeps it from running behind boxes [box, (x, y, width)]."""
    choices = np.repeat(curve[None], len(_BENDS), 0)
    choices[:, 1:3, 0] = (choices[:, 1:3, 0] + _BENDS[:, None]).clip(MARGIN, width)
    points = (_BEZIER @ choices)[:, :, None]
    xs, ys, widths = boxes.T
    is_across = np.abs(points[..., 0] - xs) < widths / 2 + 2
    is_level = np.abs(points[..., 1] - ys - PORT_RADIUS / 2) < BOX_HEIGHT / 2 + PORT_RADIUS / 2
    hidden_behind = (is_across & is_level).any(1).sum(1)
    return choices[(hidden_behind + np.abs(_BENDS) / 50).argmin()]
