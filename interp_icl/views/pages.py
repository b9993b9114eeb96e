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
from interp_icl.views.style import NEGATIVE, POSITIVE
from interp_icl.views.tables import cell_text, visible

_MAX_WEIGHTS = 400_000  # beyond this, circuitsvis makes a browser hang
_MOST_UNFOLDED = 6  # rows of a table, in a report of several results
_MOST_UNFOLDED_ALONE = 12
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


Visual = Picture | AttentionView | CircuitView


@dataclass(frozen=True)
class Section:
    """One result on a page. Its first finding leads, the others follow the picture, and notes come last."""

    title: str
    notes: Sequence[str]
    visual: Visual
    table: pd.DataFrame
    findings: Sequence[str] = ()


@dataclass(frozen=True)
class Opening:
    """What a report starts with: findings, each with its section's number, and one section's picture."""

    findings: Sequence[tuple[int, str]]
    small_print: str
    pictured: int


def _context(sections: Sequence[Section], opening: Opening | None) -> dict[str, Any]:
    if len(sections) == 1:  # that section opens with its findings and its picture anyway
        opening = None
    parts = [_part(section, _MOST_UNFOLDED if opening else _MOST_UNFOLDED_ALONE) for section in sections]
    has_attention = any(part["view"] or (part["circuit"] and part["circuit"].patterns) for part in parts)
    return {
        "sections": parts,
        "opening": opening,
        "circuitsvis": _circuitsvis() if has_attention else "",
        "attention_colours": {"positiveColor": POSITIVE, "negativeColor": NEGATIVE},
    }


def _part(section: Section, most_unfolded: int) -> dict[str, Any]:
    visual = section.visual
    key = uuid.uuid4().hex  # a notebook may show a result twice
    part: dict[str, Any] = vars(section) | dict.fromkeys(("image", "view", "circuit"))
    if isinstance(visual, Picture):
        part["image"] = _encoded(visual)
    elif isinstance(visual, CircuitView):
        part |= {"circuit": visual, "image": _encoded(visual.still), "id": f"circuit-{key}"}
    else:
        part |= {"view": visual, "id": f"attention-{key}"}
    rows = [[cell_text(cell) for cell in row] for row in section.table.astype(object).to_numpy()]
    return part | {
        "anchor": f"section-{key}",
        "columns": list(section.table.columns),
        "rows": rows,
        "is_folded": len(rows) > most_unfolded,
    }


def _encoded(picture: Picture) -> str:
    return base64.b64encode(picture._repr_png_()).decode()


def _circuitsvis() -> str:
    """The library's script. Its Python renderer is not used: it does not escape tokens, and goes online."""
    path = Path(str(distribution("circuitsvis").locate_file("circuitsvis/dist/cdn/iife.js")))
    return path.read_text(encoding="utf-8").replace("</script", r"<\/script")


def fragment(sections: Sequence[Section], opening: Opening | None = None) -> str:
    """HTML for a notebook cell."""
    return _TEMPLATES.get_template("sections.html").render(_context(sections, opening))


def page(title: str, sections: Sequence[Section], opening: Opening, settings: dict[str, Any]) -> str:
    """A whole page."""
    listing = json.dumps(settings, indent=2, ensure_ascii=False, default=str)
    context = _context(sections, opening)
    return _TEMPLATES.get_template("page.html").render(context, title=title, settings=listing)
