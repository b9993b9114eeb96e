"""Circuits in the JSON format of the Mechanistic Interpretability Benchmark (MIB) and of EAP-IG's library."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results.graph import Graph

MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""The sizes at which MIB scores a ranking, as shares of all edges."""

_EDGE_NAME = re.compile(r"(input|a\d+\.h\d+|m\d+)->(a\d+\.h\d+<[qkv]>|m\d+|logits)")


@dataclass(frozen=True, repr=False)
class MibCircuit:
    """What a MIB file holds.

    Attributes:
        edges: The names of the edges that are marked ``in_graph``, the largest score in size first.
        scores: The score of every edge in the file, in that same order.
        cfg: The model's shape, as the file gives it.
    """

    edges: list[str]
    scores: dict[str, float]
    cfg: dict[str, Any]

    def top(self, k: int) -> list[str]:
        """The names of the ``k`` edges whose scores are largest in size."""
        return list(self.scores)[: whole_number("k", k, 0)]

    def __repr__(self) -> str:
        return f"A MIB circuit of {len(self.edges):,} edges, with scores for {len(self.scores):,}"


def write_mib(path: str | Path, graph: Graph, width: int, scores: Tensor, kept: Tensor) -> None:
    """Write ``scores`` [edge], and mark the edges numbered ``kept`` as the circuit."""
    is_kept = torch.zeros(len(graph), dtype=torch.bool).index_fill_(0, kept, True)
    readers, writers = graph.ends[kept].T
    used_nodes = {*writers.tolist(), *graph.node_of_reader[readers].tolist(), len(graph.nodes) - 1}
    edges = zip(graph.names(), scores.tolist(), is_kept.tolist(), strict=True)
    content = {
        "cfg": {
            "n_layers": len(graph.heads),
            "n_heads": max(graph.heads),
            "parallel_attn_mlp": graph.is_parallel,
            "d_model": width,
        },
        "nodes": {name: {"in_graph": number in used_nodes} for number, name in enumerate(graph.nodes)},
        "edges": {name: {"score": score, "in_graph": is_in} for name, score, is_in in edges},
    }
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content), encoding="utf-8")


def read_mib(path: str | Path) -> MibCircuit:
    """Read a circuit in MIB's JSON format. Its ``edges`` and ``top(k)`` go to ``evaluate_circuit``."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{path} is not JSON ({error}). MIB's .pt files are not read: use to_json."
        ) from None
    for part in ("cfg", "edges"):
        if not isinstance(content, dict) or not isinstance(content.get(part), dict):
            raise ValueError(f"{path} is not a MIB circuit: it needs an object named {part!r}.")
    entries = content["edges"]
    for name, entry in entries.items():
        if fault := _fault(name, entry):
            raise ValueError(f"The edge {name!r} in {path} {fault}.")
    names = sorted(entries, key=lambda name: -abs(entries[name]["score"]))
    return MibCircuit(
        edges=[name for name in names if entries[name]["in_graph"]],
        scores={name: entries[name]["score"] for name in names},
        cfg=content["cfg"],
    )


def _fault(name: str, entry: Any) -> str | None:
    if not _EDGE_NAME.fullmatch(name):
        return "is not named like 'a9.h9->a11.h10<q>' or 'm0->logits'"
    if not isinstance(entry, dict) or not isinstance(entry.get("in_graph"), bool):
        return "needs an 'in_graph' that is true or false"
    score = entry.get("score")
    if not (type(score) is int or (type(score) is float and not math.isnan(score))):
        return f"needs a 'score' that is a number, not {score!r}"
    return None
