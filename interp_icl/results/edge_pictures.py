"""Turn a circuit of edges into what its figure and its interactive view show."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import pandas as pd
import torch

from interp_icl.results.edge_findings import with_interval
from interp_icl.views.canvas import Canvas
from interp_icl.views.circuit_figure import draw_message, draw_scene
from interp_icl.views.circuit_view import CircuitView
from interp_icl.views.scene import scene_of
from interp_icl.views.wiring import Wire, Wiring

if TYPE_CHECKING:
    from interp_icl.results.edge_circuits import EdgeCircuit


def draw(circuit: EdgeCircuit, canvas: Canvas, size: int) -> None:
    """The static figure of the best ``size`` edges."""
    if not circuit.has_circuit or not size:
        draw_message(canvas, circuit.title())
        return
    summary = f"{size:,} edge{'s' * (size > 1)}"
    if readout := _readouts(circuit).get(size):
        summary += ", on held-out prompts: " + ", ".join(f"{name} {text}" for name, text in readout)
    draw_scene(canvas, scene_of(_wiring(circuit), size), f"{summary}.")


def view(circuit: EdgeCircuit) -> CircuitView:
    heads = _head_names(circuit)
    patterns = [] if circuit.patterns is None else list(circuit.patterns.float().numpy())
    return CircuitView(
        wiring=_wiring(circuit),
        size=circuit.size,
        readouts=_readouts(circuit),
        effects=[_effect_text(*row) for row in _effects(circuit).itertuples(index=False)],
        curve=circuit.curve(),
        distance=circuit.distance,
        promoted=dict(zip(heads, circuit.promoted, strict=True)),
        patterns=dict(zip(heads, patterns, strict=False)),
        tokens=circuit.tokens,
        still=circuit.plot(),
    )


def _head_names(circuit: EdgeCircuit) -> list[str]:
    return [f"a{layer}.h{head}" for layer, head in circuit.shown_heads]


def _effects(circuit: EdgeCircuit) -> pd.DataFrame:
    return circuit.ranked_rows(len(circuit.estimates))[["effect", "low", "high", "estimate"]]


def _wiring(circuit: EdgeCircuit) -> Wiring:
    graph = circuit.graph
    effects = _effects(circuit)
    best_known = torch.tensor(effects["effect"].fillna(effects["estimate"]).to_numpy())
    is_clear = (effects["low"] > 0) | (effects["high"] < 0)
    wires = []
    for (reader, writer), role, help_given, clear in zip(
        graph.ends[circuit.ranking[: len(effects)]].tolist(),
        circuit.main_roles().tolist(),
        circuit.help_given(best_known).tolist(),
        is_clear,
        strict=True,
    ):
        node, _, port = graph.readers[reader].removesuffix(">").partition("<")
        wires.append(Wire(graph.nodes[writer], node, port, role, help_given, clear))
    layers = dict(zip(graph.nodes, graph.layer_of_node.tolist(), strict=True))
    kinds = dict(zip(_head_names(circuit), circuit.kinds, strict=True))
    return Wiring(wires, circuit.roles, layers, kinds, str(circuit.settings["metric"]))


def _effect_text(effect: float, low: float, high: float, estimate: float) -> str:
    if math.isnan(effect):
        return f"{estimate:z.2g}, estimated"
    return f"{effect:z.2g}" if math.isnan(low) else f"{effect:z.2g} [{low:z.2g}, {high:z.2g}]"


def _readouts(circuit: EdgeCircuit) -> dict[int, list[tuple[str, str]]]:
    """The search's figures at each size that was run and can be drawn."""
    curve = circuit.curve()
    rows = curve[(curve["ranking"] == circuit.rankings[0]) & curve["size"].between(1, len(circuit.estimates))]
    measures = {
        "faithfulness": ("faithfulness", ".2f"),
        circuit.distance: ("kl", ".3g"),
        f"{circuit.distance} removed": ("kl_removed", ".0%"),
    }
    return {
        int(row["size"]): [(name, with_interval(row, *measure)) for name, measure in measures.items()]
        for _, row in rows.iterrows()
    }
