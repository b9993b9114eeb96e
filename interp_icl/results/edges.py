"""What results about a model's edges share, and the estimated effect of every edge."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import pandas as pd
import torch
from torch import Tensor

from interp_icl.checks import whole_number
from interp_icl.results.base import Result
from interp_icl.results.columns import Columns, Summary, frame_of
from interp_icl.results.graph import Graph
from interp_icl.results.heads import reference_name
from interp_icl.results.mib import write_mib
from interp_icl.results.statistics import clear_ratio
from interp_icl.views import figures
from interp_icl.views.canvas import Canvas

PRINTED_EDGES = 10
_DRAWN_EDGES = 20
ROUNDING = {"KL": 1e-5, "squared distance": 1e-9}
"""What two runs may differ by in floating point alone."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OverEdges(Result):
    """A result that knows its model's graph.

    Attributes:
        heads: The number of heads in each layer.
        width: Of the residual stream.
        roles: The roles of tokens, in the order in which they come in a prompt.
    """

    heads: list[int]
    has_mlps: bool
    is_parallel: bool
    width: int
    roles: list[str]

    @cached_property
    def graph(self) -> Graph:
        return Graph(tuple(self.heads), self.has_mlps, self.is_parallel)

    def help_given(self, effects: Tensor) -> Tensor:
        """Effects of cutting edges, signed so that an edge that helps is positive."""
        return effects if self.settings["lower_is_better"] else -effects

    def _cut_notes(self, cut_from: str) -> list[str]:
        sign = "positive" if self.settings["lower_is_better"] else "negative"
        notes = [
            f"An effect is the change in {self.settings['metric']} when one edge is cut from {cut_from}: "
            f"{sign} means that the edge was helping."
        ]
        if reference := self._described("reference"):
            notes.append(f"A cut edge carries its value from {reference_name(reference)}.")
        return notes


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CircuitRuns(OverEdges):
    """Runs of circuits, measured on the scale from the empty circuit to the intact model.

    For a model that predicts numbers, every KL is the squared distance from the intact prediction.

    Attributes:
        intact, empty: The metric with all edges and with none.
    """

    intact: Tensor
    empty: Tensor
    empty_kl: Tensor

    @property
    def distance(self) -> str:
        """What ``kl`` holds."""
        return str(self.settings.get("distance", "KL"))

    @property
    def has_circuit(self) -> bool:
        """Whether the reference changes the model's prediction at all."""
        return float(self.empty_kl.double().mean()) > ROUNDING[self.distance]

    def _share(self, part: Tensor, whole: Tensor) -> Tensor:
        """Terms [..., prompt] of a ratio of means, which are NaN if there is nothing to explain."""
        terms = clear_ratio(part, whole, self.queries)
        return terms if self.has_circuit else terms * torch.nan

    def _faithfulness(self, scores: Tensor) -> Tensor:
        return self._share(scores.double() - self.empty, self.intact.double() - self.empty)

    def _measured(self, kl: Tensor, scores: Tensor) -> Columns:
        """Of runs [run, ..., prompt]. Each run's KL is also compared with the first run's."""
        numbers = Summary(self.queries)
        distances = numbers.level(kl, "kl", "kl_")
        distances["kl_low"] = distances["kl_low"].clamp(min=0)
        removed = numbers.level(self._share(self.empty_kl - kl, self.empty_kl), "kl_removed", "kl_removed_")
        removed["kl_removed_high"] = removed["kl_removed_high"].clamp(max=1)
        faithfulness = numbers.level(self._faithfulness(scores), "faithfulness", "faithfulness_")
        return distances | removed | faithfulness | numbers.differences(kl, 0)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EdgeScores(OverEdges):
    """EAP-IG's estimate of the effect of cutting each edge alone, in the order of ``graph.names()``.

    Attributes:
        values: Independent terms, one for each group of queries, whose mean is the effect.
        by_role: The part of each effect that the tokens of each role carry. The parts add up to the effect.
    """

    axes: ClassVar = {"values": ("edge", "group"), "by_role": ("role", "edge")}
    values: Tensor
    by_role: Tensor

    @cached_property
    def mean(self) -> Tensor:
        """[edge]"""
        return self.values.mean(-1)

    @cached_property
    def ranking(self) -> Tensor:
        """The numbers of the edges, the largest effect in size first."""
        return self.mean.abs().argsort(descending=True, stable=True)

    def top(self, k: int) -> list[str]:
        """The names of the ``k`` edges whose effects are largest in size."""
        return self.graph.names(self.ranking[: whole_number("k", k, 0)])

    def title(self) -> str:
        steps = self.settings["steps"]
        return f"Estimated effects of {len(self.graph):,} edges: EAP-IG with {steps} step{'s' * (steps > 1)}"

    def notes(self) -> list[str]:
        sizes = self.mean.abs()
        control = f"For scale, the median edge's effect has the size {float(sizes.median()):.2g}."
        return [
            control if sizes.any() else "No edge has any effect, so there is no circuit to find.",
            *self._cut_notes("the model"),
            "These are estimates from gradients, and miss what edges do together: evaluate_circuit is exact. "
            "The columns after 'high' split each effect by the role of the token that carries it. Intervals "
            "do not allow for picking the largest of so many edges.",
            *super().notes(),
        ]

    def _rows(self, edges: Tensor) -> pd.DataFrame:
        frame = frame_of(Summary(None).change(self.values[edges], "effect"))
        frame.insert(0, "edge", self.graph.names(edges))
        for role, parts in zip(self.roles, self.by_role[:, edges], strict=True):
            frame[f"at {role}" if role in frame else role] = parts.double().numpy()
        return frame

    @cached_property
    def _all_rows(self) -> pd.DataFrame:
        return self._rows(self.ranking)

    def to_frame(self) -> pd.DataFrame:
        """A row for each edge, the largest effect in size first."""
        return self._all_rows.copy()

    def shown(self) -> pd.DataFrame:
        return self._rows(self.ranking[:PRINTED_EDGES])

    def draw(self, canvas: Canvas) -> None:
        edges = self.ranking[:_DRAWN_EDGES]
        parts = dict(zip(self.roles, self.by_role[:, edges].numpy(), strict=True))
        label = f"estimated change in {self.settings['metric']} when cut"
        figures.split_bars(canvas, self._rows(edges).set_index("edge"), parts, label)

    def to_mib(self, path: str | Path, *, size: int | None = None) -> None:
        """Write MIB's JSON, where helpful edges are positive. The circuit is ``top(size)``, or all."""
        kept = self.ranking if size is None else self.ranking[: whole_number("size", size, 0)]
        if self.written_here:
            write_mib(path, self.graph, self.width, self.help_given(self.mean), kept)
