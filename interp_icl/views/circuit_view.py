"""The interactive view of a circuit of edges: the data that ``templates/circuit.js`` shows."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from interp_icl.views.canvas import Picture
from interp_icl.views.placing import BOX_HEIGHT, HEADER, MARGIN
from interp_icl.views.routing import PORT_RADIUS
from interp_icl.views.scene import scene_of
from interp_icl.views.style import COLOURS
from interp_icl.views.tables import as_records, visible
from interp_icl.views.wiring import Wiring

_MOST_WEIGHTS = 400_000  # of attention, at a byte each
_LEVELS = 127


@dataclass(frozen=True)
class CircuitView:
    """A picture with a slider for the size, and details of each node.

    Attributes:
        size: The one at which the slider starts.
        readouts: For each size on the slider, its figures as (name, text).
        effects: Each wire's effect in words.
        curve: KL and faithfulness by ranking and size.
        patterns: Heads' attention [query, key] on a prompt with these ``tokens``.
        still: What a reader sees where scripts do not run.
    """

    wiring: Wiring
    size: int
    readouts: Mapping[int, Sequence[tuple[str, str]]]
    effects: Sequence[str]
    curve: pd.DataFrame
    distance: str
    promoted: Mapping[str, Sequence[str]]
    patterns: Mapping[str, np.ndarray]
    tokens: Sequence[str]
    still: Picture

    def props(self) -> dict[str, Any]:
        wiring = self.wiring
        wires = wiring.wires[: max(self.readouts)]
        return {
            "lengths": {"boxHeight": BOX_HEIGHT, "header": HEADER, "margin": MARGIN, "port": PORT_RADIUS},
            "stops": [
                {"size": size, "readout": readout, "scene": vars(scene_of(wiring, size))}
                for size, readout in self.readouts.items()
            ],
            "size": self.size,
            "wires": [(wire.writer, wire.reader, wire.port, wire.role) for wire in wires],
            "effects": self.effects[: len(wires)],
            "roles": [visible(role) for role in wiring.roles],
            "kinds": wiring.kinds,
            "promoted": {
                head: [visible(token) for token in tokens] for head, tokens in self.promoted.items()
            },
            "tokens": [visible(token) for token in self.tokens],
            "patterns": self._packed_patterns(),
            "charts": [self._chart("kl", self.distance), self._chart("faithfulness", "faithfulness")],
        }

    def _packed_patterns(self) -> dict[str, Any]:
        """As many heads as a page has room for, those of the best edges first."""
        nodes = dict.fromkeys(node for wire in self.wiring.wires for node in (wire.writer, wire.reader))
        heads = [node for node in nodes if node in self.patterns]
        room = _MOST_WEIGHTS // max(1, len(self.tokens)) ** 2
        return {head: _packed(self.patterns[head]) for head in heads[:room]}

    def _chart(self, measure: str, title: str) -> dict[str, Any]:
        columns = {"size": "size", measure: "mean", f"{measure}_low": "low", f"{measure}_high": "high"}
        known = self.curve[(self.curve["size"] > 0) & np.isfinite(self.curve[measure])]
        lines = [
            {
                "name": name,
                "colour": colour,
                "points": as_records(part[list(columns)].rename(columns=columns)),
            }
            for (name, part), colour in zip(known.groupby("ranking", sort=False), COLOURS, strict=False)
        ]
        return {"title": title, "lines": lines}


def _packed(pattern: np.ndarray) -> dict[str, Any]:
    """A signed byte for each weight, and what one unit of it is worth."""
    pattern = np.nan_to_num(pattern)
    limit = float(np.abs(pattern).max()) or 1.0
    levels = np.round(pattern / limit * _LEVELS).astype(np.int8)
    return {
        "bytes": base64.b64encode(levels.tobytes()).decode(),
        "unit": limit / _LEVELS,
        "limit": limit,
        "isCausal": not np.triu(pattern, 1).any(),
    }
