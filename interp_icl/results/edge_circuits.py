"""A circuit of edges, with what it does at every size on prompts that its search never saw."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results import edge_findings, edge_pictures
from interp_icl.results.base import interval_note
from interp_icl.results.columns import Summary, frame_of
from interp_icl.results.edges import PRINTED_EDGES, CircuitRuns
from interp_icl.results.mib import MIB_SHARES, write_mib
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas, drawn
from interp_icl.views.pages import Visual


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EdgeCircuit(CircuitRuns):
    """Edges in the order of a search. The circuit is the first ``size``, and all values are held out.

    Attributes:
        ranking: The numbers of edges in ``graph``, the best first.
        ranking_roles: After a search by role, the place in ``roles`` of the tokens at which each one counts.
        kl, scores: The KL from the intact model and the metric, for each of ``rankings`` cut at ``sizes``.
        held_out: The numbers of the prompts that all of these values are of.
        removed_kl, removed_scores: Of the model without the circuit, and without as many random edges.
        effects: The metric with one of the first edges cut from the circuit, minus the circuit's metric.
        estimates: EAP-IG's effects of the first ranked edges, split by role.
        shown_heads: ``[layer, head]`` of those edges' heads, which ``kinds``, ``promoted`` and ``patterns``
            describe. The patterns are on one prompt, which has these ``tokens``.
    """

    axes: ClassVar = {
        **dict.fromkeys(("ranking", "ranking_roles"), ("rank",)),
        "sizes": ("size",),
        **dict.fromkeys(("kl", "scores"), ("ranking", "size", "prompt")),
        **dict.fromkeys(("intact", "empty", "empty_kl", "held_out"), ("prompt",)),
        **dict.fromkeys(("removed_kl", "removed_scores"), ("removed", "prompt")),
        "effects": ("circuit edge", "effect prompt"),
        "effect_queries": ("effect prompt",),
        "estimates": ("shown edge", "role"),
        "patterns": ("shown head", "query", "key"),
    }
    ranking: Tensor
    ranking_roles: Tensor | None = None
    size: int
    sizes: Tensor
    rankings: list[str]
    kl: Tensor
    scores: Tensor
    held_out: Tensor
    removed_kl: Tensor
    removed_scores: Tensor
    effects: Tensor | None = None
    effect_queries: Tensor | None = None
    estimates: Tensor
    shown_heads: list[list[int]]
    kinds: list[list[str]]
    promoted: list[list[str]]
    patterns: Tensor | None = None
    tokens: list[str]

    @property
    def edges(self) -> list[str]:
        """The names of the circuit's edges, the best first."""
        return self.top(self.size)

    def top(self, k: int) -> list[str]:
        """The names of the best ``k`` edges. After a search by role they end in one, as in ``@last``."""
        ranks_all = len(self.ranking.unique()) == len(self.graph)
        k = whole_number("k", k, 0, None if ranks_all else len(self.ranking))
        names = self.graph.names(self.ranking[:k])
        if self.ranking_roles is None:
            return names
        roles = self.ranking_roles[:k].tolist()
        return [f"{name}@{self.roles[role]}" for name, role in zip(names, roles, strict=True)]

    def curve(self) -> pd.DataFrame:
        """A row for each ranking and size.

        ``kl_removed`` is a share of the empty circuit's KL, and ``difference`` is the KL minus the search's.
        """
        rows = pd.MultiIndex.from_product([self.rankings, self.sizes.tolist()], names=["ranking", "size"])
        return frame_of(self._measured(self.kl, self.scores)).set_index(rows).reset_index()

    def removal(self) -> pd.DataFrame:
        """The same columns for the whole model without the circuit, and without as many random edges."""
        frame = frame_of(self._measured(self.removed_kl, self.removed_scores))
        frame.insert(0, "without", ["the circuit", "random edges"])
        return frame

    def mib_areas(self) -> pd.DataFrame | None:
        """Each ranking's CPR and CMD with their intervals, if MIB's sizes were run."""
        if not self.settings.get("mib_sizes"):
            return None
        sizes = [0, *self.sizes.tolist()]
        places = [sizes.index(int(share * len(self.graph))) for share in MIB_SHARES]
        scores = torch.cat([self.empty.expand(len(self.rankings), 1, -1), self.scores], 1)
        faithfulness = self._faithfulness(scores[:, places])
        shortfall = 1 - faithfulness
        distance_from_one = shortfall * shortfall.mean(-1, keepdim=True).sign()
        shares = torch.tensor(MIB_SHARES, dtype=torch.float64)
        numbers = Summary(self.queries)
        columns = numbers.level(torch.trapezoid(faithfulness, shares, dim=1), "cpr", "cpr_")
        columns |= numbers.level(torch.trapezoid(distance_from_one, shares, dim=1), "cmd", "cmd_")
        columns["cmd_low"] = columns["cmd_low"].clamp(min=0)
        return frame_of(columns).set_index(pd.Index(self.rankings, name="ranking")).reset_index()

    @property
    def cpr(self) -> float | None:
        """The area under the search's faithfulness, against the share of edges. It rewards overshoot."""
        areas = self.mib_areas()
        return None if areas is None else float(areas["cpr"][0])

    @property
    def cmd(self) -> float | None:
        """The area between the search's faithfulness and 1."""
        areas = self.mib_areas()
        return None if areas is None else float(areas["cmd"][0])

    def _carried(self) -> Tensor:
        """``estimates``, with nothing at the roles that a search by role left out [shown edge, role]."""
        if self.ranking_roles is None:
            return self.estimates
        roles = self.ranking_roles[: len(self.estimates), None]
        return self.estimates * (roles == torch.arange(len(self.roles)))

    def main_roles(self) -> Tensor:
        """The role that carries most of each shown edge. An edge with no effect anywhere gets the last."""
        if self.ranking_roles is not None:
            return self.ranking_roles[: len(self.estimates)]
        return len(self.roles) - 1 - self.estimates.abs().flip(1).argmax(1)

    def ranked_rows(self, count: int) -> pd.DataFrame:
        """A row for each of the best edges, up to as many as have ``estimates``."""
        roles = [self.roles[role] for role in self.main_roles()[:count].tolist()]
        frame = pd.DataFrame({"rank": np.arange(1, count + 1), "edge": self.top(count), "role": roles})
        exact = pd.DataFrame(columns=["effect", "low", "high"], dtype=float)
        if self.effects is not None and len(self.effects):
            exact = frame_of(
                Summary(self.effect_queries, self.summary.is_rate).change(self.effects, "effect")
            )
        return frame.join(exact).assign(estimate=self._carried()[:count].double().sum(1).numpy())

    def to_frame(self) -> pd.DataFrame:
        """A row for each edge of the circuit, the best first."""
        return self.ranked_rows(self.size)

    def shown(self) -> pd.DataFrame:
        return self.to_frame().head(PRINTED_EDGES if self.has_circuit else 0)

    def title(self) -> str:
        if not self.has_circuit:
            return "No circuit: the reference does not change the model's prediction"
        edges = f"{self.size:,} edge{'s' * (self.size != 1)}"
        if self.ranking_roles is not None:
            return f"A circuit of {edges}, each at the tokens of one role"
        return f"A circuit of {edges}, out of {len(self.graph):,}"

    def _table_notes(self) -> list[str]:
        if not self.has_circuit:
            return self.caveats()
        exact = "No exact effects were measured."
        if self.effects is not None:
            which = "" if len(self.effects) == self.size else f" for the first {len(self.effects):,} edges"
            exact = f"Effects are exact{which}, on {self.effects.shape[1]} of the held-out prompts."
        return [
            *self._cut_notes("the circuit"),
            f"{exact} 'estimate' is EAP-IG's effect in the whole model, and 'role' says which tokens carry "
            "most of it.",
            interval_note(f"{len(self.intact)} held-out prompts", self.queries),
            *self.caveats(),
        ]

    def findings(self) -> list[str]:
        return edge_findings.findings(self)

    def notes(self) -> list[str]:
        return [*self.findings(), *self._table_notes()]

    def draw(self, canvas: Canvas) -> None:
        edge_pictures.draw(self, canvas, self.size)

    def plot(self, ax: Any = None, *, size: int | None = None) -> Any:
        """Draw the circuit, or the best ``size`` edges, on a new figure or ``ax``. Returns the one used."""
        if size is None:
            return super().plot(ax)
        size = whole_number("size", size, 1, len(self.estimates))
        return drawn(partial(edge_pictures.draw, self, size=size), ax)

    def _visual(self) -> Visual:
        return edge_pictures.view(self) if self.has_circuit and self.size else self.plot()

    def plot_curve(self, ax: Any = None) -> Any:
        """Draw KL and faithfulness against size, on a new figure or on ``ax``. Returns the one used."""
        empty = float(self.empty_kl.mean())
        return drawn(
            lambda canvas: figures.size_curves(canvas, self.curve(), self.size, self.distance, empty), ax
        )

    def to_mib(self, path: str | Path) -> None:
        """Write MIB's JSON. Scores count down the ranking to 1, and unranked edges get 0.

        After a search by role, an edge has the place of its best role.
        """
        countdown = torch.arange(len(self.ranking), 0, -1, dtype=torch.float64)
        scores = countdown.new_zeros(len(self.graph)).scatter_reduce_(0, self.ranking, countdown, "amax")
        if self.written_here:
            write_mib(path, self.graph, self.width, scores, self.ranking[: self.size])
