"""HTML that needs no network, and in which users' text stays text."""

import base64
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from interp_icl.views.canvas import Picture
from interp_icl.views.circuit_view import CircuitView
from interp_icl.views.tables import cell_text, visible

_MAX_WEIGHTS = 400_000  # beyond this, circuitsvis makes a browser hang
_TEMPLATES = Environment(loader=PackageLoader("interp_icl.views"), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


@dataclass(frozen=True)
class AttentionView:
    """The circuitsvis view of weights [head, query, key]."""

    weights: np.ndarray
    tokens: Sequence[str]
    names: Sequence[str]

    @property
    def fits(self) -> bool:
        return self.weights.size <= _MAX_WEIGHTS

    @property
    def limit(self) -> float:
        return float(np.abs(self.weights).max()) or 1.0

    @property
    def labels(self) -> list[str]:
        return [visible(token) for token in self.tokens]

    def props(self) -> dict[str, Any]:
        return {
            "attention": self.weights.astype(np.float64).round(4).tolist(),
            "attentionHeadNames": list(self.names),
            "tokens": self.labels,
            "minValue": -self.limit,
            "maxValue": self.limit,
            "maskUpperTri": not np.triu(self.weights, 1).any(),
        }


@dataclass(frozen=True)
class Section:
    """One result on a page.

    If it has ``findings``, the first one leads, the others follow the picture, and the notes come last.
    """

    title: str
    notes: Sequence[str]
    visual: Picture | AttentionView | CircuitView
    table: pd.DataFrame
    findings: Sequence[str] = ()


def _context(sections: Sequence[Section]) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    for section in sections:
        visual = section.visual
        part: dict[str, Any] = vars(section) | dict.fromkeys(("image", "view", "circuit"))
        if isinstance(visual, Picture):
            part["image"] = _encoded(visual)
        elif isinstance(visual, CircuitView):
            part |= {"circuit": visual, "image": _encoded(visual.still), "id": f"circuit-{uuid.uuid4().hex}"}
        else:
            part |= {"view": visual, "id": f"attention-{uuid.uuid4().hex}"}
        rows = [[cell_text(cell) for cell in row] for row in section.table.astype(object).to_numpy()]
        parts.append(part | {"columns": list(section.table.columns), "rows": rows})
    has_attention = any(part["view"] or (part["circuit"] and part["circuit"].patterns) for part in parts)
    return {"sections": parts, "circuitsvis": _circuitsvis() if has_attention else ""}


def _encoded(picture: Picture) -> str:
    return base64.b64encode(picture._repr_png_()).decode()


def _circuitsvis() -> str:
    """The library's script. Its Python renderer is not used: it does not escape tokens, and goes online."""
    path = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
    return path.read_text(encoding="utf-8").replace("</script", r"<\/script")


def fragment(sections: Sequence[Section]) -> str:
    """HTML for a notebook cell."""
    return _TEMPLATES.get_template("sections.html").render(_context(sections))


def page(title: str, sections: Sequence[Section], settings: dict[str, Any]) -> str:
    """A whole page."""
    listing = json.dumps(settings, indent=2, ensure_ascii=False, default=str)
    return _TEMPLATES.get_template("page.html").render(_context(sections), title=title, settings=listing)
